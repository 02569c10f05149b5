"""How far a score, and the difference of two, would move with other prompts. The unit of chance is the prompt."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

FEWEST_MOVED = 6  # If only five prompts move, one time in 16 they all go the same way by chance.


@dataclass(frozen=True)
class RowScore:
    """One record's part in a mean: the `total` of its `count` rewards, or of its tokens' losses.

    Records with the same `prompt`, which is a digest, count as one.
    """

    row: int
    prompt: str
    total: float
    count: int


@dataclass(frozen=True)
class Change:
    """The difference of two means over the same `prompts`, of which `moved` have another score."""

    value: float
    stderr: float
    prompts: int
    moved: int

    @property
    def is_beyond_noise(self) -> bool:
        """Whether its 95% confidence interval leaves out 0."""
        return self.moved >= FEWEST_MOVED and abs(self.value) > _student_quantile(self.prompts - 1) * self.stderr


def mean_of(scores: Sequence[RowScore]) -> float:
    return math.fsum(each.total for each in scores) / sum(each.count for each in scores)


def stderr_of(scores: Sequence[RowScore]) -> float | None:
    """Of the mean, clustered by prompt. One prompt gives none."""
    residuals = _residuals(scores).values()
    return _spread(residuals) if len(residuals) > 1 else None


def with_stderr(name: str, scores: Sequence[RowScore]) -> dict[str, float]:
    """The mean and its standard error, as metrics."""
    stderr = stderr_of(scores)
    return {name: mean_of(scores)} | ({} if stderr is None else {f"{name}_stderr": stderr})


def paired_change(before: Sequence[RowScore], after: Sequence[RowScore]) -> Change | None:
    """None unless both have the same prompts, and several. How hard a prompt is cancels out."""
    old, new = _residuals(before), _residuals(after)
    if old.keys() != new.keys() or len(old) < 2:
        return None
    old_means, new_means = (
        {prompt: mean_of(rows) for prompt, rows in _by_prompt(each).items()} for each in (before, after)
    )
    return Change(
        value=mean_of(after) - mean_of(before),
        stderr=_spread([new[prompt] - old[prompt] for prompt in old]),
        prompts=len(old),
        moved=sum(not math.isclose(old_means[prompt], new_means[prompt]) for prompt in old),
    )


def _by_prompt(scores: Iterable[RowScore]) -> dict[str, list[RowScore]]:
    found = defaultdict(list)
    for each in scores:
        found[each.prompt].append(each)
    return found


def _residuals(scores: Sequence[RowScore]) -> dict[str, float]:
    """How far each prompt pulls the mean. They add up to 0."""
    mean, count = mean_of(scores), sum(each.count for each in scores)
    return {
        prompt: sum(each.total - mean * each.count for each in rows) / count
        for prompt, rows in _by_prompt(scores).items()
    }


def _spread(residuals: Collection[float]) -> float:
    return math.hypot(*residuals) * math.sqrt(len(residuals) / (len(residuals) - 1))


def _student_quantile(freedom: int) -> float:
    """At 97.5%, by Fisher's expansion. It is within 0.01 from five degrees of freedom on."""
    z = statistics.NormalDist().inv_cdf(0.975)
    terms = z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return float(sum(term / freedom**power for power, term in enumerate(terms)))
