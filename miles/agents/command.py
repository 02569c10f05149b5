"""What `agent.command` runs, and which of the user's files it needs to see for that."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from miles.agents.sandbox.base import Mount
from miles.agents.sandbox.local import SYSTEM
from miles.errors import ConfigError

SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin")
_SHELL_WORDS = {"|", "||", "&&", ";", "&", ">", ">>", "<", "2>", "2>&1"}
_RUNTIMES = re.compile(r"(python|pypy|node|ruby|perl)[\d.]*")
_SCRIPT = re.compile(r"(?!/usr/).*\.(py|[cm]?js|rb|pl)")
_PACKAGES = "node_modules"


@dataclass(frozen=True)
class Command:
    """An agent's command line, and what it needs to see.

    `files` are those that it names. Everything is mounted where it lies on the host.
    """

    words: list[str]
    files: list[Path]
    mounts: list[Mount]
    path: str | None  # PATH, unless an image has its own.


def split_command(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"agent.command cannot be read ({error}). Quote it as a shell would.") from None
    if not words or _SHELL_WORDS.intersection(words) or re.match(r"\w+=", words[0]):
        raise ConfigError(
            "agent.command is a program and its arguments, and no shell reads it. "
            "Put pipes and redirections in a script, and variables in agent.env."
        )
    return words


def resolve_command(words: Sequence[str], *, in_image: bool) -> Command:
    """In an image, a program that is named without a folder is the image's. So is a path that the host lacks."""
    program, *arguments = words
    files = [Path(word).absolute() for word in arguments if os.path.isfile(word) and not _is_system(word)]
    arguments = [str(Path(word).absolute()) if Path(word).absolute() in files else word for word in arguments]
    if in_image:
        if "/" in program and os.path.isfile(program) and not _is_system(program):
            files.append(Path(program := os.path.abspath(program)))
        return Command([program, *arguments], files, _read_only(files), None)
    found = _find(program)
    if _RUNTIMES.fullmatch(Path(program).name) and arguments and _SCRIPT.fullmatch(arguments[0]) and not files:
        raise ConfigError(f"agent.command: there is no {arguments[0]}. Check the path.")
    command = [found, *arguments]
    if interpreter := _interpreter(found):
        files.append(Path(found))
        command = [*interpreter, os.path.realpath(found), *arguments]
    real = os.path.realpath(command[0])
    if not (_venv(command[0]) or _is_system(real)):  # Elsewhere a program finds its libraries from its real place.
        command[0] = real
    needed = [*files, *_needs(command[0]), *(_needs(found) if interpreter else [])]
    path = dict.fromkeys([os.path.dirname(command[0]), *SYSTEM_PATH])
    return Command(command, files, _read_only(needed), ":".join(path))


def read_mount(entry: str) -> Mount:
    source, *rest = entry.split(":")
    mode = rest.pop() if rest and rest[-1] in ("ro", "rw") else "ro"
    source = os.path.abspath(os.path.expanduser(source))
    if len(rest) > 1 or (rest and not rest[0].startswith("/")):
        raise ConfigError(f"agent.mounts: {entry} is not understood. Write PATH, PATH:/TARGET, or either with :rw.")
    if not os.path.exists(source):
        raise ConfigError(f"agent.mounts: there is no {source}. Check the path.")
    return source, rest[0] if rest else source, mode == "rw"


def _find(program: str) -> str:
    """`python` is the one that runs miles, whether or not its environment was activated."""
    if program in ("python", "python3"):
        return sys.executable
    if found := shutil.which(os.path.expanduser(program)):
        return os.path.abspath(found)
    fix = "Make it executable, or name its interpreter." if os.path.isfile(program) else "Check its name and PATH."
    raise ConfigError(f"agent.command: {program} is not a program that can be run. {fix}")


def _interpreter(program: str) -> list[str]:
    with open(program, "rb") as file:
        line = os.fsdecode(file.readline(512))
    words = line[2:].split() if line.startswith("#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if word != "-S"]
    return [_find(words[0]), *words[1:]] if words else []


def _venv(program: str) -> Path | None:
    root = Path(program).parent.parent
    return root if (root / "pyvenv.cfg").exists() and _RUNTIMES.fullmatch(Path(program).name) else None


def _needs(program: str) -> Iterator[Path]:
    """Never a whole prefix: an environment may be a project's own folder, and ~/.local holds much else."""
    real = Path(program).resolve()
    yield real
    if venv := _venv(program):
        yield from (venv / name for name in ("bin", "lib", "lib64", "pyvenv.cfg"))
        link = Path(program)
        while link.is_symlink():
            link = Path(os.path.normpath(link.parent / link.readlink()))
            yield from (link.parent, link.parent.parent / "lib")
        home = re.search(r"(?m)^home\s*=\s*(.+)$", (venv / "pyvenv.cfg").read_text())
        yield from [Path(home[1].strip()).parent / "lib"] if home else []
    if _RUNTIMES.fullmatch(real.name):
        yield real.parent.parent / "lib"
    if _PACKAGES in real.parts and _interpreter(str(real)):
        yield Path(*real.parts[: real.parts.index(_PACKAGES) + 1])


def _is_system(path: str | Path) -> bool:
    return any(Path(path).absolute().is_relative_to(root) for root in SYSTEM)


def _read_only(paths: Sequence[Path]) -> list[Mount]:
    kept = {path for path in paths if path.exists() and not _is_system(path)}
    return [(str(path), str(path), False) for path in sorted(kept) if kept.isdisjoint(path.parents)]
