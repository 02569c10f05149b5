"""What runs on a trainer's device. Import it only after `open_device`."""
