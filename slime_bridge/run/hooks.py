"""What happens once in a round: reward post-processing, `--save-hf`, and slime's names for the metrics."""

import re
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import miles
from slime_bridge.run.route import ROUTE, call_and_block
from slime_bridge.run.samples import finite_numbers, follow_masks, origin, origins

REPORTED: dict[str, float] = {}  # By plug-ins, since the last step's metrics.

# Each of slime's names, and the first of ours that a step has.
_NAMES = {
    "rollout/raw_reward": ["reward/mean"],
    "rollout/response_len/mean": ["rollout/response_length"],
    "rollout/truncated_ratio": ["rollout/truncated"],
    "train/pg_loss": ["train/objective", "train/loss"],
    "train/pg_clipfrac": ["train/clip_fraction"],
    "train/ppo_kl": ["train/update_kl"],
    "train/train_rollout_logprob_abs_diff": ["train/logprob_abs_diff"],
    "perf/step_time": ["time/step"],
    "perf/rollout_time": ["time/rollout"],
    "perf/train_time": ["time/train"],
    "perf/update_weights_time": ["time/sync"],
}
_ON_POLICY = {"train/pg_clipfrac": 0.0, "train/ppo_kl": 0.0}  # With one update the ratio is 1, and is not computed.


class BridgeHooks(miles.RolloutHooks):
    """The hooks of every bridged run."""

    def __init__(self, args: Any) -> None:
        self._args = args

    def begin_progress_batch(self, target_weight_version: int, step_target_groups: int, initial_completed: int) -> None:
        ROUTE.begin_round(target_weight_version)

    def after_training(self, step: int, metrics: Mapping[str, float]) -> None:
        is_asked_for = self._args.save_interval or step == self._args.num_rollout  # miles' own saves can be many.
        if self._args.save_hf and is_asked_for and "time/step" in metrics:  # That is missing after an error.
            checkpoint = Path(miles.run_config()["run"]["dir"]).expanduser() / "checkpoints" / f"step_{step}"
            if checkpoint.exists():
                _export(checkpoint, Path(self._args.save_hf.format(rollout_id=step - 1)).expanduser())

    def extra_metrics(self, step: int, metrics: Mapping[str, float]) -> Mapping[str, float]:
        found = {"rollout/step": step - 1, **_ON_POLICY} if step else {}
        for theirs, names in _NAMES.items():
            if ours := next((name for name in names if name in metrics), None):
                found[theirs] = metrics[ours]
        found |= {name[0]: metrics[key] for key in metrics if (name := re.match(r"eval/[^/]+(?=/reward$)", key))}
        found |= REPORTED
        REPORTED.clear()
        return found


class PostProcessingHooks(BridgeHooks):
    """Those of a run whose rewards are post-processed. Its trainer has to wait for the whole batch."""

    def __init__(self, args: Any, post_process: Callable[..., Any]) -> None:
        super().__init__(args)
        self._post_process = post_process

    def before_training(self, step: int, groups: Sequence[miles.Group]) -> None:
        """Such functions cut the batch into equal groups, so one with a failed sample sits the step out."""
        whole = [group for group in groups if len(group.usable) == len(group.samples)]
        broken = [group for group in groups if len(group.usable) < len(group.samples)]
        for sample in (sample for group in broken for sample in group.samples):
            sample.loss_mask, sample.advantage = [0] * len(sample.loss_mask), 0.0
        ours = [sample for group in whole for sample in group.samples]
        if not (theirs := origins(self._args, ours)):
            return
        output = call_and_block("--custom-reward-post-process-path", self._post_process, self._args, theirs)
        raw, rewards = (finite_numbers(dict(enumerate(each))) for each in output)
        follow_masks(self._args, ours)
        if not len(raw) == len(rewards) == len(theirs):
            raise miles.MilesError(
                f"--custom-reward-post-process-path gave {len(raw)} and {len(rewards)} finite numbers for "
                f"{len(theirs)} samples. Return two lists with one for each."
            )
        REPORTED["rollout/raw_reward"] = statistics.fmean(raw.values())
        processed = dict(zip(map(id, theirs), rewards.values(), strict=True))
        for sample in ours:
            sample.advantage = processed[id(origin(self._args, sample)[0])]
            if self._args.advantage_estimator in ("ppo", "reinforce_plus_plus"):  # They take no advantage plug-in.
                sample.reward = sample.advantage


def _export(checkpoint: Path, target: Path) -> None:
    """As in slime, it may write over an earlier export."""
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target, prefix=".") as staging:
        miles.export(checkpoint, Path(staging, "hf"))
        for path in [path for path in Path(staging, "hf").rglob("*") if path.is_file()]:
            (moved := target / path.relative_to(Path(staging, "hf"))).parent.mkdir(exist_ok=True)
            path.replace(moved)
