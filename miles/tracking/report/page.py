"""Puts the runs' data, the page's script and Plotly in one file."""

import base64
import hashlib
import json
import string
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from miles.tracking.report.summary import summarize

_SAMPLE_BYTES = 6 << 20  # For all runs together.
_SCRIPTS = ("elements.js", "charts.js", "keyboard.js", "curves.js", "runs.js", "samples.js", "findings.js", "page.js")


def make_page(folders: Sequence[Path], sample_steps: Sequence[int] = ()) -> str:
    budget = _SAMPLE_BYTES // len(folders)
    runs = [summarize(path, name, sample_steps, budget) for path, name in zip(folders, names(folders), strict=True)]
    content = {"runs": runs, "steps": list(sample_steps), "written": time.time()}
    data = json.dumps(content, separators=(",", ":"), allow_nan=False)
    own = resources.files("miles.tracking.report")
    plotly = (resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    script = "\n".join((own / name).read_text("utf-8") for name in _SCRIPTS)
    return string.Template((own / "page.html").read_text("utf-8")).substitute(
        hashes=" ".join(map(_policy_hash, (plotly, script))),
        style=(own / "page.css").read_text("utf-8"),
        data=data.replace("<", "\\u003c"),  # So that no text can end its element.
        plotly=plotly,
        script=script,
    )


def names(folders: Sequence[Path]) -> list[str]:
    """The fewest last parts of their paths that tell them apart."""
    for count in range(1, max(len(folder.parts) for folder in folders) + 1):
        found = [str(Path(*folder.parts[-count:])) for folder in folders]
        if len(set(found)) == len(found):
            break
    return found


def _policy_hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
