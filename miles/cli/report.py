"""Write one HTML page about a run, or about several overlaid. They may still be going."""

import argparse
import os
from pathlib import Path

from miles.errors import ConfigError, Problems
from miles.tracking.console import printable, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or a folder of runs, such as a sweep's")
    parser.add_argument(
        "-o", "--output", help="a file, or a folder/; by default RUN/report.html, or ./report.html if several are named"
    )
    parser.add_argument(
        "--step",
        type=int,
        action="append",
        default=[],
        help="show this step's samples, and more of them, in a page of its own; repeatable",
    )


def run(arguments: argparse.Namespace) -> None:
    from miles.tracking.report.page import make_page
    from miles.tracking.report.samples import sample_files

    named, problems = [Path(os.path.abspath(os.path.expanduser(each))) for each in arguments.runs], Problems()
    folders: list[Path] = []
    for path in named:
        with problems.collect():
            folders += [folder for folder in _runs_in(path) if folder not in folders]
    for step in arguments.step if folders else ():
        if not any(sample_files(folder, [step]) for folder in folders):
            problems.add(f"--step {step}: no samples of that step are saved. Name one that has a file in samples/.")
    problems.raise_any()
    steps = sorted(set(arguments.step))
    target = _target(arguments.output, named, steps)
    _write(target, make_page(folders, steps))
    write(f"{printable(str(target))}\n")


def _target(output: str | None, named: list[Path], steps: list[int]) -> Path:
    """A page of chosen steps has a name of its own, since a run keeps rewriting report.html."""
    folder, stem = (named[0], named[0].name) if len(named) == 1 else (Path.cwd(), "report")
    if output:
        folder = Path(output).expanduser().absolute()
        if not folder.is_dir() and os.path.basename(output) not in ("", "."):
            return folder
    return folder / (f"{stem}-step-{'-'.join(map(str, steps))}.html" if steps else "report.html")


def _runs_in(path: Path) -> list[Path]:
    from miles.rundir.directory import RunDirectory

    candidates = [path] if RunDirectory(path).exists else sorted(path.glob("*/"))
    runs = [directory for directory in map(RunDirectory, candidates) if directory.exists]
    if not runs:
        raise ConfigError(f"{path} is not a run's folder. Name one that `miles train` made, or the folder above some.")
    for directory in runs:
        directory.check_usable()
    if not (started := [directory.path for directory in runs if directory.config.exists()]):
        raise ConfigError(f"{path} has not started yet, and has no config.yaml. Try again once it runs.")
    return started


def _write(path: Path, page: str) -> None:
    from miles.files import partial_name

    partial = partial_name(path.with_name(f"{os.getpid()}-{path.name}"))  # The run may be writing its own page now.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(page, "utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot write {path} ({error.strerror}). Name another place with --output.") from None
