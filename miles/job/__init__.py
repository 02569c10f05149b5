"""One set of workers: how they are started and wired, and the bracket in which the trainer holds its devices."""
