"""How a resume differs from its run, and what follows from each difference. Contents count, and paths do not."""

import enum
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from miles.config.environment import FREE_FORM
from miles.config.option import walk
from miles.config.paths import placeless
from miles.config.schema import Config
from miles.resume.identity import Identity

# The digest that tells whether a key names the same thing, whatever it says.
_DECIDED_BY = {
    "data.path": "data.path",
    "model.path": "model.path (weights)",
    "model.revision": "model.path (weights)",
    "algorithm.teacher": "algorithm.teacher (weights)",
    "algorithm.teacher_revision": "algorithm.teacher (weights)",
}


class Verdict(enum.IntEnum):
    """What follows from a difference, from the mildest on."""

    SAID = 1  # As a rotated secret is.
    RECORDED = 2  # It is allowed, and scores from before and after it cannot be compared.
    REFUSED = 3  # Recorded too, with run.allow_changes=true.


@dataclass(frozen=True)
class Difference:
    """A key or an input in which a resume differs from its run."""

    key: str
    text: str
    verdict: Verdict

    def __str__(self) -> str:
        return f"{self.key}: {self.text}"


def compare(before: Identity, now: Identity) -> list[Difference]:
    """At most one for each key or part, the gravest."""
    everything = [*_in_settings(before, now), *_in_entries(before, now), *_in_contents(before, now)]
    found = sorted(everything, key=lambda each: -each.verdict)
    first = {each.key: each for each in reversed(found)}
    return [each for each in found if first[each.key] is each]


def _in_settings(before: Identity, now: Identity) -> Iterator[Difference]:
    for key, field, default in walk(Config()):
        if field.metadata["secret"] or _is_decided_by_content(key, before, now):
            continue
        old, new = before.settings.get(key, default), now.settings[key]
        if key == "eval.temperature" and {old, new} == {0, None} and _samples_once(now):  # Both are greedy.
            continue
        if key == "data.template_date" and old is None:  # The run had no date of its own, and gets one now.
            continue
        is_scoring = key.startswith("eval.") and key != "eval.every"
        verdict = Verdict.REFUSED if not field.metadata["may_change"] else Verdict.RECORDED if is_scoring else None
        reads_variables = [key in each.environment for each in (before, now)]
        if not any(reads_variables) or (key in FREE_FORM and all(reads_variables) and old != new):
            if verdict and placeless(key, old) != placeless(key, new):
                yield Difference(key, _described(key, old, new), verdict)
        elif verdict or old == new:
            yield from _in_environment(key, verdict, before, now)


def _in_entries(before: Identity, now: Identity) -> Iterator[Difference]:
    for part in before.entries | now.entries:
        if before.entries.get(part) != now.entries.get(part):
            yield Difference(part, "it has changed in an entry", Verdict.REFUSED)


def _samples_once(run: Identity) -> bool:
    return run.settings["eval.samples_per_prompt"] == 1 and "samples_per_prompt" not in str(run.settings["eval.path"])


def _described(key: str, old: Any, new: Any) -> str:
    """What is written freely may hold a secret that was typed, and the report shows this."""
    return (
        "it has changed" if key in FREE_FORM or (key == "eval.path" and "://" in f"{old}{new}") else f"{old} -> {new}"
    )


def _in_environment(key: str, verdict: Verdict | None, before: Identity, now: Identity) -> Iterator[Difference]:
    """What is written freely may be a secret under any name, and rotating one must not block a resume."""
    (old, old_plain), (new, new_plain) = (
        each.environment.get(key) or [now.hash_of(key, each.settings.get(key))] * 2 for each in (before, now)
    )
    if old == new:
        return
    if key in FREE_FORM:
        steers = old_plain != new_plain and key in ("run.plugin_args", "agent.command")
        verdict = Verdict.RECORDED if steers else None
    was, is_now = before.settings.get(key), now.settings[key]
    text = "the environment gives it another value" if was == is_now else _described(key, was, is_now)
    yield Difference(key, text, verdict or Verdict.SAID)


def _in_contents(before: Identity, now: Identity) -> Iterator[Difference]:
    for part in (part for part, digest in before.digests.items() if now.digests.get(part, digest) != digest):
        key = part.partition(" ")[0]
        old, new = before.settings.get(key), now.settings.get(key)
        is_named_anew = key in ("eval.path", "eval.function") and old != new
        has_arguments = part == key and ":" in str(new) and key not in ("data.path", "agent.command")
        has_others = has_arguments and before.settings.get("run.plugin_args") != now.settings["run.plugin_args"]
        text = "its contents, or run.plugin_args, have changed" if has_others else "its contents have changed"
        yield Difference(part, text, Verdict.RECORDED if is_named_anew else Verdict.REFUSED)


def _is_decided_by_content(key: str, before: Identity, now: Identity) -> bool:
    """Format 1 has no digest of the weights, so there a model's path counts for as long as it exists."""
    if key not in _DECIDED_BY:
        return False
    old = before.settings.get(key)
    is_gone = isinstance(old, str) and os.path.isabs(old) and not os.path.exists(old)
    return key == "data.path" or is_gone or all(_DECIDED_BY[key] in each.digests for each in (before, now))
