import pytest

from miles.config.option import walk
from miles.config.schema import Config
from miles.tracking.report.bottleneck import PARTS, Evidence, find_bottleneck

DEFAULTS = {key: value for key, _, value in walk(Config())}
SPLIT, ASYNC = {"placement.mode": "split"}, {"rollout.mode": "async"}


@pytest.mark.parametrize(
    ("part", "config", "shares", "key"),
    [
        ("rollout", ASYNC, {"stale": 0.4}, "rollout.max_off_policy_steps"),
        ("rollout", {}, {"filtered": 0.4}, "rollout.over_sampling"),
        ("rollout", ASYNC, {"generating": 0.1}, "rollout.target_lag"),
        ("rollout", {}, {"generating": 0.1, "truncated": 0.9}, "rollout.mode"),
        ("rollout", {}, {"generating": 0.6, "truncated": 0.9}, "rollout.max_new_tokens"),
        ("rollout", {"run.device": "cpu"}, {"generating": 0.6}, "run.device"),
        ("rollout", {}, {"generating": 0.6}, "rollout.mode"),
        ("rollout", SPLIT, {}, "rollout.mode"),
        ("rollout", SPLIT | ASYNC, {"generating": 0.9}, "placement.mode"),
        ("rollout", ASYNC, {"generating": 0.9}, "placement.rollout_devices"),
        ("train", {"trainer.share_prefix": False}, {}, "trainer.share_prefix"),
        ("train", {"trainer.recompute": True}, {}, "trainer.recompute"),
        ("train", {"optim.cpu_offload": True}, {}, "optim.cpu_offload"),
        ("train", {"run.device": "cpu"}, {}, "run.device"),
        ("train", {}, {}, "placement.trainer_devices"),
        ("sync", {"weights.transport": "disk"}, {}, "weights.transport"),
        ("sync", {"weights.verify_every": 1}, {}, "weights.verify_every"),
        ("sync", {}, {}, "rollout.prompts_per_step"),
        ("switch", {"placement.offload": "always"}, {}, "placement.offload"),
        ("switch", {}, {}, "placement.mode"),
        ("save", {}, {}, "checkpoint.background"),
        ("save", {"checkpoint.background": True}, {}, "checkpoint.every"),
        ("eval", {}, {}, "eval.every"),
        ("wait", {}, {}, "pool.devices"),
        ("other", {}, {}, "rollout.hooks"),
    ],
)
def test_the_largest_part_is_named_with_a_key_that_exists(part, config, shares, key):
    found = find_bottleneck(Evidence(DEFAULTS | config, dict.fromkeys(PARTS, 1.0) | {part: 12.0}, **shares))
    assert (found.part, found.key) == (part, key)
    assert {key, *config} <= DEFAULTS.keys()


def test_a_run_without_steps_has_none():
    assert find_bottleneck(Evidence(DEFAULTS, {})) is None
