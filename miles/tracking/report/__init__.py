"""One HTML page about runs, made from their files alone, so that it can be written while they go on."""
