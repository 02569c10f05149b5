"""An attempt's calls as one token trie. Each call is a path, and keeps only the tokens that no earlier call has."""

import hashlib
import itertools
import json
import operator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from miles.data import Tokenizer
from miles.files import write_text
from miles.sample import Sample, Status
from miles.secrecy import masked_texts

FORMAT = 1


@dataclass(frozen=True)
class Call:
    """One call of the model.

    Its context is the first `shared` tokens of the path of call `parent`, and then `input_ids`.
    """

    api: str
    finish: str
    parent: int | None
    shared: int
    input_ids: list[int]
    reply: Sample

    @property
    def own(self) -> list[int]:
        return self.input_ids + self.reply.response_ids

    @property
    def end(self) -> int:
        return self.shared + len(self.input_ids) + len(self.reply.response_ids)


class Trace:
    """The calls of one attempt, from which its samples are made."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._branches: dict[tuple[int | None, int, int], int] = {}  # A call, by its parent, start and first token.

    def add(self, api: str, finish: str, reply: Sample) -> None:
        """`reply` holds the call's context as `prompt_ids`, and what was sampled after it."""
        context, parent, shared = reply.prompt_ids, None, 0
        while shared < len(context) and (found := self._branches.get((parent, shared, context[shared]))) is not None:
            parent, own = found, self.calls[found].own
            shared += _common_length(own, context[shared : shared + len(own)])
        reply.prompt_ids = []
        self.calls.append(call := Call(api, finish, parent, shared, context[shared:], reply))
        self._branches.setdefault((parent, shared, call.own[0]), len(self.calls) - 1)

    def samples(self, origin: Sample) -> list[Sample]:
        """A call that goes on from the very end of another joins its sample. Any other starts one, in its context.

        Equal ids with other images are another context.
        """
        samples: list[Sample] = []
        ending_with: dict[int | None, Sample] = {}
        for number, call in enumerate(self.calls):
            parent = self.calls[call.parent or 0]
            has_its_images = call.reply.images[: len(parent.reply.images)] == parent.reply.images
            if call.parent in ending_with and call.shared == parent.end and has_its_images:
                sample = ending_with.pop(call.parent)
                sample.append_context(call.input_ids)
            else:
                empty: dict[str, Any] = {
                    name: [] for name in ("response_ids", "logprobs", "loss_mask", "weight_versions")
                }
                context = self._path(call.parent, call.shared) + call.input_ids
                samples.append(sample := replace(origin, prompt_ids=context, status=Status.COMPLETED, **empty))
            sample.append_sampled(call.reply.response_ids, call.reply.logprobs, call.reply.weight_versions)
            sample.routing, sample.images = call.reply.routing, call.reply.images
            if call.finish == "length":
                sample.status = Status.TRUNCATED
            ending_with[number] = sample
        return samples

    def seal(self, path: Path, tokenizer: Tokenizer, facts: dict[str, Any]) -> None:
        """Writes the trace, and only then lets go of it."""
        calls = [
            {
                "api": call.api,
                "parent": call.parent,
                "shared": call.shared,
                "input": tokenizer.decode(call.input_ids),
                "output": tokenizer.decode(call.reply.response_ids),
                "finish": call.finish,
                **({"images": [each.file_name for each in call.reply.images]} if call.reply.images else {}),
                "input_ids": call.input_ids,
                "response_ids": call.reply.response_ids,
                "logprobs": call.reply.logprobs,
                "weight_versions": call.reply.weight_versions,
            }
            for call in self.calls
        ]
        for call in calls:
            call |= masked_texts({name: call[name] for name in ("input", "output")})
        content = {"format": FORMAT, **masked_texts(facts), "calls": calls}
        digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()
        write_text(path, json.dumps(content | {"digest": digest}))
        self.calls, self._branches = [], {}

    def _path(self, number: int | None, length: int) -> list[int]:
        parts = []
        while number is not None:
            call = self.calls[number]
            parts.append(call.own[: length - call.shared])
            number, length = call.parent, call.shared
        return [token for part in reversed(parts) for token in part]


def _common_length(a: list[int], b: list[int]) -> int:
    if a == b:
        return len(a)
    differences = itertools.compress(itertools.count(), map(operator.ne, a, b))
    return next(differences, min(len(a), len(b)))
