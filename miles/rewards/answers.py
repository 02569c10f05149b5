"""Finds the answers that a reply states: after its thinking, and in a box, in a tag or after a marker.

Replies are untrusted and may be long, so every pattern here bounds its repeats or consumes what it scans.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_FINAL_CHANNEL = "<|channel|>final"
_END_OF_MESSAGE = "<|end|>"
_CLOSERS = {
    **{
        f"<{name}>": (f"</{name}>",)
        for name in ("think", "thinking", "thought", "reasoning", "scratchpad", "seed:think", "longcat_think")
    },
    "[THINK]": ("[/THINK]",),
    "◁think▷": ("◁/think▷",),
    "<|begin_of_thought|>": ("<|end_of_thought|>",),
    "<|START_THINKING|>": ("<|END_THINKING|>",),
    "<|inner_prefix|>": ("<|inner_suffix|>",),
    "<start_working_out>": ("<end_working_out>",),
    "<|channel>thought": ("<channel|>",),
    "<|channel|>analysis": (_END_OF_MESSAGE, _FINAL_CHANNEL),
}
THINKING_OPENERS = tuple(_CLOSERS)
_THINKING_TAGS = {tag.lower(): tag for opener, closers in _CLOSERS.items() for tag in (opener, *closers)}
_THINKING_TAG = re.compile("|".join(map(re.escape, _THINKING_TAGS)), re.IGNORECASE | re.ASCII)
_CHANNEL_HEADER = re.compile(r"\A(?: ?<\|constrain\|>\w{1,20})?<\|message\|>")
_FINAL_HEADER = re.compile(r"\A(?:<\|start\|>)?(?:assistant)?(?:<\|channel\|>final)?<\|message\|>")
_CONTROL_TOKEN = re.compile(
    r"<\|(?:return|end|im_end|eot_id|endoftext|(?:begin|end)_of_solution|\w{3,5}_RESPONSE)\|>|<\|start\|>(?:assistant)?"
)

_BOX_OR_BRACE = re.compile(r"(\\(?:boxed|fbox|framebox) {0,3}\{)|\\boxed +([^\s${}]+)|\\.|[{}]")
_TAG_NAME = r"(?:(?:final[ _-]?)?answer|ans|solution|result)"
_TAG = re.compile(
    rf"(<{_TAG_NAME}>|\[answer\]|<\|begin_of_box\|>)|</{_TAG_NAME}>|\[/answer\]|<\|end_of_box\|>", re.IGNORECASE
)
_GENERAL_TAG = re.compile("<solution>|<result>", re.IGNORECASE)
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$*]|\\[()\[\] ,;]|\\q?quad|\\text\{|\}|\b\w(?:_\w)? ?=|(,|\band\b|\bor\b|\bmaybe\b|或|和))*+"
)

_ANSWER = (
    r"(?:answers?|ans|final (?:result|value)|(?:correct|right|best|final|my) (?:option|choice|letter)"
    r"|respuesta|resposta|réponse|risposta|antwort|antwoord|ответ|відповідь|odpowiedź|jawaban(?:nya)?|cevap"
    r"|đáp án|उत्तर|الإجابة|الجواب)"
)
_QUALIFIER = (
    r"(?: (?:finale?|correct[ae]|correta|corretta|here|therefore|then"
    r"|(?:to|for) (?:the|this|your) (?:question|problem)))?"
)
_IS = r"(?:is|are|(?:must|should|will) be|es|é|è|est|ist|lautet|adalah|là)"
_DECORATION = r"[*_}\"']{0,3}"
_MARKER = re.compile(
    rf"(?:(?<![^\W_]){_ANSWER}{_QUALIFIER}(?:"
    rf"(?P<key>\" ?: {{0,3}})|{_DECORATION} ?[:\uff1a=]|{_DECORATION} (?P<verb>{_IS})\b{_DECORATION} ?:?)"
    rf"|^[#*_ ]{{0,10}}(?:final )?{_ANSWER}(?:[*_ \r]{{0,5}}$|\*\*| [-\u2013\u2014] )"
    rf"|(?:答案|答え|正解|回答|정답|正确选项|答|답){_DECORATION} ?"
    r"(?:(?:应该|应|就)?[是为為选は은는][:\uff1a]?|[:\uff1a])"
    r"|(?:故|应|所以)选[择:\uff1a]?|(?P<hashes>(?<!#)####(?!#)))"
    r"(?:[*_]{1,3}(?=\s)| ?\})?",
    re.IGNORECASE | re.MULTILINE,
)
_IN_PASSING = re.compile(
    r"\b(?:if|whether|suppose|assume|check(?:ing)?|verify(?:ing)?|to (?:get|find|reach|compute|calculate|obtain))"
    r"(?: that)? (?:the|our|my|this|an) (?:final )?\Z|\b(?:wrong|incorrect|other) \Z",
    re.IGNORECASE,
)
# The start of a sentence that speaks of another case, or of an answer that has been given.
_ASIDE = re.compile(
    r"(?:(?:\A|[\n.!?$])[ *]*(?:\((?=[a-z]{2,9} )|(?:if|had|otherwise|note|notice|remark|in general)\b)[^\n.!?]*"
    r"|\b(?:this|that) )\Z",
    re.IGNORECASE,
)
_DENIAL = re.compile(
    rf"(?:\b{_ANSWER} (?:is not|isn['\u2019]t|cannot be|can['\u2019]t be)"
    rf"|(?:not|n['\u2019]t) (?:think|believe) the {_ANSWER} is) (?:option )?\S+",
    re.IGNORECASE,
)
_FILLER = re.compile(
    r"(?:[\s:,]|(?:therefore|thus|then|simply|just|clearly|indeed|still|actually|probably|(?:most )?likely|exactly"
    r"|definitely|certainly|obviously|surely|approximately|about|equal to|option|choice|letter)\b)*+"
)
_GAP = re.compile(r"[ \r]*+\n\s*+[-*•>] |\s*+")  # A dash that opens the next line is a bullet.
_PROSE = re.compile(r"(?!(?:sqrt|pi|sin|cos|tan|log|ln)\b)(?:an? )?[a-z]{2,}(?:[ ,.]|$)(?![-+*/=^] )")
_JSON_VALUE = re.compile(r'"((?:[^"\\]|\\.)*+)"|([^,}\n]*)')
_LINE = re.compile(r"(?:\$\$[^$]*+\$\$|\\\[(?:(?!\\[\[\]]).)*+\\\]|\\begin(?:(?!\\begin|\\end).)*+\\end|[^\n])*+", re.S)
_NEXT_SECTION = re.compile(r"\n[#*\s]{0,10}(?:explanation|reason\w*|note|check|verif\w+|question)\b", re.IGNORECASE)
_DOLLAR = re.compile(r"(?<!\\)\$")
_LONE_NUMBER = re.compile(r"-?\$?[\d,./]*\d%?")
_LONGEST_STATEMENT = 10_000
_MOST_STATEMENTS = 32


class Statement(NamedTuple):
    """One place where a reply states an answer."""

    text: str  # What the box or tag holds, or the line that follows the marker.
    section: str  # The same, with the lines that go on from a marker's.
    enclosed: bool = False  # In a box or a tag, so that nothing but the answer is expected.
    mid_sentence: bool = False  # After "the answer is".

    @property
    def is_remark(self) -> bool:
        """Whether it may only speak of the answer, as "the answer is correct" does."""
        return self.mid_sentence and bool(_PROSE.match(self.text))


class Reply(NamedTuple):
    """What a reply says outside its thinking, and its statements with the one that counts first."""

    text: str
    claims: str  # The text without such clauses as "the answer is not 5".
    statements: list[Statement]


def open_thinking(text: str) -> str:
    """The opening tag of thinking that is still unclosed at the end of `text`, or ""."""
    return _split_thinking(text)[0]


def after_thinking(text: str) -> str:
    """The last text outside thinking. There is none if the thinking never closed."""
    opener, visible = _split_thinking(text)
    if opener or "<|channel|>" in visible:  # Any channel but the final one is not meant for the user.
        return ""
    return _CONTROL_TOKEN.sub("", _CHANNEL_HEADER.sub("", visible)).strip()


def after_opening_thinking(text: str) -> str:
    """All that follows the thinking that `text` begins with. A later tag hides nothing."""
    opening = _THINKING_TAG.match(text := text.lstrip())
    if opening and (closers := _CLOSERS.get(_THINKING_TAGS[opening[0].lower()])):
        ends = (tag.end() for tag in _THINKING_TAG.finditer(text) if _THINKING_TAGS[tag[0].lower()] in closers)
        text = text[next(ends, len(text)) :]
    return _FINAL_HEADER.sub("", text).strip()


def read_reply(text: str) -> Reply:
    """The last statement counts, except that a remark yields to every other."""
    visible = after_thinking(text)
    claims = _DENIAL.sub("", visible)
    boxes, tags = _boxes(claims), _tags(claims)
    found = [*_enclosed(claims, boxes), *_enclosed(claims, tags), *_marked(claims, boxes + tags)]
    found.sort(key=lambda each: (not each[1].is_remark, each[0]), reverse=True)
    return Reply(visible, claims, [statement for _, statement in found if statement.text.strip(" $*.")])


def _split_thinking(text: str) -> tuple[str, str]:
    """The tag that is left open, and the last stretch of text outside thinking that is not blank."""
    opener, visible, start = "", "", 0
    for match in _THINKING_TAG.finditer(text):
        tag = _THINKING_TAGS[match[0].lower()]
        if opener:
            if tag in _CLOSERS[opener]:
                opener, start = "", match.end()
        elif tag in _CLOSERS:
            opener, visible = tag, text[start : match.start()].strip() or visible
        elif tag != _END_OF_MESSAGE:  # The prompt opened this thinking.
            visible, start = "", match.end()
    return opener, text[start:].strip() or visible


class _Span(NamedTuple):
    """The offsets of a box or a tag, and of what it holds."""

    start: int
    content_start: int
    content_end: int
    end: int


def _boxes(text: str) -> list[_Span]:
    spans: list[_Span] = []
    opened: list[re.Match[str]] = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token[2]:
            spans.append(_Span(token.start(), *token.span(2), token.end()))
        elif token[1] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (opening := opened.pop())[1]:
            spans.append(_Span(*opening.span(), *token.span()))
    return sorted(spans)[-_MOST_STATEMENTS:]


def _tags(text: str) -> list[_Span]:
    spans: list[_Span] = []
    opening = None
    for token in _TAG.finditer(text):
        if token[1]:
            opening = token
        elif opening:
            spans.append(_Span(*opening.span(), *token.span()))
            opening = None
    if opening and not text.startswith(" tag", opening.end()):  # A stop string may have cut the closing tag off.
        spans.append(_Span(*opening.span(), len(text), len(text)))
    # Beside an answer's own tags, the others hold the working or a tool's output.
    answers = [span for span in spans if not _GENERAL_TAG.match(text, span.start)]
    return (answers or spans)[-_MOST_STATEMENTS:]


def _enclosed(text: str, spans: list[_Span]) -> Iterator[tuple[int, Statement]]:
    """Boxes that a comma, "and" or "or" joins are one statement, so that a hedge is seen whole."""
    parts: list[str] = []
    for span, following in zip(spans, [*spans[1:], None], strict=False):
        content = text[span.content_start : min(span.content_end, span.content_start + _LONGEST_STATEMENT)].strip()
        if content not in parts:
            parts.append(content)
        if following and span.end < following.start < span.end + 60:
            gap = _BETWEEN_BOXES.fullmatch(text, span.end, following.start)
            if gap and gap[1]:
                continue
        joined = ", ".join(parts)[:_LONGEST_STATEMENT]
        yield span.start, Statement(joined, joined, enclosed=True)
        parts = []


def _marked(text: str, spans: list[_Span]) -> Iterator[tuple[int, Statement]]:
    for marker in list(_MARKER.finditer(text))[-_MOST_STATEMENTS:]:
        start = marker.start()
        is_code = marker[0].islower() and marker[0].endswith("=")
        if is_code or _IN_PASSING.search(text, max(0, start - 40), start):
            continue
        follows_answer = any(span.end <= start for span in spans)
        if marker["verb"] and follows_answer and _ASIDE.search(text[max(0, start - 120) : start]):
            continue
        ends = [span.content_end for span in spans if span.content_start <= start < span.content_end]
        rest = text[marker.end() : min([marker.end() + _LONGEST_STATEMENT, *ends])]
        if text.endswith("$", 0, start) and (formula := _DOLLAR.split(rest, 1)[0]).strip():  # As in "$Answer: 5$".
            rest = formula
        if marker["key"] and (value := _JSON_VALUE.match(rest)):
            content = (value[1] or value[2] or "").replace("\\\\", "\\").strip()
            yield start, Statement(content, content, enclosed=True)
            continue
        rest = rest[_length(_FILLER, rest) :] if marker["verb"] else rest[_length(_GAP, rest) :]
        line = rest[: _length(_LINE, rest)].strip()
        is_heading = marker["hashes"] and line != rest.strip() and not _LONE_NUMBER.fullmatch(line)
        if not is_heading:
            yield start, Statement(line, _NEXT_SECTION.split(rest, 1)[0], mid_sentence=bool(marker["verb"]))


def _length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0
