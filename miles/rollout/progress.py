"""What the terminal shows of each step."""

import collections
import logging
import statistics
from collections.abc import Mapping, Sequence

from miles.rollout.hooks import RolloutHooks
from miles.sample import Group
from miles.tracking.console import duration, status

log = logging.getLogger(__name__)

_PART = "reward/part/"
_PARTS_WIDTH, _NAME_WIDTH = 48, 20


class Progress(RolloutHooks):
    """Shows a status line while a step runs, and logs a line when it has ended."""

    def __init__(self, total_steps: int) -> None:
        self._total = total_steps
        self._step = self._completed = self._wanted = 0
        self._recent: collections.deque[float] = collections.deque(maxlen=10)

    def begin_progress_batch(self, target_weight_version: int, step_target_groups: int, initial_completed: int) -> None:
        self._step, self._wanted, self._completed = target_weight_version + 1, step_target_groups, initial_completed
        self._show_groups()

    def bump_completed(self, *, target_weight_version: int) -> None:
        self._completed += 1
        self._show_groups()

    def before_training(self, step: int, groups: Sequence[Group]) -> None:
        status(f"        step {step}/{self._total}  training")

    def after_training(self, step: int, metrics: Mapping[str, float]) -> None:
        if "time/step" not in metrics:
            return
        seconds = metrics["time/step"]
        self._recent.append(seconds)
        counts = {
            "failed and left out": metrics["rollout/failed"],
            "failed and penalized": metrics["rollout/penalized"],
        }
        failures = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        log.info(
            "step %s/%d  %s%s%s  %s  %.0f tokens/s  %.1f s/step  %s left",
            f"{step:>{len(str(self._total))}}",
            self._total,
            f"reward {metrics['reward/mean']:.3f}" if "reward/mean" in metrics else f"loss {metrics['train/loss']:.4f}",
            f" ({failures})" if failures else "",
            _parts(metrics),
            _length(metrics),
            metrics["rollout/response_tokens"] / seconds,
            seconds,
            duration(statistics.median(self._recent) * (self._total - step)),
        )

    def _show_groups(self) -> None:
        status(f"        step {self._step}/{self._total}  generating, {self._completed} of {self._wanted} groups")


def _parts(metrics: Mapping[str, float]) -> str:
    """As many as fit, with the terms of a sum before their own parts."""
    names = [key.removeprefix(_PART) for key in metrics if key.startswith(_PART)]
    shown: list[str] = []
    for name in sorted(names, key=lambda name: (name.count("/"), name)):
        short = " ".join(name.split())
        short = short if len(short) <= _NAME_WIDTH else f"...{short[3 - _NAME_WIDTH :]}"
        shown.append(f"{short} {metrics[_PART + name]:.3g}")
        if len(", ".join(shown)) > _PARTS_WIDTH:
            shown[-1] = f"+{len(names) - len(shown) + 1} more"
            break
    return f" [{', '.join(shown)}]" if shown else ""


def _length(metrics: Mapping[str, float]) -> str:
    length, truncated = metrics["rollout/response_length"], metrics["rollout/truncated"]
    cut = f" ({truncated:.0%} cut)" if truncated or "reward/mean" in metrics else ""
    return f"length {length:.{int(length < 100)}f}{cut}"
