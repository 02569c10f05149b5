"""Whether two answers are the same mathematics. Text and plain numbers are settled without computer algebra."""

import re
from fractions import Fraction

from miles.rewards.notation import Quantity, bare_text, last_place, number, quantity, split_list, tidy

_EQUALS = re.compile(r"(?<![<>!\\])=")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
_TUPLE = re.compile(r"\((?!.*\\(?:pm|cup))[^,]*+,.*\)")
_LETTERS = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]+)*")
_LONGEST_ANSWER = 2000
_MOST_PARTS = 50


def same_text(said: str, wanted: str) -> bool:
    """Whether two plain texts differ only in layout, or as words in case."""
    said, wanted = tidy(said), tidy(wanted)
    if _is_words(wanted) or wanted.startswith(r"\text{"):
        said, wanted = said.casefold(), wanted.casefold()
    return bare_text(said) == bare_text(wanted) != ""


def same_mathematics(said: str, wanted: str) -> bool:
    """Whether two plain texts have one value. Lists are in any order, and each part of a hedge must be right."""
    if same_text(said, wanted):
        return True
    if len(said) > _LONGEST_ANSWER:
        return False
    if _is_money_against_measure(said, wanted) or _is_money_against_measure(wanted, said):
        return False
    said, wanted = tidy(said), tidy(wanted)
    if _DECIMAL_COMMA.fullmatch(said) and number(said) is None and _same_value(said.replace(",", "."), wanted):
        return True
    said_parts, wanted_parts = split_list(said), split_list(wanted)
    if not 0 < len(said_parts) <= _MOST_PARTS + len(wanted_parts):
        return False
    if len(wanted_parts) == 1 and all(_same_value(part, wanted) for part in said_parts):
        return True
    if len(said_parts) == len(wanted_parts):
        return len(wanted_parts) > 1 and _pair_off(said_parts, wanted_parts)
    if len(said_parts) == 1 and _TUPLE.fullmatch(said):  # A list against a tuple takes on its order.
        return _same_formula(said, f"({wanted})")
    if len(wanted_parts) == 1 and _TUPLE.fullmatch(wanted):
        return _same_formula(f"({said})", wanted)
    # One side may be a set in braces, or a formula with a plus-minus sign.
    return any(re.search(r"\\pm|\\\{|[(\[].*,", side) for side in (said, wanted)) and _same_formula(said, wanted)


def only_number(text: str) -> Fraction | None:
    """The number that a plain text gives, with any unit, and after any working that ends in an equals sign."""
    if len(text) > _LONGEST_ANSWER:
        return None
    text = tidy(text).rstrip("!")
    if _DECIMAL_COMMA.fullmatch(text) and number(text) is None:
        text = text.replace(",", ".")
    results = (re.split(r"=|\\approx", part)[-1].strip() for part in split_list(text))
    results = (re.sub(r"\A[(\[{]([-\d./]+)[)\]}]\Z", r"\1", result) for result in results)
    # With only a number expected, a letter after it is a unit.
    values = {number(re.sub(r"(?<=\d) ?[a-zA-Z]\Z", "", quantity(result).formula)) for result in results}
    return values.pop() if len(values) == 1 else None


def _is_money_against_measure(money: str, other: str) -> bool:
    """A dollar sign is dropped as layout, so it is never compared as a unit."""
    return r"\$" in money and r"\$" not in other and (r"\circ" in other or "%" in other)


