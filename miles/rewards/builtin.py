"""The built-in rewards that compare a reply with its label. A label that is a list gives several right answers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import Any

from miles.rewards.answers import Reply, read_reply
from miles.rewards.choices import picked_letter
from miles.rewards.expressions import expressions, last_value, stated_value, wordings
from miles.rewards.labels import alternatives, final_part, label_problem, letter_in, number_in, spellings
from miles.rewards.maths import only_number, same_mathematics, same_text
from miles.rewards.notation import last_number_in, number, plain, split_list
from miles.sample import Sample

# A number keeps its sign and its point. Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")
_NUMERAL = re.compile(r"((?:(?<![\w)])-\$?)?(?:(?<![\w.])\.)?\d++(?:[.,/:]\d++)*+)")
_MARKUP = re.compile(r"(\*{1,3}|_{1,3}|`|\$|\")(.+)\1|\\text(?:bf)?\{(.+)\}")
# Endings that are mathematics to some labels: 5 N may be a product, and in a sentence so may 5m, or 5! a factorial.
_UNIT_LETTER = re.compile(r"(?<=\d)(?:\\?[ ,])(?:[NJWVK]|\\Omega|Ω)\Z")
_UNIT_LETTER_OR_EXCLAMATION = re.compile(rf"{_UNIT_LETTER.pattern}|(?<=\d)(?:[mgLNJWV]|!)\Z")
_SENTENCE_WITH_ONE_NUMBER = re.compile(r"\\text\{([^\d{}]++[\d,.]++[^\d{}]*+)\}")
_OPTION_WITH_VALUE = re.compile(r"(?:\\text\{)?\(([A-E])\)(?: ?\})?(?:\\?[ ,;]|~)*+([^}].*)")


def exact(reply: Reply, label: Any) -> float:
    said = [reply.text, *(form for wording in _stated_wordings(reply) for form in _without_markup(wording))]
    if type(label) in (int, float):
        wanted = number(str(label))
        values = (number(plain(text).removeprefix("$").rstrip("%. ")) for text in said)
        return float(str(label) in said or (wanted is not None and wanted in values))
    if isinstance(label, bool):
        return float(str(label).lower() in (text.lower() for text in said))
    return float(unicodedata.normalize("NFC", str(label)) in (unicodedata.normalize("NFC", text) for text in said))


def last_number(reply: Reply, label: Any) -> float:
    stated = stated_value(reply)
    if stated and (sentence := _SENTENCE_WITH_ONE_NUMBER.fullmatch(stated)):
        stated = stated_value(read_reply(f"<answer>{sentence[1]}</answer>"))
    said = last_number_in(plain(reply.claims)) if stated is None else only_number(stated)
    return float(said is not None and said == number_in(label))


def f1(reply: Reply, label: Any) -> float:
    """The overlap of words, without case, punctuation and articles, as SQuAD scores it."""
    said = [_without_markup(wording)[-1] for wording in _stated_wordings(reply)]
    if not said or reply.statements[0].is_remark:
        said.append(reply.text)
    if str(label).casefold() in (text.casefold() for text in (reply.text, *said)):
        return 1.0
    wanted = _words(str(label))
    if not wanted:
        return 0.0
    return max(2 * (words & wanted).total() / (words.total() + wanted.total()) for words in map(_words, said))


def multiple_choice(reply: Reply, label: Any) -> float:
    return float(picked_letter(reply) == letter_in(label))


def math(reply: Reply, label: Any) -> float:
    text = final_part(label)
    wanted = _mathematics_in_label(text)
    in_words = (_stated_wordings(reply) or [reply.text]) if number(wanted) is None else []
    if any(same_text(plain(said), wanted) for said in in_words):
        return 1.0
    return float(reply.text in (text, label) or any(same_mathematics(said, wanted) for said in _readings(reply)))


COMPARISONS: dict[str, Callable[[Reply, Any], float]] = {
    compare.__name__: compare for compare in (math, exact, last_number, f1, multiple_choice)
}


def grade(name: str, sample: Sample) -> float:
    """The built-in's score for the answer in the model's last turn. Thinking is not read."""
    if problem := label_problem(name, sample.label):
        raise ValueError(problem)
    reply = read_reply(sample.response if sample.last_turn is None else sample.last_turn)
    if not reply.text:
        return 0.0
    answers = alternatives(name, sample.label)
    return max(COMPARISONS[name](reply, form) for answer in answers for form in spellings(name, answer))


def warm_up(name: str) -> None:
    """Loads what the built-in needs. For `math` that takes a second, which must not count against a sample."""
    if name == "math":
        same_mathematics("x + x", "2x")


def _stated_wordings(reply: Reply) -> list[str]:
    return wordings(reply.statements[0]) if reply.statements else []


def _mathematics_in_label(label: str) -> str:
    """All of the label, unless it is a worked solution."""
    if stated := stated_value(read_reply(label)):
        return stated
    text = plain(label)
    return (re.search(r"[a-z]{2} \$.*\$", text[-200:]) and text[0].isupper() and last_value(text)) or text


def _readings(reply: Reply) -> list[str]:
    """The mathematics that the reply gives as its answer, in each way in which it may be meant."""
    said = stated_value(reply)
    if said is None:
        text = plain(reply.claims)
        said = last_value(text) or ""
        is_in_sentence = len(expressions(text)) > 1 or not text.startswith(said)
        if is_in_sentence and not re.search(r"[$\\]", said):  # Its comma is the sentence's: "on day 3, 15 are left".
            said = (split_list(said) or [""])[-1] if ", " in said else said
    if option := _OPTION_WITH_VALUE.fullmatch(said):
        return [said, *option.groups()]
    is_enclosed = bool(reply.statements) and reply.statements[0].enclosed
    without_ending = (_UNIT_LETTER if is_enclosed else _UNIT_LETTER_OR_EXCLAMATION).sub("", said)
    return list(dict.fromkeys([said, without_ending]))


def _without_markup(text: str) -> list[str]:
    """The text, and then what is left as its closing period and each pair of marks around it come off."""
    forms = [text]
    for _ in range(4):
        text = text.removesuffix(".").removesuffix("。")
        forms.append(text)
        match = _MARKUP.fullmatch(text)
        text = (match[2] or match[3]).strip() if match else text.removesuffix("**")
    return [*forms, text]


def _words(text: str) -> Counter[str]:
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    # Splitting leaves the numerals at the odd places.
    pieces = [_numeral(piece) if index % 2 else _letters(piece) for index, piece in enumerate(_NUMERAL.split(text))]
    return Counter(word for word in _WORD.findall("".join(pieces)) if word not in ("a", "an", "the"))


def _letters(text: str) -> str:
    return " " if text == "-" else "".join(each for each in text if unicodedata.category(each)[0] not in "PS")


def _numeral(text: str) -> str:
    """One spelling for 1,000, 1000 and 1000.0."""
    text = re.sub(r",(?=\d{3}(?!\d))", "", text.replace("$", ""))
    whole, point, decimals = text.partition(".")
    if not decimals.isdecimal():
        return text
    return (whole if whole.strip("-") else f"{whole}0") + (point + decimals).rstrip("0").rstrip(".")
