"""Turns the functions and the rows in a config from Python into names of files, which is all that a config holds."""
