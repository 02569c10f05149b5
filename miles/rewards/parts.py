"""The parts that a reward will log, as far as its config tells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from miles.rewards.builtin import COMPARISONS
from miles.rewards.terms import Term


@dataclass(frozen=True)
class KnownParts:
    """`names` are sure to come. A reward that returns a dict adds names of its own, which begin with a `prefix`."""

    names: frozenset[str] = frozenset()
    prefixes: frozenset[str] = frozenset()

    @classmethod
    def of(cls, sums: Iterable[Sequence[Term]], extra: Iterable[str] = ()) -> "KnownParts":
        names, prefixes = set(extra), set()
        for terms in sums:
            is_sum = len(terms) > 1
            names |= {term.name for term in terms if is_sum}
            prefixes |= {f"{term.name}/" * is_sum for term in terms if term.function not in COMPARISONS}
        return cls(frozenset(names), frozenset(prefixes))

    def may_have(self, part: str) -> bool:
        return part in self.names or part.startswith(tuple(self.prefixes))

    @property
    def listed(self) -> list[str]:
        return sorted([*self.names, *(f"{prefix}NAME" for prefix in self.prefixes)])
