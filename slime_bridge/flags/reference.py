"""Prints the table of flags that ends docs/slime.md: `python -m slime_bridge.flags.reference`."""

import itertools

from slime_bridge.flags.flag import Flag, Verdict
from slime_bridge.flags.table import AREAS


def flag_table() -> str:
    lines = ["| Area | Flag [slime's default] | Here |", "|---|---|---|"]
    for area, flags in AREAS.items():
        for number, (meaning, alike) in enumerate(itertools.groupby(flags, _meaning)):
            lines.append(f"| {'' if number else area} | {', '.join(map(_name, alike))} | {meaning} |")
    return "\n".join(lines) + "\n"


def _name(flag: Flag) -> str:
    return f"`{flag.name}`" + ("" if flag.default is None else f" [{flag.default}]")


def _meaning(flag: Flag) -> str:
    if flag.verdict is Verdict.MAPPED and not flag.only:
        return flag.note[0].upper() + flag.note[1:]
    only = f". Only {', '.join(f'`{value}`' for value in flag.only)}" if flag.only else ""
    return f"{flag.verdict.capitalize()}: {flag.note}{only}"


if __name__ == "__main__":
    print(flag_table(), end="")
