"""What a resume compares with its run, and the record of what it changed."""
