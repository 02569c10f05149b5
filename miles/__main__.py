"""`python -m miles`, which is the `miles` command."""

from miles.cli import run

run()
