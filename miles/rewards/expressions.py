"""Tells mathematics from the prose around it, to find the value that a statement or a whole reply gives."""

import re
from string import ascii_lowercase
from typing import NamedTuple

from miles.rewards.answers import Reply, Statement
from miles.rewards.notation import is_unit, plain

_SPAN = (
    r"\$\$[^$]++\$\$|\\\[(?:(?!\\[\[\]]).)++\\\]|\\\((?:(?!\\[()]).)++\\\)"
    r"|(?<![\\\d])\$(?:(?=\d)[^$\n]++(?<! )|(?!\d)(?:\\\$|[^$\n])++)\$(?!\d)"  # Not the text between two prices.
)
_TOKEN = re.compile(
    rf"(?P<span>{_SPAN})|\\begin(?:(?!\\begin|\\end).)*+\\end\{{\w*+\}}|\\text\{{[^{{}}]*+\}}|\\[a-zA-Z]++|\\."
    r"|(?P<stop>\n|[.?](?!\S)|(?:;|(?<! ):)(?!\S| [-\d\\])|(?<=[^\W\d]):|!(?= [A-Z])|<<|>>|"
    r"(?<![\w)])\*\*|\*\*(?![\w(-])|[\u2014。#\u2600-\u27bf\U0001f300-\U0001faff]|</?\w++>"
    r"|\bto \d++ (?=decimal|significant|d\.?p|s\.?f)"
    r"|(?<=[\d$%]) (?=\((?:[^()a-zA-Z\\]|\\times|x(?= \d))*+(?:\)|[a-zA-Z]{2}))|(?<=\d) - (?=[a-zA-Z]{3}))"
    r"|(?P<word>[万亿]|[ap]\.m\.?|[^\W\d_]++(?:['\u2019-][^\W\d_]{2,}+|['\u2019][st]\b)*+)",
    re.DOTALL,
)
_MATHEMATICAL_WORD = re.compile("sqrt|pi|sin|cos|tan|cot|sec|csc|log|ln|exp|inf|infinity|negative|squared|cubed")
_OPERATOR_BEFORE = re.compile(r"(?:[\d^_{/]|[-+*/=] ?)\Z")
_OPERATOR_AFTER = re.compile(r"[\^_}]|[+*/=]\w| [-+*/] [\w\\(]")
_PRODUCT = re.compile(r"(?!by|my|why|try)[b-df-hj-np-tv-z]+|a[bcx]|abc|uv")  # Letters that spell no word.
_FACTOR_BEFORE = re.compile(r"(?:[\d})]|\\[a-z]+|\b[b-z]) \Z")
_HAS_VALUE = re.compile(r"\d|\\(?!text|[()\[\]])|\bpi\b")
_SENTENCE_END = re.compile(r"(?:[.!?](?=\s)|。|\n)(?!\s?(?i:or|maybe)\b)")
_ALTERNATIVE = re.compile(
    r"(?:\b(?:or|oder|ou|или|maybe|perhaps|possibly)\b(?: (?:it|is|be|even|maybe))*|或者?)[ ,(*]*\Z", re.I
)
_NEXT_IN_LIST = re.compile(r"[ *]*(?:,? ?and|和|to|[,;])[ *]*")
_LEAD_IN = re.compile(r"\W*+(?:(?:approximately|about|exactly)\W*+)?", re.IGNORECASE)
# A solution that follows "Answer:" starts with a sum or with its first numbered step.
_WORKING = re.compile(
    r"[$\d.,() ]++(?:[-+*/x]|\\times|\\cdot)(?:(?![,.;] |\b(?:as|because|since|when|where|if)\b)[^=\n])*+"
    r"=[^\n]*?(?:\n|\. )|1[.)] [^\n]*+\n.*?^2[.)] ",
    re.S | re.M,
)
_REASON = re.compile(r",? (?:because|since)\b|, (?:as|which|it|there)\b")
_BOUND = re.compile(r"\b(?:not|than|between)[ *]*\Z")


class Expression(NamedTuple):
    """A stretch of mathematics, and the prose between it and the one before."""

    before: str
    text: str


