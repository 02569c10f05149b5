"""Finds the letter that a reply to a multiple-choice question picks."""

import re

from miles.rewards.answers import Reply, Statement
from miles.rewards.notation import plain

_DECORATION = re.compile(r"\\text\{|\\[()\[\] ]|[*_$`{}\"“”]")
_EDGE = r"A-Za-z0-9'\u2019"
_NOT_AFTER_ARTICLE = (
    r"(?:is|was|and|or|because|since|as|for|which|but|so|with|given|based|due|in|if|here|seems|looks|fits|has|would)\b"
)
# Neither the pronoun, nor the article, nor a scale of temperature.
_CAPITAL = re.compile(
    rf"(?<![{_EDGE}\\])(?<!\\circ )(?!I (?!is\b|or\b)[a-z]|A (?!{_NOT_AFTER_ARTICLE})[a-z])[A-Z](?![{_EDGE}]|-[a-z])"
)
_LEADING = re.compile(
    r"[\s(\[<'【「]*+(?i:option |choice )?\(?(?:([A-Z])(?![A-Za-z0-9])|([a-z])(?=[.,)\]]| because| since|\s*+\Z))"
)
_OPENING = re.compile(r"[\s(\[]*+(?:([A-Z])[.):\]](?![A-Za-z]\.)|([A-Za-z])[\s.)\]]*+\Z)")
_LISTED_OPTION = re.compile(r"^ ?\(?[A-Z][.):]", re.MULTILINE)
_OR = r"(?:\b(?:or|oder|ou|o|или|maybe|perhaps|possibly)\b|或者?)"
_OTHER_LETTER = rf"(?i:option |choice )?\(?(?P<other>[A-Z]|[b-z](?=[.)]|\Z))(?![{_EDGE}])"
_HEDGE = re.compile(
    rf"(?:[)\] ]{{0,3}}(?:(?:[,/&、和]|\band\b) ?){{1,2}}{_OTHER_LETTER}(?!\)? (?:is|are|was|does|has|would|and)\b))"
)
_LATER_HEDGE = re.compile(rf"(?:[^.\n]{{0,80}}?|\. )(?i:{_OR}) ?(?:it is |it's )?{_OTHER_LETTER}")
_OPTION_OF_LETTERS = re.compile(r"\) (?:\w{2,20} )?[A-Z] or [A-Z]\b(?!\))")  # As in "D) A or B".
_JOINED_TO_PREVIOUS = re.compile(rf"(?<![{_EDGE}])[A-Z]\)?(?:,? ?(?:{_OR}|and|[,/&、]) ?){{1,2}}(?:option )?\(?\Z")
_DENIED_BEFORE = re.compile(
    r"(?:\b(?:not|never|neither|nor|than|out|eliminate)|n['\u2019]t|不是|不选)(?: be)? ?(?:option )?\(?\Z"
)
_DENIED_AFTER = re.compile(r"\)? (?:(?:is|are) (?:not|wrong|incorrect|false|too)|isn['\u2019]t|fails|cannot)\b")
_AFFIRMED = re.compile(r"\)? is (?:the )?(?:correct|right|best|answer)\b")
_CHOSEN = re.compile(
    r"\b(?:I(?: will| would|'ll|'d)? (?:choose|pick|select|go with)"
    r"|(?:(?:[Tt]he|[Mm]y) (?:answer|pick)|(?:correct|right|best|true) \w+) (?:is|would be|(?:seems|appears|has) to be)"
    r"(?: \w+ly)?) (?:option )?\(?\Z"
)
_NAMED = re.compile(r"\b(?:vitamin|hepatitis|type|group|protein) \Z", re.IGNORECASE)
_IN_OPTION_TEXT = re.compile(r"(?<![A-Za-z])[A-Z]\) (?!is\b)[^.,;:()\n]*\Z")


def picked_letter(reply: Reply) -> str | None:
    """The letter of the first statement that has one, or else of the whole reply. A hedge picks ""."""
    for statement in reply.statements:
        if (letter := _in_statement(statement)) is not None:
            return letter
    return _in_prose(_bare(reply.claims))


def _bare(text: str) -> str:
    return _DECORATION.sub("", plain(text)).strip()


def _in_statement(statement: Statement) -> str | None:
    text = _bare(statement.text)
    match = _LEADING.match(text)
    if match and not text[match.end() :].lstrip().startswith(("=", "+", "^")):
        is_article = match[1] == "A" and not statement.mid_sentence and not _CAPITAL.match(text, match.start(1))
        is_pronoun = match[1] == "I" and not _CAPITAL.match(text, match.start(1))
        if not (is_article or is_pronoun):
            return _unless_hedged(text, match.end())
    if statement.enclosed and "=" in text:
        return None
    return _in_prose(text if statement.mid_sentence else _bare(statement.section))


def _in_prose(text: str) -> str | None:
    """The letter that is called right, or that opens the text, or else the last that is not ruled out."""
    letters = [match for match in _CAPITAL.finditer(text) if not _is_ruled_out(match)]
    letters = [match for match in letters if not _is_in_name(match)] or letters
    affirmed = [match for match in letters if _is_affirmed(match)]
    opening = _OPENING.match(text)
    if opening and not affirmed and len(_LISTED_OPTION.findall(text)) < 2:
        end = opening.end(opening.lastindex or 0)
        if not _DENIED_AFTER.match(text, end):
            return _unless_hedged(text, end)
    if not letters:
        return None
    last = (affirmed or letters)[-1]
    is_joined = _JOINED_TO_PREVIOUS.search(text, max(0, last.start() - 30), last.start())
    return "" if is_joined else _unless_hedged(text, last.end())


def _is_affirmed(letter: re.Match[str]) -> bool:
    text, (start, end) = letter.string, letter.span()
    return bool(_AFFIRMED.match(text, end) or _CHOSEN.search(text, max(0, start - 60), start))


def _is_in_name(letter: re.Match[str]) -> bool:
    return bool(_NAMED.search(letter.string, max(0, letter.start() - 12), letter.start()))


def _is_ruled_out(letter: re.Match[str]) -> bool:
    """Whether it is denied, or belongs to an option's text as the C of "(B) vitamin C" does."""
    text, (start, end) = letter.string, letter.span()
    if _DENIED_BEFORE.search(text, max(0, start - 24), start) or _DENIED_AFTER.match(text, end):
        return True
    return bool(_IN_OPTION_TEXT.search(text, max(0, start - 60), start)) and not text.startswith(")", end)


def _unless_hedged(text: str, end: int) -> str:
    letter = text[end - 1].upper()
    if re.match(r"(?: [A-Z]\b){2}| [A-Z]\Z", text[end : end + 6]):
        return ""
    if _OPTION_OF_LETTERS.match(text, end):
        return letter
    hedge = _HEDGE.match(text, end) or _LATER_HEDGE.match(text, end)
    return "" if hedge and hedge["other"].upper() != letter else letter
