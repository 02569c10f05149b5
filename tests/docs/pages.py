"""Reads the commands, files, links and anchors of a Markdown page."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]

_FENCE = re.compile(r"^ *```(?P<language>\w*)\n(?P<body>.*?)^ *```$", re.MULTILINE | re.DOTALL)
_SPAN = re.compile(r"`(?P<span>[^`]+)`")
_CODE = re.compile(f"{_FENCE.pattern}|{_SPAN.pattern}", _FENCE.flags)
_COMMAND_IN_PROSE = re.compile(r"(miles|bash|sh|source|python3?|pip|pytest|docker|podman|sbatch|ray|git|hf|\S+\.sh) ")
_FILE_NAME = re.compile(r"# (\S+\.\w+)\n")


@dataclass
class Command:
    """A line of a `bash` block, or a command in prose or a table. `output` is the `text` block after it."""

    text: str
    status: int = 0
    output: str = ""

    @property
    def words(self):
        return shlex.split(self.text)


@dataclass
class File:
    """A block that the reader saves. Its first line is a comment with its name."""

    name: str
    text: str


def read_steps(page):
    """All that the page tells its reader to type or to save, in order."""
    steps = []
    for code in _CODE.finditer(page):
        if code["span"]:
            span = " ".join(code["span"].split())
            steps += [Command(span)] if _COMMAND_IN_PROSE.match(span) else []
        elif code["language"] == "bash":
            steps += [_command(line) for line in code["body"].replace("\\\n", "").splitlines() if line.strip()]
        elif code["language"] == "text":
            steps[-1].output = code["body"]
        elif name := _FILE_NAME.match(code["body"]):
            steps.append(File(name[1], code["body"]))
        else:
            raise ValueError(f"Mark this block as `bash` or `text`, or begin it with `# FILE`:\n{code['body']}")
    return steps


def _command(line):
    text, _, comment = line.partition(" # ")
    status = re.search(r"Exits (\d+)", comment)
    return Command(" ".join(text.split()), int(status[1]) if status else 0)


def relative_links(page):
    prose = _CODE.sub("code", page)
    targets = re.findall(r"\]\(([^)\s]+)[^)]*\)", prose) + re.findall(r"^\[[^]]+\]: +(\S+)", prose, re.MULTILINE)
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def anchors(page):
    """The headings' ids, by GitHub's rule."""
    found = []
    for heading in re.findall(r"^#+ +(.*)$", _FENCE.sub("", page), re.MULTILINE):
        anchor = plain = re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{plain}-{repeats}"
        found.append(anchor)
    return found
