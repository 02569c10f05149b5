"""Plans for GPUs that are described and not at hand, from the model's config.json alone."""

import re
from dataclasses import dataclass

from miles.algorithms.catalog import algorithm_of
from miles.algorithms.checks import algorithm_problems
from miles.cluster.placement import Node
from miles.config.checks import common_problems, training_problems
from miles.config.schema import Config
from miles.devices.cards import CARDS, Card, find_card, is_only_a_card
from miles.devices.host import AMPLE_BYTES, Host
from miles.engine.launch import reserved_argument_problems
from miles.errors import ConfigError, Problems
from miles.models import ModelSpec, find_shape
from miles.models.vision.reading import with_tower
from miles.plan.defaults import resolved
from miles.plan.fit import Fit, advice, fit_model, place
from miles.plan.inputs import prompt_room
from miles.plan.lora import with_adapter
from miles.plan.plan import placement_problems
from miles.plan.teacher import about_the_teacher
from miles.sharing.nodes import pool_problems, pooled

_DRIVER_BYTES = 600 << 20  # Of an idle GPU.
_MOST_GPUS = 4096
_KINDS = f"{', '.join(card.name for card in CARDS)}, or a size such as 48GiB"


@dataclass(frozen=True)
class Hardware:
    """Equal nodes, with ample host memory. With no `card`, the GPUs' memory is ample too."""

    node_count: int
    gpus_per_node: int
    card: Card | None

    def __str__(self) -> str:
        kind = self.card and (self.card.name or f"{self.card.memory_bytes / 2**30:g}GiB")
        return f"{f'{self.node_count}x' * (self.node_count > 1)}{self.gpus_per_node}x{kind or 'GPU'}"

    @property
    def nodes(self) -> list[Node]:
        free, name = (self.card.memory_bytes - _DRIVER_BYTES, self.card.name) if self.card else (AMPLE_BYTES, "")
        host = Host("node", 1, AMPLE_BYTES, AMPLE_BYTES, self.gpus_per_node, free, name)
        return [Node(str(n), f"node-{n}", host, self.gpus_per_node) for n in range(self.node_count)]


@dataclass(frozen=True)
class HardwarePlan:
    """The part of a plan that needs no prompt, plug-in or weight."""

    config: Config
    model: ModelSpec
    fit: Fit


def read_hardware(text: str) -> Hardware:
    """`H100`, `8xH100` or `4x8xH100`."""
    found = re.fullmatch(r"\s*(?:(?:(\d+) *[x*\xd7] *)?(\d+) *[x*\xd7])?(.*)", text, re.IGNORECASE | re.DOTALL)
    assert found
    nodes, gpus = int(found[1] or 1), int(found[2] or 1)
    if not 0 < nodes * gpus <= _MOST_GPUS:
        raise ConfigError(f"--on {text} has {nodes * gpus} GPUs. Give 1 to {_MOST_GPUS}.")
    if found[1] is None and gpus > 8:
        raise ConfigError(f"--on {text} does not say how many nodes. Write them first, as in 2x8xH100 or 1x16xH100.")
    return Hardware(nodes, gpus, read_card(f"--on {text}", found[3]))


def read_card(where: str, text: str) -> Card:
    if (card := find_card(text)) is None:
        raise ConfigError(f'{where}: the GPU "{text.strip()}" is not known. Use one of {_KINDS}.')
    if not is_only_a_card(text, card):
        raise ConfigError(f"{where} is not clear. Name one kind of GPU, and in --on put counts first, as in 2x8xH100.")
    return card


def plan_on(hardware: Hardware, config: Config, problems: Problems) -> HardwarePlan:
    """Raises one ConfigError with `problems` and all that it finds itself. Reads no prompt, plug-in or weight."""
    there = {"run.device": "cuda", "cluster.nodes": hardware.node_count, "cluster.address": "head:0"}
    config = resolved(config.updated(there | {"cluster.backend": "ray", "run.env": []}))  # Those are set where it runs.
    problems.add(*common_problems(config), *training_problems(config))
    model = teacher = fit = None
    with problems.collect():
        model = find_shape(config.model.path, config.model.revision) if config.model.path else None
        model = model and with_adapter(model, config)
        model = model and with_tower(model, config.model.vision, config.data.max_image_pixels, from_shape=True)
        with about_the_teacher():
            name, revision = config.algorithm.teacher, config.algorithm.teacher_revision
            teacher = find_shape(name, revision) if name else None
    with problems.collect():
        fit = check_on(hardware, config, model, teacher)
    problems.raise_any()
    assert model and fit
    return HardwarePlan(config, model, fit)


def check_on(hardware: Hardware, config: Config, model: ModelSpec | None, teacher: ModelSpec | None) -> Fit | None:
    """What the config and the model's shape can show. Without a model, only that the layout divides the GPUs."""
    problems, fit, counts = Problems(), None, config.placement
    problems.add(*algorithm_problems(config), *pool_problems(config), *reserved_argument_problems(config.engine.args))
    nodes = pooled(hardware.nodes, config.pool.devices) if config.pool.is_used else hardware.nodes
    with problems.collect():
        least, gpus = place(config, nodes, training=True), sum(node.devices or 0 for node in nodes)
        problems.add(*placement_problems(config, model, least))
        if len(least.devices) < gpus and not (counts.trainer_devices or counts.rollout_devices):
            problems.add(
                f"The parallel sizes of `trainer` and engine.tp use only {len(least.devices)} of the {gpus} GPUs. "
                "Make them divide that number, leave them to the plan, or set placement.trainer_devices.",
                *(advice(config, model, teacher, nodes, training=True) if model else []),
            )
    with problems.collect():
        fit = fit_model(config, model, teacher, nodes, training=True) if model else None
        if fit and not algorithm_of(config.algorithm).supervised:
            prompt_room(config, "rollout.max_new_tokens", config.rollout.max_new_tokens, fit.memory.context, False)
    problems.raise_any()
    return fit
