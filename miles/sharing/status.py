"""What `miles status` shows."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator, Sequence

from miles.cluster.link import Message, connect, pool_sockets
from miles.errors import ConfigError

_ANSWER_S = 10.0


async def describe_pools(name: str | None) -> str:
    """All of this user's pools on this machine, or the one named."""
    names = sorted({path.name for path in pool_sockets()})
    texts = dict(zip(names, await asyncio.gather(*map(_describe, names)), strict=True))
    running = {each: text for each, text in texts.items() if text}
    if name and name not in running:
        others = f"Those running: {', '.join(running)}." if running else "Start one with `miles train pool.name=NAME`."
        raise ConfigError(f"No pool named {name} is running on this machine. {others}")
    return running[name] if name else "\n\n".join(running.values()) or "No pool is running on this machine."


def describe_status(status: Message) -> str:
    jobs = [["JOB", "PID", "STEP", "GROUPS", "PHASE", "FOLDER"]]
    for job in status["jobs"]:
        step = f"{job['step']}/{job['steps']}" if job.get("step") else "-"
        groups = f"{job['completed']}/{job['wanted']}" if job.get("wanted") else "-"
        jobs.append([job["name"], str(job["pid"]), step, groups, job["phase"], job["folder"]])
    devices = [["DEVICE", "NODE", "HELD BY", "FOR"]]
    for device, run in itertools.groupby(enumerate(status["devices"]), lambda each: each[1]):
        first, *rest = (number for number, _ in run)
        devices.append([f"{first}-{rest[-1]}" if rest else str(first), device["node"], *(device["holder"] or "--")])
    count = len(status["devices"])
    title = f"Pool {status['name']}: {count} device{'s' * (count != 1)}, process {status['pid']}"
    return "\n".join([title, "", *_table(jobs), "", *_table(devices)])


async def _describe(name: str) -> str | None:
    if not (link := await connect(name)):
        return None
    with contextlib.closing(link):
        link.send("status")
        try:
            status = await asyncio.wait_for(link.receive(), _ANSWER_S)
        except TimeoutError:
            return f"Pool {name}: no answer in {_ANSWER_S:g} s. It may still be waiting for Ray or its devices."
    return describe_status(status) if status else None


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows)
