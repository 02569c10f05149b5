"""Reads the model's config, and checks Megatron's shape flags against it."""

import ast
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import miles
from slime_bridge.flags.architecture import PATTERNS, flag_values
from slime_bridge.flags.flag import Verdict
from slime_bridge.flags.parse import Account

_PUBLISHED_SPECS = ("slime_plugins.models.", "miles_plugins.models.", "megatron.")
_MOST_LAYERS = 10_000


def check_model(account: Account, path: str, revision: str | None, at_launch: bool) -> None:
    """Sets `account.model`. For a family that miles lacks it raises, because no other verdict then matters."""
    if account["--spec"] and not account["--spec"][0].startswith(_PUBLISHED_SPECS):
        why = 'miles cannot tell what these layers do. See "Adding a family" in docs/contributing.md'
        account.judge("--spec", Verdict.UNSUPPORTED, why)
    if account["--moe-router-enable-expert-bias"] and "--moe-router-bias-update-rate" not in account.given:
        account.differ("--moe-router-bias-update-rate", "slime then moves the router's bias by 0.001. Here it stays")
    if not (at_launch or Path(path, "config.json").expanduser().exists()):
        return
    try:
        account.model = miles.model_shape(path, revision and str(revision))
    except miles.ConfigError as error:
        flag = "--hf-checkpoint" if path == account["--hf-checkpoint"] else "The starting model"
        problems = [each.replace("model.path=", f"{flag} ") for each in error.problems]
        if "the model_type" in str(error):
            raise miles.ConfigError(*problems) from None
        account.problems += problems
    else:
        account.problems += _mismatches(account, flag_values(account.model), path)


def _mismatches(account: Account, values: dict[str, Any], path: str) -> Iterator[str]:
    for name in account.named(Verdict.CHECKED):
        if name not in values:
            account.judge(name, Verdict.NOT_NEEDED, "it describes nothing in this model")
            continue
        given, wanted = account[name], values[name]
        if name in PATTERNS:
            fits, wanted = _layers(name, given := "".join(given), len(wanted)) == wanted, _as_pattern(wanted)
        else:
            choices = wanted if isinstance(wanted, tuple) else (wanted,)
            fits, wanted = any(_agrees(given, each) for each in choices), choices[0]
        if not fits:
            said = name if given is True else f"{name} {given}"
            found = f"has {wanted}" if wanted else "does not have that"
            yield f"{said} does not match {path}, which {found}. Check that the script and the model go together."


def _agrees(given: Any, wanted: Any) -> bool:
    if isinstance(given, float) and wanted is not None:
        return math.isclose(given, wanted, rel_tol=1e-6)
    return bool(given == wanted)


def _layers(name: str, text: str, count: int) -> list[Any] | None:
    """Megatron takes a period, or a Python expression for a list of ones and zeros, such as `[0]*1+[1]*47`."""
    try:
        value = _evaluated(ast.parse(text.strip(), mode="eval").body)
        return value if isinstance(value, list) else [PATTERNS[name](i, value) for i in range(count)]
    except (SyntaxError, ValueError, TypeError, ZeroDivisionError, RecursionError):
        return None


def _evaluated(node: ast.expr) -> Any:
    if not isinstance(node, ast.BinOp):
        return ast.literal_eval(node)
    left, right = _evaluated(node.left), _evaluated(node.right)
    if isinstance(node.op, ast.Add):
        return left + right
    size = math.prod(each if isinstance(each, int) else len(each) for each in (left, right))
    if not isinstance(node.op, ast.Mult) or size > _MOST_LAYERS:
        raise ValueError(ast.unparse(node))
    return left * right


def _as_pattern(layers: list[bool]) -> str | None:
    return f"[{','.join(str(int(each)) for each in layers)}]" if any(layers) else None
