"""What stands between slime's plug-ins and a run of miles."""
