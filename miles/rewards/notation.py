"""Brings the ways to write a number, a unit or a formula to one form, without computer algebra."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"lakh": 10**5, "crore": 10**7, "万": 10**4, "亿": 10**8}
# The spellings of each unit, in the singular.
_UNIT_SPELLINGS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, inch inches in,"
    "ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter,"
    "l liter litre, gal gallon, s sec second, min minute, h hr hour, day, week, month, yr year, mph, am, pm,"
    "deg degree, rad radian, dollar usd, cent, euro eur, unit, north, south, east, west, percent pct,"
    "c celsius, f fahrenheit, square sq, cubic cu"
)
_UNITS = {spelling: unit.split()[0] for unit in _UNIT_SPELLINGS.split(",") for spelling in unit.split()}

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_SIGNS = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2010\u2011", "-")
    | {"\u00d7": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/", "\u2044": "/", "±": r"\pm "}
    | {"π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx "}
    | {"\u222a": r"\cup ", "∈": r"\in ", "°": r"^\circ ", "∅": r"\emptyset ", "\u200b": ""}
)
_THOUSANDS_GAP = re.compile(r"(?<=\d)(?:\{,\}|,\\! ?|\\[,; ] ?|[\u2009\u202f\xa0'])(?=\d{3}(?!\d))")
_CURRENCY = r"(?:\\?\$|[€£¥₹₽₩])"
_DECIMAL = r"(?:[1-9]\d{0,2}(?:(?:,\d{3}(?!\d))++|(?: \d{3}(?![\d/]))++)(?:\.\d++)?|\d++(?:\.\d++)?|(?<![\w.])\.\d++)"
_EXPONENT = r"(?:\{ ?[-+]?\d{1,4} ?\}|\([-+]?\d{1,4}\)|[-+]?\d{1,4}(?!\d))"
# After a digit or a bracket, a dash is a subtraction or a range.
_NUMBER = re.compile(
    rf"(?P<minus>(?<![0-9A-Za-z)])-{_CURRENCY}?|\bnegative )?(?:"
    rf"(?:(?P<whole>\d++)(?: ?(?=\\frac)| (?=\d++/\d)))?"
    rf"(?:\\frac ?\{{ ?(?P<top>-?{_DECIMAL}) ?\}} ?\{{ ?(?P<bottom>{_DECIMAL}) ?\}}"
    rf"|(?P<over>{_DECIMAL}) ?/ ?(?P<under>{_DECIMAL})(?!\^))"
    rf"|(?P<decimal>{_DECIMAL})(?:[eE](?P<e>[-+]?\d{{1,4}})(?!\d)"
    rf"| ?(?:\\times|\\cdot|[x*]) ?10 ?\^ ?(?P<tens>{_EXPONENT})|\^(?P<power>{_EXPONENT}))?"
    rf")(?:(?: ?\\text\{{)? ?(?P<scale>[万亿]|(?i:{'|'.join(_SCALES)})(?=s?\b)))?"
)
# Digits that are no number of their own: an exponent, a subscript, the 2 of m2.
_NUMBER_OR_SCRIPT = re.compile(rf"(?:\^|(?<=[^\W_])_)(?:\{{[^{{}}]*+\}}|\(?-?\d++)|\b[ckm]?m[23]\b|{_NUMBER.pattern}")
_INSIDE_FORMULA = re.compile(r"(?:sqrt ?[{(]?|\} ?\{|\\pi ?/ ?)\Z")
_LONGEST_NUMBER = 1000

_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|hbox|boldsymbol|bm) ?\{")
_LAYOUT = re.compile(
    r"(\\\\)|\\(?:left|right|displaystyle|[bB]igg?[lr]?|q?quad|rm|bf)(?![a-zA-Z])\.?|\\[,;:! ()\[\]]|~|`"
    rf"|{_CURRENCY}|\\text\{{ ?\}}"
)
_WORDS = r"[^\W\d_]++(?:[ ./-]{1,2}[^\W\d_]++)*+\.?"
_UNIT = re.compile(
    rf"(?<=[\w}})\]])(?:(?: ?(?:/|\\cdot)? ?\\text\{{ ?/?{_WORDS}(?:\^\d)? ?\}}(?:\^\{{?-?\d\}}?)?)++"
    rf"|(?<=[\d}})\]]) ?/? ?(?P<bare>{_WORDS})(?:\^\{{?-?\d\}}?)?)\Z"
)
_DEGREES = re.compile(r" ?(?:\^ ?(?:\{ ?\\circ ?\}|\\circ)|\\degree)(?: ?(?:\\text\{ ?([CF])\}|([CF])\b))?")
_CHANGES_VALUE = re.compile("[iek]|pi|squared|cubed|factorial|halves|thirds?|quarters|(?!mon|leng)[a-z]{3,}ths?")
_BASE = re.compile(r"(\d++)_\{?(\d++)\}?")
_REPEATING = re.compile(r"(?<!\d)(\d{0,20})\.(\d{0,20})\\overline\{(\d{1,20})\}")
_CONJUNCTION = re.compile(r"(?:, ?)?(?:\\text\{ ?,? ?(?:and|or) ?\}|\b(?:and|or)\b|或者?|和)")


class Quantity(NamedTuple):
    """A formula, and the words of the unit that stood after it."""

    formula: str
    unit: frozenset[str]


def plain(text: str) -> str:
    """The text with ASCII and LaTeX for Unicode's signs, single spaces, and no typeset gaps between thousands."""
    text = _THOUSANDS_GAP.sub(",", text).replace("{,}", ",")
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴-⁹⁻⁺]+", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}", text)
        text = re.sub("(?<=\\d)(?=[¼-¾⅐-⅞])", " ", text).replace("\uff0c", ", ")
        text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
        text = re.sub(r"√ ?(\d++(?:\.\d++)?|[a-z])", r"\\sqrt{\1}", text).replace("√", "sqrt")
    text = _TEXT_COMMAND.sub(r"\\text{", re.sub(r"\\[dtc]frac", r"\\frac", text))
    text = re.sub(r"\\text(?=\{[-$\d ]{0,20}\\[a-z])", "", text).replace(r"\varnothing", r"\emptyset")
    return re.sub(r"[^\S\n]+", " ", re.sub(r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}", text))


def number(formula: str) -> Fraction | None:
    """The value of a formula that is one number: a decimal, a fraction, or in scientific notation."""
    match = _NUMBER.fullmatch(formula.removeprefix("+").replace("- ", "-", 1))
    return _value(match) if match else None


def last_number_in(text: str) -> Fraction | None:
    """The value of the last number in plain text, unless that is only a part of a formula."""
    numbers = [match for match in _NUMBER_OR_SCRIPT.finditer(text) if match.lastgroup]
    if not numbers:
        return None
    start, end = numbers[-1].span()
    if _INSIDE_FORMULA.search(text, max(0, start - 8), start) or text.startswith((r"\pi", r"\sqrt"), end):
        return None
    return _value(numbers[-1])


def last_place(formula: str) -> Fraction | None:
    """What the last digit is worth in a decimal with digits enough to stand for a number that it only rounds."""
    match = _NUMBER.fullmatch(formula)
    if not match or not match["decimal"] or match["power"] or match["scale"]:
        return None
    _, digits, exponent = _decimal(match["decimal"]).as_tuple()
    place = int(exponent) + _exponent(match["e"] or match["tens"])
    return Fraction(10) ** place if place <= -6 and len(digits) >= 5 else None


def is_unit(word: str) -> bool:
    word = word.lower()
    return word != "in" and (_singular(word) in _UNITS or _singular(word) in _SCALES)


def tidy(text: str) -> str:
    """Plain text without what only lays it out: delimiters, spacing, emphasis, currency signs and a closing period."""
    text = " ".join(_LAYOUT.sub(lambda match: match[1] or " ", text).split())
    text = text.rstrip(" .。").strip(' _"“”').removeprefix("**").removesuffix("**").rstrip(" .")
    if text.startswith("*") and text.endswith("*"):
        text = text.strip("* ")
    text = re.sub(r"\A\\text\{[a-zA-Z ]{1,80}(?: is| are|:) ?\}(?=.)", "", text)
    text = re.sub(r"\\text\{ ?(-?[\d.,/]*\d) ?", r"\1\\text{", text).replace(r"\text{}", "")
    return _CONJUNCTION.sub(",", re.sub(r"(?<=\d) x (?=\d)", r"\\times ", text)).strip()


def bare_text(text: str) -> str:
    """A tidy text in the form in which answers that are no mathematics are compared."""
    text = re.sub(r"\\text\{([^{}]*+)\}", r"\1", text).replace("\\%", "%")
    text = re.sub(r"(?<!\d) | (?!\d)", "", text).rstrip(".")
    return re.sub(r"\A\((\w+)\)\Z", r"\1", text)


def quantity(text: str) -> Quantity:
    """Splits a tidy text. A word such as "million" is no unit: it multiplies the formula."""
    if match := _BASE.fullmatch(text):
        return Quantity(match[1], frozenset([f"base {match[2]}"]))
    words = [word.lower() for scales in _DEGREES.findall(text) for word in ("deg", *scales) if word]
    text = _DEGREES.sub("", _REPEATING.sub(_repeating_as_fraction, text))
    text, percents = re.subn(r" ?(?:\\text\{ ?\\?%\}|\\?%)", "", text)
    text = text.strip()
    words += ["percent"] * bool(percents)
    match = _UNIT.search(text, max(0, len(text) - 80))
    if match and _reads_as_unit(match):
        text = text[: match.start()].strip()
        unit = re.sub(r"\\text|\\cdot|\.", "", match[0]).lower()
        words += [_singular(word) for word in re.findall(r"[万亿]|[^\W\d_]+", unit) if word != "per"]
        words += [{"2": "square", "3": "cubic"}.get(power, power) for power in re.findall(r"\d", unit)]
    while scale := next((word for word in words if word in _SCALES), None):
        words.remove(scale)
        value = number(text) if re.fullmatch(r"[-\d.,/ ]{1,100}", text) else None
        text = rf"({text})\cdot {_SCALES[scale]}" if value is None else str(value * _SCALES[scale])
    return Quantity(text, frozenset(_UNITS.get(word, word) for word in words))


def split_list(text: str) -> list[str]:
    """The parts between the commas that are outside brackets and do not separate thousands."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(r"(?<![\d.])[1-9]\d{0,2}(?:,\d{3}(?!\d))++|[,()\[\]{}]", text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "," and depth <= 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [part for part in (*parts, text[start:].strip()) if part]


def _reads_as_unit(match: re.Match[str]) -> bool:
    """Letters after a number may be variables, as in 2ab or 3m, and words may change its value, as in 5 squared."""
    words = re.findall(r"[^\W\d_]+", match[0].replace(r"\text", ""))
    if _CHANGES_VALUE.fullmatch(words[0]):
        return False
    bare = match["bare"]
    if bare is None or not bare.isascii():
        return bare is None or not re.match("[\u0370-\u03ff]", bare)
    if match[0].startswith(" ") and not match[0].startswith(" /"):
        return len(words[0]) > 2 or is_unit(words[0]) or bare.startswith(("a.m", "p.m")) or bare == "in"
    is_rate = match[0].lstrip().startswith("/") and len(words[0]) > 2 and words[0].islower()
    return is_rate or (len(bare) > 1 and is_unit(words[0])) or bare in ("st", "nd", "rd", "th")


def _singular(word: str) -> str:
    return word.removesuffix("s") if len(word) > 2 and word not in _UNITS else word


def _repeating_as_fraction(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    top = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"\frac{{{top}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _LONGEST_NUMBER:
        return None
    if match["decimal"]:
        value = Fraction(_decimal(match["decimal"])) * Fraction(10) ** _exponent(match["e"] or match["tens"])
        if match["power"]:
            power = _exponent(match["power"])
            if (not value and power <= 0) or len(match["decimal"]) * abs(power) > 20_000:
                return None
            value **= power
    else:
        bottom = Fraction(_decimal(match["bottom"] or match["under"]))
        if not bottom:
            return None
        value = int(match["whole"] or 0) + Fraction(_decimal(match["top"] or match["over"])) / bottom
    if match["scale"]:
        value *= _SCALES.get(match["scale"].casefold(), 1)
    return -value if match["minus"] else value


def _decimal(digits: str) -> Decimal:
    return Decimal(digits.replace(",", "").replace(" ", ""))


def _exponent(text: str | None) -> int:
    return int(text.strip("{}() ")) if text else 0
