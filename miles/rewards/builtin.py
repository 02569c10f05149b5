"""The built-in rewards that compare a reply with its label. A label that is a list gives several right answers."""

import functools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from miles.sample import Sample

# After a digit or a bracket, a dash is a subtraction or a range.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")
_ONE_NUMBER = re.compile(rf"\$?({_NUMBER.pattern}(?:[eE][-+]?\d{{1,3}})?)\s*[%.]?")
_CHOICE_LABEL = re.compile(r"\(?([A-Za-z])[.)]?")
_CAPITAL = r"(?!I['\u2019 ] ?[a-z]|A (?!is\b|because\b)[a-z])([A-Z])\b"  # Not the pronoun, nor the article.
_CHOICES = [
    re.compile(r"\\boxed\{\s*(?:\\\w+\{)?\(?([A-Za-z])\b"),
    re.compile(rf"(?i:answer)(?: is)?[\s:*$(\[>]{{1,12}}(?i:option |choice )?(?:{_CAPITAL}|([a-z])(?=[.)]|\s*$))"),
    re.compile(r"\A[\s*(\[]*(?:([A-Z])[.):\]*]|([A-Za-z])[\s.)\]*]*\Z)"),
    re.compile(rf"(?<![\w'\u2019]){_CAPITAL}"),
]
# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")


def exact(reply: str, label: Any) -> float:
    if type(label) in (int, float):
        return float(_number_in_label(reply) == _number_in_label(label))
    if isinstance(label, bool):
        return float(reply.lower() == str(label).lower())
    return float(unicodedata.normalize("NFC", reply) == unicodedata.normalize("NFC", str(label).strip()))


def last_number(reply: str, label: Any) -> float:
    numbers = _NUMBER.findall(reply.replace("\u2212", "-"))
    return float(bool(numbers) and _decimal(numbers[-1]) == _number_in_label(_final(label)))


def f1(reply: str, label: Any) -> float:
    """The overlap of words, without case, punctuation and articles, as SQuAD scores it."""
    said, wanted = _words(reply), _words(str(label))
    if not wanted:
        return float(reply.casefold() == str(label).strip().casefold())
    return 2 * (said & wanted).total() / (said.total() + wanted.total())


def multiple_choice(reply: str, label: Any) -> float:
    for pattern in _CHOICES:
        if matches := list(pattern.finditer(reply)):
            return float("".join(matches[-1].groups("")).upper() == _letter_in_label(label))
    return 0.0


def math(reply: str, label: Any) -> float:
    math_verify = load_math_verify()
    text = _final(label)
    number = _number_in_label(text)
    if number is not None and not text.endswith("%"):
        text = f"{number:f}"
    # The library's own time-outs would score 0. Without them `reward.timeout_s` applies, as to any reward.
    wanted = math_verify.parse(text if "$" in text or "\\boxed" in text else f"${text}$", parsing_timeout=None)
    if not wanted:
        raise ValueError(f"the label {text!r:.80} cannot be read as mathematics")
    marked = re.findall(r"^#### *(\S.*)\Z", reply, re.MULTILINE)
    said = math_verify.parse(marked[0] if marked else reply, parsing_timeout=None)
    return float(math_verify.verify(wanted, said, timeout_seconds=None))


@functools.cache
def load_math_verify() -> Any:
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its time-outs are off.
    return math_verify


COMPARISONS: dict[str, Callable[[str, Any], float]] = {
    compare.__name__: compare for compare in (math, exact, last_number, f1, multiple_choice)
}


def grade(name: str, sample: Sample) -> float:
    """The built-in's score for what follows the reply's thinking, if it has any."""
    if problem := label_problem(name, sample.label):
        raise ValueError(problem)
    reply = sample.response if sample.last_turn is None else sample.last_turn
    reply = reply.rpartition("</think>")[2].strip()
    return max(COMPARISONS[name](reply, label) for label in _alternatives(sample.label))


def label_problem(name: str, labels: Any) -> str | None:
    """Why the built-in could not use this label. Cheap enough to ask of every record."""
    if type(labels) is str and name != "multiple_choice" and (name != "last_number" or labels.isdecimal()):
        return None
    for label in _alternatives(labels):
        if label is None or label != label:
            return f"the {name} reward needs a label."
        if type(label) in (dict, list):
            return f"the {name} reward needs text or a number as the label, not {label!r:.60}."
        if name == "last_number" and _number_in_label(_final(label)) is None:
            return f"the last_number reward needs a label such as 1234.5 or 1,234.5, not {_final(label)!r:.60}."
        if name == "multiple_choice" and _letter_in_label(label) is None:
            return f"the multiple_choice reward needs one letter as the label, not {label!r:.60}."
    return None


def _alternatives(label: Any) -> list[Any]:
    return label if isinstance(label, list) and label else [label]


def _final(label: Any) -> str:
    """GSM8K's labels are worked solutions, with the answer after `####`."""
    return str(label).rpartition("####")[2].strip()


def _decimal(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", ""))


def _number_in_label(label: Any) -> Decimal | None:
    match = _ONE_NUMBER.fullmatch(str(label).replace("\u2212", "-").removeprefix("+"))
    return _decimal(match[1]) if match else None


def _letter_in_label(label: Any) -> str | None:
    match = _CHOICE_LABEL.fullmatch(str(label).strip())
    return match[1].upper() if match else None


def _words(text: str) -> Counter[str]:
    text = unicodedata.normalize("NFKC", text).casefold()
    bare = "".join(character for character in text if unicodedata.category(character)[0] not in "PS")
    return Counter(word for word in _WORD.findall(bare) if word not in ("a", "an", "the"))
