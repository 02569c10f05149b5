"""Reads and checks every record once, before any worker starts."""

from array import array
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from miles.config.inputs import DataConfig
from miles.data.lengths import LengthCheck
from miles.data.problems import NOT_UTF8, TOO_DEEP, BadRecord, quoted
from miles.data.prompts import PromptSet, Store
from miles.data.records import Fields, check_limits
from miles.data.rendering import Renderer
from miles.data.roster import Roster, fingerprint, question_hash, without_reply
from miles.data.sources import Source, Stream, resolve_sources
from miles.data.tasks import TASK_FIELD
from miles.data.tokenizer import Tokenizer
from miles.errors import ConfigError

RecordCheck = Callable[[Any, dict[str, Any]], str | None]

_MAX_PROBLEMS = 10
_FROM_CONFIG: Any = object()


def load_prompts(
    config: DataConfig,
    tokenizer: Tokenizer,
    *,
    max_prompt_tokens: int,
    vocab_size: int,
    key: str = "data.path",
    path: Any = _FROM_CONFIG,
    supervised: bool = False,
    check: RecordCheck | None = None,
) -> PromptSet:
    """The prompts at `path`, which config key `key` named.

    Pass `Grader.check_record` as `check`: it refuses the records that the reward cannot grade, such as those without a
    label. If `supervised`, records hold their replies, and the limit applies to the whole length.
    """
    sources = resolve_sources(key, config.path if path is _FROM_CONFIG else path)
    renderer = Renderer(config, tokenizer, supervised)
    fields = Fields(config, supervised, check, renderer.roles)
    scan = _Scan(fields, LengthCheck(renderer, max_prompt_tokens, vocab_size), check, supervised)
    shares = []
    for source in sources:
        scan.read_source(key, source, max_prompt_tokens)
        shares.append((len(scan.store), source.weight or 1))
    if scan.problems:
        raise ConfigError(*scan.problems)
    scan.store.flush()
    if all(source.weight is None for source in sources):
        shares = shares[-1:]
    roster = Roster(*map(np.array, (scan.rows, scan.records, scan.fingerprints)))
    return PromptSet(
        scan.store, renderer, roster, np.array(scan.questions), shares, dropped=len(scan.store) - len(roster)
    )


class _Scan:
    """What one pass over the records has found."""

    def __init__(self, fields: Fields, lengths: LengthCheck, check: RecordCheck | None, supervised: bool) -> None:
        self._supervised = supervised
        self._fields = fields
        self._lengths = lengths
        self._check = check
        self._encode = msgspec.json.Encoder(enc_hook=str).encode
        self._labelled = False
        self.store = Store()
        self.rows = array("q")
        self.records = array("Q")
        self.fingerprints = array("I")
        self.questions = array("Q")
        self.problems: list[str] = []

    def read_source(self, key: str, source: Source, limit: int) -> None:
        stored, kept, problems = len(self.store), len(self.rows), len(self.problems)
        self._labelled = False
        for stream in source.streams:
            self._read_stream(stream)
        if len(self.problems) > problems:
            return
        if len(self.store) == stored:
            self.problems.append(f"{key}: {source.name} has no records. Add some, or name another file.")
        elif len(self.rows) == kept:
            self.problems.append(
                f"{key}: all {len(self.store) - stored} prompts of {source.name} are over {limit} tokens. "
                "Raise data.max_prompt_tokens, or lower rollout.max_new_tokens to leave them more of the context."
            )
        elif not self._labelled and self._fields.label not in (None, DataConfig().label_key):
            self.problems.append(
                f'{key}: no record of {source.name} has a "{self._fields.label}" '
                f"(the other fields: {quoted(self.store[stored][2])}). Set data.label_key."
            )

    def _read_stream(self, stream: Stream) -> None:
        seen: set[str] = set()
        bad = 0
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
            if problem not in seen or len(self.rows) > 0:
                self.problems.append(f"{stream.name}, {stream.unit} {position}: {problem}")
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
