"""Every flag of slime's that the bridge knows, with slime's default. `upstream` adds Megatron's and SGLang's."""

from slime_bridge.flags.architecture import SHAPE_FLAGS
from slime_bridge.flags.flag import (
    KERNEL,
    Flag,
    Verdict,
    count,
    each_of,
    hint,
    json_object,
    mapped,
    needless,
    number,
    same,
    unsupported,
)
from slime_bridge.flags.harmless import HARMLESS_FLAGS

FILTER = "rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
DEFAULT_ROLLOUT = "rollout.sglang_rollout.generate_rollout"
ASYNC_ROLLOUT = "rollout.fully_async_rollout.generate_rollout_fully_async"
SFT_ROLLOUT = "rollout.sft_rollout.generate_rollout"
FRESH_START = ["--no-load-optim", "--finetune"]
_PARTS_OF_SAVES = ["--no-save-optim", "--no-save-rng", "--no-load-rng"]
_ESTIMATORS = ["grpo", "gspo", "cispo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "ppo"]

AREAS: dict[str, list[Flag]] = {
    "Model": [
        same("--hf-checkpoint", str, "model.path"),
        mapped("--ref-load", str, "`model.path`: see [starting weights](#starting-weights)"),
        mapped("--load", str, "resumes the run in this folder, if it holds one"),
        mapped("--save", str, "`run.dir`"),
        same("--save-interval", count, "checkpoint.every"),
        same("--save-retain-interval", count, "checkpoint.keep_every"),
        same("--async-save", bool, "checkpoint.background"),
        mapped("--save-hf", str, "a hook that exports there at each `--save-interval`, and at the end"),
        *(needless(name, bool, "it is refused if there is a run to resume") for name in FRESH_START),
        *(hint(name, bool, "a checkpoint is saved and loaded whole") for name in _PARTS_OF_SAVES),
        needless("--ckpt-format", str, "miles has one format"),
        mapped("--bf16", bool, "`model.dtype=bfloat16`"),
        needless("--train-backend", str, "Megatron-Core always trains", "megatron", only=["megatron"]),
        needless("--megatron-to-hf-mode", str, "miles maps the weights itself"),
        unsupported("--ref-update-interval", int, "the reference model stays the starting model"),
        Flag("--enable-mtp-training", bool, Verdict.DIFFERS, "MTP layers are not trained, and an export copies them"),
    ],
    "Shape": SHAPE_FLAGS,
    "LoRA": [
        mapped("--lora-rank", int, "`lora.rank`", 0),
        mapped("--lora-alpha", number, "`lora.alpha`", 16),
        mapped("--target-modules", str, "`lora.targets`, in PEFT's or Megatron's names", many=True),
        same("--lora-adapter-path", str, "lora.path"),
        needless("--lora-dropout", number, "an adapter has no dropout", 0.0, only=[0]),
    ],
    "Distillation": [
        mapped("--use-opd", bool, "adds the teacher's term to each advantage"),
        mapped("--opd-type", str, "the trainer runs the teacher in either case", only=["megatron", "sglang"]),
        mapped("--opd-teacher-load", str, "`algorithm.teacher`, found as for `--ref-load`"),
        same("--opd-kl-coef", number, "algorithm.teacher_coef", 1.0),
    ],
    "Devices": [
        mapped("--actor-num-nodes", count, "`placement.trainer_devices` is the nodes times their GPUs", 1),
        mapped("--actor-num-gpus-per-node", count, "`placement.trainer_devices` is the nodes times their GPUs", 8),
        needless("--num-gpus-per-node", count, "each node reports its devices", 8),
        mapped("--rollout-num-gpus", count, "`placement.rollout_devices`"),
        same("--rollout-num-gpus-per-engine", count, "engine.tp", 1),
        mapped("--colocate", bool, "`placement.mode=colocate`, which offloads what does not fit. Without it, `split`"),
        *each_of(
            mapped, {"--no-offload-train": bool, "--no-offload-rollout": bool}, "together, `placement.offload=never`"
        ),
        *each_of(
            needless,
            dict.fromkeys(["--offload", "--offload-train", "--offload-rollout"], bool),
            "what does not fit on a shared device is offloaded",
        ),
        mapped("--train-env-vars", json_object, "set at launch, for all workers. `run.env` has the names", secret=True),
        needless("--use-fault-tolerance", bool, "dead engines and ranks are always restarted"),
    ],
    "Data": [
        mapped("--prompt-data", str, "`data.path`, with `rows` for `path@[a:b]`"),
        same("--input-key", str, "data.prompt_key", "input"),
        same("--label-key", str, "data.label_key"),
        same("--metadata-key", str, "data.metadata_key", "metadata"),
        same("--tool-key", str, "data.tools_key", "tools"),
        same("--apply-chat-template", bool, "data.apply_chat_template"),
        same("--apply-chat-template-kwargs", json_object, "data.chat_template_args"),
        same("--rollout-shuffle", bool, "data.shuffle"),
        same("--rollout-max-prompt-len", count, "data.max_prompt_tokens"),
        mapped("--multimodal-keys", json_object, "`data.image_key`, and without LoRA `model.vision=trained`"),
        needless("--loss-mask-type", str, "the assistant's turns are found from the chat template"),
    ],
    "Rollout": [
        same("--num-rollout", count, "run.steps"),
        same("--num-epoch", count, "data.epochs"),
        same("--rollout-batch-size", count, "rollout.prompts_per_step"),
        same("--n-samples-per-prompt", count, "rollout.samples_per_prompt", 1),
        same("--rollout-max-response-len", count, "rollout.max_new_tokens"),
        mapped("--rollout-max-context-len", count, "`data.max_prompt_tokens` is this less 1. It cuts no reply"),
        same("--rollout-temperature", number, "rollout.temperature", 1.0),
        same("--rollout-top-p", number, "rollout.top_p", 1.0),
        same("--rollout-top-k", int, "rollout.top_k", -1),
        mapped("--rollout-stop", str, "`stop` in `sampling_params`", many=True),
        mapped("--rollout-stop-token-ids", int, "`stop_token_ids` in `sampling_params`", many=True),
        mapped("--rollout-skip-special-tokens", bool, "`skip_special_tokens` in `sampling_params`"),
        same("--rollout-seed", int, "run.seed", 42),
        mapped("--over-sampling-batch-size", count, "`rollout.over_sampling` is this less the batch size"),
        mapped("--partial-rollout", bool, "lifts `rollout.max_off_policy_steps`, so that unfinished groups go on"),
        same("--max-weight-staleness", int, "rollout.max_off_policy_steps"),
        needless("--update-weights-interval", count, "the engines get new weights after every round", 1, only=[1]),
        unsupported("--debug-rollout-only", bool, "use `miles eval`"),
    ],
    "Batch": [
        mapped("--global-batch-size", count, "`algorithm.minibatches` is a round's samples over this"),
        mapped("--micro-batch-size", count, "times the data-parallel size, the default `--global-batch-size`", 1),
        mapped("--num-steps-per-rollout", count, "`algorithm.minibatches`"),
        needless("--use-dynamic-batch-size", bool, "micro-batches are always filled by tokens"),
        mapped("--max-tokens-per-gpu", count, "`trainer.max_tokens_per_microbatch` is this times `trainer.cp`"),
        needless("--log-probs-max-tokens-per-gpu", count, "every pass uses the same micro-batches"),
        needless("--balance-data", bool, "the ranks are always balanced"),
    ],
    "Algorithm": [
        mapped("--advantage-estimator", str, "`algorithm.name`", "grpo", only=_ESTIMATORS),
        same("--eps-clip", number, "algorithm.clip", 0.2),
        same("--eps-clip-high", number, "algorithm.clip_high"),
        same("--eps-clip-c", number, "algorithm.dual_clip"),
        mapped("--use-kl-loss", bool, "turns `--kl-loss-coef` on"),
        mapped("--kl-loss-coef", number, "`algorithm.kl_loss_coef`", 0.0),
        same("--kl-loss-type", str, "algorithm.kl_estimator", "k1", only=["k1", "k2", "k3", "low_var_kl"]),
        same("--kl-coef", number, "algorithm.kl_reward_coef", 0.0),
        same("--entropy-coef", number, "algorithm.entropy_coef", 0.0),
        mapped("--use-tis", bool, "`algorithm.off_policy_correction=truncate`, for all tokens. Without it, `none`"),
        mapped("--tis-clip", number, "the upper of `algorithm.importance_bounds`", 2.0),
        mapped("--tis-clip-low", number, "the lower of `algorithm.importance_bounds`", 0.0),
        mapped("--use-rollout-logprobs", bool, "`algorithm.off_policy_correction=clip`"),
        same("--use-rollout-routing-replay", bool, "algorithm.replay_routing"),
        mapped("--calculate-per-token-loss", bool, "`algorithm.reduction=token`"),
        mapped("--disable-grpo-std-normalization", bool, "the advantage is the reward less its group's mean"),
        unsupported("--disable-rewards-normalization", bool, "do that in `--custom-reward-post-process-path`"),
        same("--normalize-advantages", bool, "algorithm.whiten"),
        same("--gamma", number, "algorithm.gamma", 1.0),
        same("--lambd", number, "algorithm.gae_lambda", 1.0),
        same("--value-clip", number, "algorithm.value_clip", 0.2),
        mapped(
            "--loss-type", str, "`sft_loss` is `algorithm.name=sft`", "policy_loss", only=["policy_loss", "sft_loss"]
        ),
        needless("--disable-compute-advantages-and-returns", bool, "SFT has no advantages"),
        needless("--debug-train-only", bool, "SFT starts no engine"),
    ],
    "Optimizer": [
        needless("--optimizer", str, "it is always AdamW", "adam", only=["adam"]),
        same("--lr", number, "optim.lr", 1e-6),
        same("--critic-lr", number, "optim.critic_lr"),
        same("--lr-decay-style", str, "optim.schedule", "linear", only=["constant", "linear", "cosine"]),
        mapped("--lr-decay-iters", count, "`optim.decay_steps` is this over the updates in a round"),
        same("--min-lr", number, "optim.min_lr", 0.0),
        same("--lr-warmup-fraction", number, "optim.warmup_share"),
        mapped("--lr-warmup-iters", int, "`optim.warmup_steps` is this over the updates in a round", 0),
        same("--weight-decay", number, "optim.weight_decay", 0.01),
        mapped("--adam-beta1", number, "`optim.betas`", 0.9),
        mapped("--adam-beta2", number, "`optim.betas`", 0.999),
        same("--adam-eps", number, "optim.eps", 1e-8),
        same("--clip-grad", number, "optim.clip_grad", 1.0),
        needless("--seed", int, "the trainer draws no random number, and `--rollout-seed` is `run.seed`", 1234),
        same("--optimizer-cpu-offload", bool, "optim.cpu_offload"),
        hint("--overlap-cpu-optimizer-d2h-h2d", bool),
        needless("--use-precision-aware-optimizer", bool, "`optim.cpu_offload` works without it"),
        needless("--use-distributed-optimizer", bool, "the optimizer is always sharded"),
    ],
    "Parallel": [
        same("--tensor-model-parallel-size", count, "trainer.tp", 1),
        same("--pipeline-model-parallel-size", count, "trainer.pp", 1),
        same("--context-parallel-size", count, "trainer.cp", 1),
        same("--expert-model-parallel-size", count, "trainer.ep", 1),
        hint("--expert-tensor-parallel-size", count, "experts are split as `trainer.tp` says"),
        needless("--sequence-parallel", bool, "miles turns it on where the layout needs it"),
        *(
            hint(f"--decoder-{end}-pipeline-num-layers", count, "the layers are shared out evenly")
            for end in ("first", "last")
        ),
        mapped("--recompute-granularity", str, "`trainer.recompute`, of whole layers", only=["full", "selective"]),
        *(
            needless(name, kind, "each layer is recomputed on its own")
            for name, kind in [("--recompute-method", str), ("--recompute-num-layers", count)]
        ),
    ],
    "Numerics": [
        *(
            needless(name, number, "there is no dropout", 0.1, only=[0])
            for name in ["--attention-dropout", "--hidden-dropout"]
        ),
        needless("--accumulate-allreduce-grads-in-fp32", bool, "gradients are always added up in float32"),
        needless("--use-flash-attn", bool, KERNEL),
        needless("--attention-softmax-in-fp32", bool, "the attention kernel does that itself"),
        hint(
            "--attention-backend",
            str,
            "the trainer has attention of its own, for shared prefixes: see `trainer.attention`",
        ),
        mapped("--update-weight-buffer-size", count, "`weights.bucket_mib`", 512 * 2**20),
        mapped("--update-weight-mode", str, "`delta` is `weights.transport=delta`", "full", only=["full", "delta"]),
        Flag(
            "--deterministic-mode",
            bool,
            Verdict.DIFFERS,
            "a run on a CPU repeats exactly, and on a GPU miles does not choose kernels that would",
        ),
    ],
    "Reward": [
        mapped("--rm-type", str, "`reward.function`, with slime's built-in rewards"),
        mapped("--reward-key", str, "the entry of a reward's dict that is learned from"),
        mapped("--eval-reward-key", str, "the entry that evaluations report. By default `--reward-key`"),
        mapped("--rm-url", str, "where `remote_rm` posts"),
        mapped("--group-rm", bool, "`reward.group_function`"),
    ],
    "Plug-ins": [
        mapped("--custom-generate-function-path", str, "`rollout.generate`"),
        mapped("--custom-rm-path", str, "`reward.function`"),
        mapped("--dynamic-sampling-filter-path", str, "`rollout.filter`"),
        mapped("--rollout-function-path", str, "`rollout.function`"),
        mapped("--eval-function-path", str, "`eval.function`. By default the rollout function"),
        mapped("--custom-reward-post-process-path", str, "a hook, and `algorithm.advantage`"),
        mapped("--custom-tis-function-path", str, "`algorithm.importance`"),
        mapped("--custom-config-path", str, "its keys land on `args`, and replace the flags of the same names"),
        unsupported("--custom-loss-function-path", str, "write it as `algorithm.loss`"),
        *(
            unsupported(name, str, "the bridge has no such plug-in")
            for name in ["--buffer-filter-path", "--data-source-path"]
        ),
    ],
    "Evaluation": [
        same("--eval-interval", count, "eval.every"),
        mapped("--eval-prompt-data", str, "`eval.path`", many=True),
        mapped("--eval-config", str, "`eval.path`: see [evaluation sets](#evaluation-sets)"),
        mapped("--eval-max-prompt-len", count, "`eval.max_prompt_tokens`"),
        mapped("--eval-max-context-len", count, "on `args`, for plug-ins"),
        same("--n-samples-per-eval-prompt", count, "eval.samples_per_prompt", 1),
        same("--eval-max-response-len", count, "eval.max_new_tokens"),
        same("--eval-temperature", number, "eval.temperature"),
        same("--eval-top-p", number, "eval.top_p"),
        same("--eval-top-k", int, "eval.top_k"),
        *(mapped(f"--eval-{name}-key", str, "each set's own field") for name in ("input", "label", "tool")),
        hint("--skip-eval-before-train", bool, "the starting model is always evaluated"),
    ],
    "Engine": [
        mapped("--sglang-context-length", count, "a bound on prompt and reply in each call"),
        mapped("--sglang-server-concurrency", count, "for each engine, the size of `GenerateState.semaphore`", 512),
        *(
            needless(name, kind, "the bridge serves `/generate` on a free port of loopback")
            for name, kind in [("--sglang-router-ip", str), ("--sglang-router-port", int)]
        ),
        *(
            needless(name, bool, "miles has a router of its own")
            for name in ["--use-slime-router", "--use-miles-router"]
        ),
        *(
            hint(name, bool, "SGLang has dropped it: see its `--ep-size` and `--moe-a2a-backend`")
            for name in ["--sglang-enable-ep-moe", "--sglang-enable-deepep-moe"]
        ),
        hint("--sglang-mamba-scheduler-strategy", str, "SGLang has dropped it: see its `--mamba-radix-cache-strategy`"),
    ],
    "Housekeeping": HARMLESS_FLAGS,
    "Other": [
        mapped("--use-wandb", bool, "turns `--wandb-project` on"),
        *(mapped(name, str, "`tracking.wandb_project`", optional=True) for name in ["--wandb-project", "--wandb-team"]),
        mapped("--wandb-group", str, "`WANDB_RUN_GROUP` at launch. A recipe does not hold it", optional=True),
        mapped("--wandb-host", str, "`WANDB_BASE_URL` at launch. A recipe does not hold it", optional=True),
        mapped("--wandb-key", str, "`WANDB_API_KEY` at launch. A recipe does not hold it", optional=True, secret=True),
        mapped("--wandb-mode", str, "`tracking.wandb_offline`", "online", only=["online", "offline", "disabled"]),
        needless("--wandb-dir", str, "W&B's files go in the run's folder", optional=True),
        needless("--disable-wandb-random-suffix", bool, "miles adds none"),
        hint("--log-passrate", bool, "only evaluations report pass@k"),
        hint("--distributed-timeout-minutes", count, "see `run.timeout_s`"),
        same("--use-tensorboard", bool, "tracking.tensorboard"),
        mapped("--ci-test", bool, "on `args`, for plug-ins"),
        mapped("--explain", bool, "the bridge's own: prints a line for each flag"),
        mapped("--set", str, "the bridge's own: `--set KEY=VALUE ...` sets any key of miles", many=True),
    ],
}

FLAGS = {flag.name: flag for flags in AREAS.values() for flag in flags}
