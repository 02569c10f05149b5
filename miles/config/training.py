"""Options of the update: the algorithm, the optimizer and the trainer's layout."""

from dataclasses import dataclass

from miles.config.option import option


@dataclass
class AlgorithmConfig:
    name: str = option("grpo", "The advantage estimator and the loss.", choices=["grpo"])
    off_policy_correction: bool = option(
        True, "Weigh tokens that older weights sampled by their importance ratio, truncated at 2."
    )


@dataclass
class OptimConfig:
    lr: float = option(1e-6, "AdamW's learning rate.", at_least=0)
    betas: list[float] = option([0.9, 0.999], "AdamW's two decay rates.", at_least=0, below=1)
    eps: float = option(1e-8, "AdamW's epsilon.", above=0)
    weight_decay: float = option(0.0, "Decoupled weight decay. Norms and biases are spared.", at_least=0)
    clip_grad: float = option(1.0, "Largest gradient norm. 0 turns clipping off.", at_least=0)
    cpu_offload: bool = option(False, "Keep master weights and Adam's state in host memory.", may_change=True)


@dataclass
class TrainerConfig:
    tp: int = option(1, "Tensor parallel size.", at_least=1, may_change=True)
    pp: int = option(1, "Pipeline parallel size.", at_least=1, may_change=True)
    cp: int = option(1, "Context parallel size.", at_least=1, may_change=True)
    ep: int = option(1, "Expert parallel size.", at_least=1, may_change=True)
    max_tokens_per_microbatch: int | None = option(
        None, "Tokens computed in one forward pass. By default, from the free memory.", at_least=1, may_change=True
    )
    share_prefix: bool = option(True, "Compute tokens that samples share only once.", may_change=True)
    recompute: bool = option(
        False, "Compute each layer again in the backward pass, and keep only its input.", may_change=True
    )
    attention: str = option(
        "sdpa",
        "The attention kernel. `flex` needs CUDA: check it with `miles doctor` first.",
        choices=["sdpa", "flex"],
        may_change=True,
    )
    max_logprob_diff: float | None = option(
        None,
        "Raise the alarm when `train/logprob_abs_diff` is above this. By default 0.001 in float32 and 0.1 in bfloat16.",
        above=0,
        may_change=True,
    )
