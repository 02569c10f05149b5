"""A file of samples, one JSON line each. Nearly all of its cost is the tokens' numbers, which depots can write."""

import asyncio
import itertools
import json
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from miles.cluster.handle import gather
from miles.engine.depot import Depot
from miles.engine.depot_client import DepotClient
from miles.files import explaining_disk_errors, partial_name, start_file
from miles.sample import Group, Sample, columns_of, implied_columns, sample_fields, stored_reply
from miles.secrecy import masked

_BLOCK_SAMPLES = 32  # In one call. The driver prepares a block without giving way.

Writers = Sequence[DepotClient["SampleWriter"]]


class Unwritten(NamedTuple):
    """A sample for a writer. Its tokens are columns as arrays, or the name and version of a reply in that depot."""

    head: bytes
    response: Any
    prompt_ids: list[int]
    tokens: dict[str, Any] | tuple[str, int]


class SampleWriter(Depot):
    """A depot that also formats samples, and writes each line where the driver says."""

    def __init__(self, host: str, key: str) -> None:
        super().__init__(host, key)
        self._lines: dict[int, bytes] = {}

    def format(self, samples: dict[int, Unwritten | bytes]) -> dict[int, int]:
        """By their places in the file. Gives the sizes of their lines, which some are already."""
        lines = {place: each if isinstance(each, bytes) else self._line(each) for place, each in samples.items()}
        self._lines |= lines
        return {place: len(line) for place, line in lines.items()}

    def write(self, path: Path, offsets: dict[int, int]) -> None:
        lines, self._lines = self._lines, {}
        with explaining_disk_errors(path), partial_name(path).open("r+b") as file:
            for place, offset in sorted(offsets.items()):
                file.seek(offset)
                file.write(lines[place])

    def _line(self, sample: Unwritten) -> bytes:
        if isinstance(sample.tokens, dict):
            return _line(sample)
        name, version = sample.tokens
        ids, logprobs = array("i", self.shelf[name][0]), array("d", self.shelf[name][1])
        columns = {"response_ids": ids, "logprobs": logprobs} | implied_columns(len(ids), version)
        return _line(sample._replace(tokens=columns))


def sample_lines(groups: Sequence[Group]) -> Iterator[bytes]:
    for sample, is_last in _in_order(groups):
        yield _line(Unwritten(_head(sample, is_last), sample.response, sample.prompt_ids, columns_of(sample)))


async def stage_samples(path: Path, groups: Sequence[Group], writers: Writers) -> None:
    """For `commit_file`. It gives way after each sample or block, because engines may be streaming."""
    with start_file(path) as file:
        for line in () if writers else sample_lines(groups):
            file.write(line)
            await asyncio.sleep(0)
    if not writers:
        return
    samples, shares = _in_order(groups), {writer.address: list[int]() for writer in writers}
    for place, (sample, _) in enumerate(samples):
        stored = stored_reply(sample)
        shares[stored.ticket.depot if stored else writers[place % len(writers)].address].append(place)
    found = await gather(_format(writer, samples, shares[writer.address]) for writer in writers)
    sizes = {place: size for part in found for place, size in part.items()}
    offsets = list(itertools.accumulate((sizes[place] for place in range(len(samples))), initial=0))
    for writer, part in zip(writers, found, strict=True):  # In turn: on NFS, writes to one page would undo each other.
        with writer.lost_on_failure():
            await writer.handle.call(SampleWriter.write, path, {place: offsets[place] for place in part})


async def _format(
    writer: DepotClient[SampleWriter], samples: Sequence[tuple[Sample, bool]], places: list[int]
) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for start in range(0, len(places), _BLOCK_SAMPLES):
        block = {place: _unwritten(*samples[place]) for place in places[start : start + _BLOCK_SAMPLES]}
        with writer.lost_on_failure():
            sizes |= await writer.handle.call(SampleWriter.format, block)
    return sizes


def _unwritten(sample: Sample, is_last_piece: bool) -> Unwritten | bytes:
    """What a plug-in has read or replaced may be of types that a worker lacks, so the driver formats that itself."""
    stored = stored_reply(sample)
    tokens = (stored.ticket.name, stored.version) if stored else columns_of(sample)
    found = Unwritten(_head(sample, is_last_piece), sample.response, sample.prompt_ids, tokens)
    are_arrays = not isinstance(tokens, dict) or all(type(each) is array for each in tokens.values())
    return found if are_arrays and type(sample.response) is str else _line(found._replace(tokens=columns_of(sample)))


def _in_order(groups: Sequence[Group]) -> list[tuple[Sample, bool]]:
    """Each with whether it is its trajectory's last piece."""
    last_pieces = {id(each) for group in groups for each in {sample.index: sample for sample in group.samples}.values()}
    return [(sample, id(sample) in last_pieces) for group in groups for sample in group.samples]


def _head(sample: Sample, is_last_piece: bool) -> bytes:
    record = sample_fields(sample) | ({"draws": [each.to_json() for each in sample.draws]} if sample.draws else {})
    messages, _ = record.pop("messages", None), record.pop("tool_schemas", None)
    del record["response"], record["prompt_ids"]
    if sample.ending and is_last_piece:  # A single turn's are only its prompt and its response.
        record["messages"] = _shown(messages or [])
    record |= {name: _shown(record[name]) for name in ("label", "metadata")}
    record |= {"reward_notes": _shown(sample.reward_notes)} if sample.reward_notes else {}
    return json.dumps(record, default=str).encode()


def _line(sample: Unwritten) -> bytes:
    """msgspec, which is several times as fast, writes the numbers. It would refuse some of users' other values."""
    assert isinstance(sample.tokens, dict)
    lists = {name: list(values) for name, values in ({"prompt_ids": sample.prompt_ids} | sample.tokens).items()}
    numbers = msgspec.json.encode(lists, enc_hook=lambda value: value.item())
    return b'%b, "response": %b, %b\n' % (sample.head[:-1], json.dumps(_shown(sample.response)).encode(), numbers[1:])


def _shown(value: Any) -> Any:
    """What JSON has no place for becomes text, and no text holds a secret."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, dict):
        return {name if isinstance(name, str | int) else str(name): _shown(item) for name, item in value.items()}
    return list(map(_shown, value)) if isinstance(value, list | tuple) else masked(str(value))