def stated_value(reply: Reply) -> str | None:
    """The mathematics of the statement that counts, in plain text. Its alternatives are joined by commas.

    A statement in prose with several values, or none, yields to an earlier one that is clear.
    """
    unclear = None
    for statement in reply.statements:
        text, section = plain(statement.text), plain(statement.section)
        if statement.enclosed and not any(map(_is_prose, _TOKEN.finditer(text))):
            return text
        found = expressions(text)
        values = [each for each in expressions(section) if _HAS_VALUE.search(each.text)]
        is_working = len(values) > 1 and not statement.mid_sentence and _WORKING.match(section)
        is_spelled_out = len(found) > 1 and found[1].before.strip() in ("plus", "minus", "times", "divided by")
        if found and _LEAD_IN.fullmatch(found[0].before) and not (is_working or is_spelled_out):
            return _with_alternatives(found)
        if len(values) == 1 and not statement.mid_sentence:
            return _in_prose(values)
        if statement.enclosed and not values:
            return unclear or text
        if unclear is None and (values or not statement.mid_sentence):
            unclear = _in_prose(values) if values else text
    return unclear


def last_value(text: str) -> str | None:
    """The last mathematics in plain text that states no answer."""
    found = expressions(text)
    values = [each for each in found if _HAS_VALUE.search(each.text)] or found
    if not values:
        return None
    value = values.pop()
    parts = [value.text]
    while values and _is_span(value.text) and _is_span(values[-1].text) and value.before.strip(" ,") in ("and", "or"):
        value = values.pop()
        parts.append(value.text)
    return ", ".join(reversed(parts))


def wordings(statement: Statement) -> list[str]:
    """What a statement in words may mean as its answer: all of it, its first sentence, or that up to its reason."""
    if statement.enclosed:
        return [statement.text]
    sentence = _SENTENCE_END.split(statement.text, 1)[0]
    return [
        statement.section.strip(),
        statement.text,
        sentence,
        _REASON.split(sentence, 1)[0],
    ]


def expressions(text: str) -> list[Expression]:
    found = []
    previous_end = start = 0
    breaks = [token.span() for token in _TOKEN.finditer(text) if token["stop"] or _is_prose(token)]
    for end, next_start in [*breaks, (len(text), len(text))]:
        if run := _trimmed(text[start:end]):
            offset = text.index(run, start)
            found.append(Expression(text[previous_end:offset], run))
            previous_end = offset + len(run)
        start = next_start
    return found


def _is_prose(token: re.Match[str]) -> bool:
    word, text, (start, end) = token["word"], token.string, token.span()
    if not word or _MATHEMATICAL_WORD.fullmatch(word):
        return False
    before = text[max(0, start - 12) : start]
    if is_unit(word.replace(".", "")) and re.search(r"(?:[\d}$] ?|\b(?:square|cubic|sq) )\Z", before):
        return False
    if not word.isascii():
        return len(word) > 1 or not "\u0370" <= word <= "\u03ff"
    if len(word) == 1:
        return word in "aAI" and bool(re.match(r" [\w$]", text[end : end + 2])) and not _OPERATOR_BEFORE.search(before)
    if len(word) > 3:
        return not before.endswith(("/", "_", "{")) and word.lower() not in ascii_lowercase
    if _PRODUCT.fullmatch(word) and _FACTOR_BEFORE.search(before):
        return False
    return not (_OPERATOR_BEFORE.search(before.replace("**", "  ")) or _OPERATOR_AFTER.match(text, end))


def _trimmed(run: str) -> str:
    """Without the punctuation and the unpaired brackets that belong to the prose on either side."""
    run = run.strip(" ,\"'“”`_").lstrip("=:;!* ").rstrip(" (*-+/=,")
    surplus = run.count("(") + run.count("[") - run.count(")") - run.count("]")
    if surplus > 0:
        run = run.removeprefix("(")
    elif surplus < 0:
        run = run.removesuffix(")")
    return run if re.search(r"[^\W_]", run) else ""


def _with_alternatives(found: list[Expression]) -> str:
    parts = [found[0].text]
    for position, each in enumerate(found[1:], 1):
        if _SENTENCE_END.search(each.before):
            break
        if _ALTERNATIVE.search(each.before[-40:]) or (position == len(parts) and _NEXT_IN_LIST.fullmatch(each.before)):
            parts.append(each.text)
        elif len(parts) == 1 and each.before.rstrip(" *").endswith("="):  # As in "3 boxes + 4 boxes = 7 boxes".
            parts = [each.text]
    return ", ".join(parts)


def _in_prose(values: list[Expression]) -> str:
    """A sentence gives the value that it sets in bold, or else its last."""
    bold = [index for index, each in enumerate(values) if each.before.endswith("**")]
    index = bold[-1] if bold else len(values) - 1
    while index and (_ALTERNATIVE.search(values[index].before[-40:]) or _NEXT_IN_LIST.fullmatch(values[index].before)):
        index -= 1
    return "" if _BOUND.search(values[index].before[-20:]) else _with_alternatives(values[index:])


def _is_span(text: str) -> bool:
    return text.startswith(("$", "\\(")) and text.endswith(("$", "\\)"))
