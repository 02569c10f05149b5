"""Write one HTML page about a run, or about several overlaid. They may still be going."""

import argparse
import os
from pathlib import Path

from miles.errors import ConfigError, Problems
from miles.tracking.console import printable, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument("-o", "--output", help="by default RUN/report.html, or ./report.html for several runs")
    parser.add_argument(
        "--step", type=int, action="append", default=[], help="show this step's samples, and more of them; repeatable"
    )


def run(arguments: argparse.Namespace) -> None:
    from miles.run.directory import RunDirectory
    from miles.tracking.report.page import make_page
    from miles.tracking.report.samples import sample_files

    runs = {os.path.abspath(each.path): each for each in map(RunDirectory, arguments.runs)}
    problems = Problems()
    for path, directory in runs.items():
        with problems.collect():
            if not directory.exists:
                inside = sorted(marker.parent for marker in directory.path.glob("*/run.json"))
                fix = f"Name those in it, such as {inside[-1]}." if inside else "Name one that `miles train` has made."
                raise ConfigError(f"{path} is not a run's folder. {fix}")
            directory.check_usable()
    folders = list(map(Path, runs))
    problems.raise_any()
    for step in arguments.step:
        if not any(sample_files(folder, [step]) for folder in folders):
            problems.add(f"--step {step}: no samples of that step are saved. Name one that has a file in samples/.")
    problems.raise_any()
    target = Path(arguments.output or (folders[0] if len(folders) == 1 else ".")).expanduser().absolute()
    if target.is_dir():
        target /= "report.html"
    _write(target, make_page(folders, arguments.step))
    write(f"{printable(str(target))}\n")


def _write(path: Path, page: str) -> None:
    from miles.run.files import partial_name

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
