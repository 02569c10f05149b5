"""Flags for logs, checks and slime's own plumbing, which change nothing that is learned."""

from slime_bridge.flags.flag import Flag, each_of, hint, needless, number

_ROUTER_HEALTH = {
    **dict.fromkeys(["success-threshold", "failure-threshold"], int),
    **dict.fromkeys(["check-interval-secs", "check-timeout-secs"], number),
    "check-endpoint": str,
}

HARMLESS_FLAGS: list[Flag] = [
    *each_of(
        needless,
        {"--log-probs-chunk-size": int, "--data-pad-size-multiplier": int, "--qkv-format": str, "--allgather-cp": bool},
        "miles packs, splits and chunks the tokens in a way of its own",
    ),
    needless("--train-memory-margin-bytes", int, "the plan leaves a margin"),
    needless("--model-name", str, "the family comes from the model's config"),
    *each_of(needless, {"--enable-experimental": bool, "--use-mcore-models": bool}, "it only unlocks code in Megatron"),
    needless("--check-weight-update-equal", bool, "the engines' weights are always proven"),
    hint("--no-check-for-nan-in-loss-and-grad", bool, "a gradient that is not finite is never applied"),
    *each_of(
        hint,
        {
            f"--update-weight-{name}": str
            for name in ("transfer-mode", "transport", "encoding", "disk-dir", "delta-dir")
        },
        "see `weights.transport`",
    ),
    *each_of(
        needless,
        {f"--router-health-{name}": kind for name, kind in _ROUTER_HEALTH.items()}
        | {f"--rollout-health-check-{name}": number for name in ("interval", "timeout", "first-wait")},
        "miles watches the engines itself: see `engine.timeout_s`",
    ),
    *each_of(hint, {"--dump-details": str, "--save-debug-rollout-data": str}, "the run's folder has `samples/`"),
    hint("--use-miles-dashboard", bool, "see `miles report`"),
    *each_of(
        hint,
        {"--log-reward-category": str, "--log-multi-turn": bool, "--wandb-always-use-train-step": bool},
        "miles logs metrics of its own",
    ),
]
