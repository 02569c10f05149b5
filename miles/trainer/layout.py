"""How a model is divided among ranks, and which divisions are possible."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from miles.config.training import TrainerConfig
from miles.models import ModelSpec


@dataclass(frozen=True)
class Layout:
    """How a model is divided among ranks: the keys of `trainer` that the plan chooses where the user has not."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    recompute: bool = False

    @classmethod
    def of(cls, trainer: TrainerConfig) -> "Layout":
        """With the least for each key that is not set."""
        return cls(trainer.tp or 1, trainer.pp or 1, trainer.cp or 1, trainer.ep or 1, bool(trainer.recompute))

    @property
    def unit(self) -> int:
        """The trainer's devices must be a multiple of this."""
        return self.tp * self.pp * math.lcm(self.cp, self.ep)


def data_parallel_size(layout: Layout, world_size: int) -> int:
    return world_size // (layout.tp * layout.pp * layout.cp)


def data_parallel_rank(layout: Layout, world_size: int, rank: int) -> int:
    """Megatron numbers ranks with TP varying fastest, then CP, DP and PP."""
    return rank // (layout.tp * layout.cp) % data_parallel_size(layout, world_size)


def stage_layers(num_layers: int, pp: int) -> list[range]:
    """The layers of each pipeline stage. The last stage has the LM head, so spare layers go to the first ones."""
    each, spare = divmod(num_layers, pp)
    starts = [stage * each + min(stage, spare) for stage in range(pp + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


def layout_for(model: ModelSpec, layout: Layout) -> Layout:
    """The policy's layout for another model, which may have no experts to divide."""
    return layout if model.experts else replace(layout, ep=1)


def layout_problems(model: ModelSpec, layout: Layout, world_size: int) -> list[str]:
    tp, pp, cp, ep = layout.tp, layout.pp, layout.cp, layout.ep
    problems = []
    split = [each for part in model.parts for each in part.split_sizes()]
    if undivided := [f"{size} {what}" for size, what in split if size % tp]:
        works = _divisors(size for size, _ in split)
        problems.append(f"trainer.tp={tp} does not divide the model's {undivided[0]}. Use {works}.")
    by_heads = [each for layer in model.layer_counts for each in layer.mixer.context_split_sizes()]
    if not problems and (undivided := [f"{size} {what}" for size, what in by_heads if size % (tp * cp)]):
        problems.append(
            f"trainer.tp={tp} x trainer.cp={cp} does not divide the model's {undivided[0]}. A recurrence needs whole "
            f"sequences, so both divide its heads. Make the product {_divisors(size for size, _ in by_heads)}."
        )
    if pp > model.num_layers:
        problems.append(
            f"trainer.pp={pp} is more than the model's {model.num_layers} layers. Use 1 to {model.num_layers}."
        )
    elif (adapter := model.adapter) and not all(
        any(adapter.modules[stage.start : stage.stop]) for stage in stage_layers(model.num_layers, pp)
    ):
        problems.append(f"trainer.pp={pp} leaves a stage with no module of the adapter. Lower it.")
    elif model.tower and (deep := len(model.tower.deep_blocks)) > len(stage_layers(model.num_layers, pp)[0]):
        problems.append(f"trainer.pp={pp} parts the tower from the {deep} layers that it adds to. Lower it.")
    counts = [each.count for each in model.experts]
    if ep > 1 and not counts:
        problems.append(f"trainer.ep={ep} needs a model with experts. Use 1.")
    elif uneven := [count for count in counts if count % ep]:
        problems.append(f"trainer.ep={ep} does not divide the model's {uneven[0]} experts. Use {_divisors(counts)}.")
    for key, size in {"cp": cp, "ep": ep}.items():
        if world_size % (tp * pp * size):
            problems.append(
                f"trainer.tp={tp} x trainer.pp={pp} x trainer.{key}={size} does not divide the trainer's {world_size} "
                f"devices. Make the product {_divisors([world_size])}, "
                f"or placement.trainer_devices a multiple of {tp * pp * size}."
            )
            break
    return problems


def _divisors(sizes: Iterable[int]) -> str:
    sizes = list(sizes)
    *others, last = (str(n) for n in range(1, min(sizes) + 1) if not any(size % n for size in sizes))
    return f"{', '.join(others)} or {last}" if others else last
