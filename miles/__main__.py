from miles.cli import run

run()