def _pair_off(said: list[str], wanted: list[str]) -> bool:
    unmatched = list(said)
    for part in wanted:
        match = next((each for each in unmatched if _same_value(each, part)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return True


def _same_value(said: str, wanted: str) -> bool:
    if same_text(said, wanted):
        return True
    if _is_words(wanted) or _is_words(said):
        return False
    if r"\approx" in said and r"\approx" not in wanted:
        exact, _, rounded = (side.strip() for side in said.rpartition(r"\approx"))
        if not re.search(r"\d|\\", exact):
            return _same_value(rounded, wanted)
        exact = exact.partition(r"\approx")[0].strip()
        return _same_value(exact, wanted) or (_same_value(rounded, wanted) and _is_near(exact, rounded))
    if "=" not in wanted and len(sides := _EQUALS.split(said)) > 1:
        said = sides[-1].strip()
        if said == "0" and re.search(r"[a-z].*[-+]|[-+].*[a-z]", sides[0]) and re.search(r"\d", sides[0]):
            return False  # An equation in standard form does not say that the answer is 0.
    return _same_quantity(quantity(said), quantity(wanted)) or _same_without_units(said, wanted)


def _same_without_units(said: str, wanted: str) -> bool:
    """What looked like a unit on one side may be a variable, as in `2 m` against `m + m`."""
    return any(re.search(r"\d [a-z]{1,2}\Z", side) for side in (said, wanted)) and _same_formula(said, wanted)


def _same_quantity(said: Quantity, wanted: Quantity) -> bool:
    if said.unit and wanted.unit and not _same_unit(said.unit, wanted.unit):
        return False
    if _TIME_OF_DAY.fullmatch(said.formula) and _TIME_OF_DAY.fullmatch(wanted.formula):
        return said.formula.lstrip("0") == wanted.formula.lstrip("0")
    if said.formula.startswith("(") and wanted.formula.startswith(r"\{"):  # math-verify takes a pair for a set.
        return False
    if _same_formula(said.formula, wanted.formula):
        return True
    if "percent" in said.unit and not wanted.unit:
        return _same_formula(_hundredth(said.formula), wanted.formula)
    return "percent" in wanted.unit and not said.unit and _same_formula(said.formula, _hundredth(wanted.formula))


def _same_unit(one: frozenset[str], other: frozenset[str]) -> bool:
    """One may say more than the other, as "km east" does, but not of its dimension."""
    return (one <= other or other <= one) and not (one ^ other) & {"square", "cubic"}


def _hundredth(formula: str) -> str:
    return f"{formula}e-2" if re.fullmatch(r"-?[\d.]+", formula) else rf"\frac{{{formula}}}{{100}}"


def _same_formula(said: str, wanted: str) -> bool:
    one, other = number(said), number(wanted)
    tolerance = max(last_place(said) or 0, last_place(wanted) or 0)
    if one is not None and other is not None:
        return one == other or abs(one - other) < tolerance
    from miles.rewards import symbolic  # It imports sympy, which takes a second.

    return symbolic.equal(said, wanted) or (tolerance > 0 and symbolic.within(said, wanted, Fraction(tolerance)))


def _is_near(exact: str, rounded: str) -> bool:
    from miles.rewards import symbolic

    formula = quantity(rounded).formula
    value = number(formula)
    exact = quantity(_EQUALS.split(exact)[-1].strip()).formula
    return value is not None and symbolic.within(exact, formula, abs(value) / 20)


def _is_words(text: str) -> bool:
    """Whether letters spell something, as "east" or an order such as "BAC" does, and are no product such as "xyz"."""
    letters = re.sub(r"\\text\{([^{}]*+)\}", r"\1", text).strip()
    if not _LETTERS.fullmatch(letters) or len(letters) == 1 or letters in ("pi", "inf", "infinity"):
        return False
    if letters != text or not letters.isascii() or letters.lower() == "no":
        return True
    longest = max(re.split("[ '-]", letters), key=len)
    is_run_of_alphabet = "".join(sorted(longest)) in "abcdefghijklmnopqrstuvwxyz"
    is_function = longest in ("sin", "cos", "tan", "cot", "sec", "log", "exp")
    spells = longest.isupper() or "y" in longest[1:-2] or bool(re.search("[aeiouAEIOU]", longest))
    return len(longest) > 2 and spells and not is_run_of_alphabet and not is_function
