"""Reads and checks every record once, before any worker starts."""

import re
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from miles.config.entry_keys import DATA_OPTIONS
from miles.config.inputs import DataConfig
from miles.config.own_settings import naming, own_data
from miles.data.image_store import ImageStore
from miles.data.lengths import LengthCheck
from miles.data.offer import Offer
from miles.data.problems import NOT_UTF8, TOO_DEEP, BadRecord, quoted
from miles.data.prompts import PromptSet, Span, example_at
from miles.data.records import Fields, check_limits
from miles.data.rendering import Renderer
from miles.data.roster import Roster, fingerprint, question_hash, without_reply
from miles.data.sources import Source, Stream, TaskReader, resolve_sources
from miles.data.store import Store
from miles.data.tasks import TASK_FIELD
from miles.data.tokenizer import Tokenizer
from miles.errors import ConfigError, Problems
from miles.models.vision.tower import Tower

RecordCheck = Callable[[Any, dict[str, Any]], str | None]

_MAX_PROBLEMS = 10
_FROM_CONFIG: Any = object()
_OWN_OPTION = re.compile(rf"\bdata\.(?=(?:{'|'.join(DATA_OPTIONS)})\b)")


def load_prompts(
    config: DataConfig,
    tokenizer: Tokenizer,
    *,
    max_prompt_tokens: int,
    vocab_size: int,
    key: str = "data.path",
    path: Any = _FROM_CONFIG,
    supervised: bool = False,
    check: RecordCheck | Mapping[str | None, RecordCheck] | None = None,
    offer: Offer | None = None,
    tower: Tower | None = None,
    gym: TaskReader | None = None,
) -> PromptSet:
    """The prompts at `path`, which config key `key` named.

    Pass `Grader.check_record` as `check`: it refuses the records that the reward cannot grade, such as those without a
    label. A map has each source's check. If `supervised`, records hold their replies, and the limit applies to the
    whole length.
    """
    sources = resolve_sources(key, config.path if path is _FROM_CONFIG else path, config.revisions, gym)
    problems, readers, images = Problems(), [], ImageStore(tower)
    shared: dict[tuple[str | None, str], _Reader] = {}  # Making one probes the chat template.
    for entry in (source.entry for source in sources):
        with problems.collect(), naming(key, entry):
            if (kind := (entry.name, repr(entry.options))) not in shared:
                own, own_check = own_data(entry, config), check[entry.name] if isinstance(check, Mapping) else check
                renderer = Renderer(own, tokenizer, supervised, offer, images)
                fields = Fields(own, supervised, own_check, renderer.roles, images)
                shared[kind] = _Reader(
                    renderer, fields, LengthCheck(renderer, max_prompt_tokens, vocab_size), own_check
                )
            readers.append(shared[kind])
    problems.raise_any()
    scan, shares = _Scan(supervised), []
    for source, reader in zip(sources, readers, strict=True):
        scan.read_source(key, source, reader, max_prompt_tokens)
        shares.append((len(scan.store), source.entry.weight or 1))
    if scan.problems:
        raise ConfigError(*scan.problems)
    scan.store.flush()
    if all(source.entry.weight is None for source in sources):
        shares = shares[-1:]
    roster = Roster(*map(np.array, (scan.rows, scan.records, scan.fingerprints)))
    return PromptSet(
        scan.store, scan.spans, roster, np.array(scan.questions), shares, len(scan.store) - len(roster), images
    )


@dataclass(frozen=True)
class _Reader:
    """How the records of an entry are taken apart, checked and rendered."""

    renderer: Renderer
    fields: Fields
    lengths: LengthCheck
    check: RecordCheck | None


class _Scan:
    """What one pass over the records has found."""

    def __init__(self, supervised: bool) -> None:
        self._supervised = supervised
        self._encode = msgspec.json.Encoder(enc_hook=str).encode
        self._labelled = False
        self.store = Store()
        self.spans: list[Span] = []
        self.rows = array("q")
        self.records = array("Q")
        self.fingerprints = array("I")
        self.questions = array("Q")
        self.problems: list[str] = []

    def read_source(self, key: str, source: Source, reader: _Reader, limit: int) -> None:
        stored, kept, problems = len(self.store), len(self.rows), len(self.problems)
        self._entry, self._kept_before = source.entry, kept
        self._fields, self._lengths, self._check = reader.fields, reader.lengths, reader.check
        self._labelled = False
        for stream in source.streams:
            self._read_stream(stream)
        path, dropped = source.entry.path, len(self.store) - stored - (len(self.rows) - kept)
        self.spans.append(Span(len(self.store), source.entry.name, reader.renderer, dropped))
        if len(self.problems) > problems:
            return
        if len(self.store) == stored:
            self._note(f"{key}: {path} has no records. Add some, or name another file.")
        elif len(self.rows) == kept:
            self._note(
                f"{key}: all {dropped} prompts of {path} are over {limit} tokens. "
                f"Raise {key.partition('.')[0]}.max_prompt_tokens, "
                "or lower rollout.max_new_tokens to leave them more of the context."
            )
        elif not self._labelled and self._fields.label not in (None, DataConfig().label_key):
            others = [*example_at(self.store, stored)[2], *self._fields.unread]
            self._note(
                f'{key}: no record of {path} has a "{self._fields.label}" '
                f"(the other fields: {quoted(others)}). Set data.label_key."
            )

    def _note(self, problem: str) -> None:
        """In an entry with settings of its own, the fix is there too."""
        is_own = self._entry.name or self._entry.options
        self.problems.append(_OWN_OPTION.sub("its entry's ", problem) if is_own else problem)

    def _read_stream(self, stream: Stream) -> None:
        seen: set[str] = set()
        bad, self._fields.images.folder = 0, stream.folder
        for position, record in stream.read(self._fields):
            try:
                self._add(record)
                continue
            except BadRecord as error:
                problem = str(error)
            except UnicodeEncodeError:
                problem = NOT_UTF8
            except RecursionError:
                problem = TOO_DEEP
            bad += 1
            # A wrong key is wrong on every line, and once is enough to say so.
            if problem not in seen or len(self.rows) > self._kept_before:
                self._note(f"{stream.name}, {stream.unit} {position}: {problem}")
            seen.add(problem)
            if len(self.problems) >= _MAX_PROBLEMS:
                raise ConfigError(*self.problems, "The records after these were not checked.")
            if bad >= _MAX_PROBLEMS:
                return

    def _add(self, record: Any) -> None:
        if type(record) is BadRecord:
            raise record
        example = self._fields.example(record)
        encoded = self._encode(example)
        check_limits(encoded, example)
        prompt, label, metadata, _ = example
        if self._check and (problem := self._check(label, metadata)):
            raise BadRecord(problem)
        row = self.store.append(encoded)
        if self._lengths.fits(example):
            self.rows.append(row)
            if TASK_FIELD in metadata:  # A task is the same wherever its folder lies.
                encoded = self._encode([prompt, label, metadata | {TASK_FIELD: ""}, *example[3:]])
            self.records.append(xxh3_64_intdigest(encoded))
            # All replies to a prompt are held out together.
            self.fingerprints.append(fingerprint(without_reply(prompt) if self._supervised else prompt))
            self.questions.append(question_hash(prompt))
        self._labelled |= self._fields.had_label
