"""Several jobs on one pool of devices."""
