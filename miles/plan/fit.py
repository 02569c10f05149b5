"""Fits a model onto devices: checks the user's layout, chooses what they left open, and says what would fit."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from miles.algorithms.catalog import algorithm_of, roles_of, scoring_roles
from miles.cluster.placement import Node, Placement, plan_placement
from miles.config.schema import Config
from miles.devices.cards import Card, find_card
from miles.devices.host import AMPLE_BYTES
from miles.errors import ConfigError, Problems
from miles.models import ModelSpec
from miles.plan.memory import Company, DoesNotFit, MemoryPlan, plan_memory
from miles.plan.timing import generation_seconds, switch_seconds, training_seconds
from miles.plan.validation import evaluates_loss, evaluates_replies
from miles.trainer import Layout, TrainerMemory, estimate_memory, layout_problems
from miles.trainer.layout import layout_for

# The estimate leaves out much that dividing a model costs, so each doubling has to gain a share of the time, and some
# seconds. Stages of a pipeline, and context-parallel ranks, also wait on each other's unequal parts.
_TP_DOUBLING, _OTHER_DOUBLING, _DOUBLING_S = 1.05, 1.15, 0.5
_COMPARED = 8  # Layouts that fit, for each size of engine. The one that trains fastest may have to offload more.
_MOST_STAGES = _MOST_CONTEXT_RANKS = 16
_TRAINER_KEYS = {f"trainer.{name}": name for name in asdict(Layout())}


@dataclass(frozen=True)
class Fit:
    """A layout on its devices. The seconds are estimates for one step, and only good for ranking if `card` is None."""

    layout: Layout
    placement: Placement
    memory: MemoryPlan
    card: Card | None
    training_s: float
    generation_s: float
    switch_s: float
    chosen: dict[str, int]  # The keys that the user left open.
    adapter_slots: int = 0  # If jobs share the base, how many at a time.


def layout_keys(config: Config) -> dict[str, int | None]:
    """The user's values. None leaves a key to the plan."""
    return {key: getattr(config.trainer, name) for key, name in _TRAINER_KEYS.items()} | {"engine.tp": config.engine.tp}


def _values(layout: Layout, placement: Placement) -> dict[str, int]:
    return {key: getattr(layout, name) for key, name in _TRAINER_KEYS.items()} | {"engine.tp": placement.engine_tp}


def as_overrides(keys: Mapping[str, object]) -> str:
    return " ".join(f"{key}={'null' if value is None else str(value).lower()}" for key, value in keys.items())


def place(config: Config, nodes: Sequence[Node], training: bool) -> Placement:
    """With the least for each key that is not set."""
    unit = Layout.of(config.trainer).unit if training or evaluates_loss(config) else 0
    return _place(config, nodes, unit, config.engine.tp or 1)


def fit_model(
    config: Config, model: ModelSpec, teacher: ModelSpec | None, nodes: Sequence[Node], training: bool
) -> Fit:
    """The fastest, by the estimate, of the layouts that fit and that keep the user's values."""
    try:
        return _Search(config, model, teacher, nodes, training).fastest()
    except ConfigError as error:
        ways = advice(config, model, teacher, nodes, training)
        if not ways and isinstance(error, DoesNotFit):
            ways = [f"No layout fits. Try {', '.join(_other_ways(config))}."]
        raise ConfigError(*error.problems, *ways) from None


def fit_company(company: Company, model: ModelSpec, teacher: ModelSpec | None, nodes: Sequence[Node]) -> Fit:
    """`model` has the largest of their adapters. The first config speaks for all on the layout."""
    return replace(
        _Search(company.configs[0], model, teacher, nodes, True, company).fastest(), adapter_slots=company.slots
    )


def advice(
    config: Config, model: ModelSpec, teacher: ModelSpec | None, nodes: Sequence[Node], training: bool
) -> list[str]:
    """The overrides that would fit, if any would."""
    if nodes[0].host.device_bytes >= AMPLE_BYTES:
        return ["Leave the parallel sizes out, and the job will choose ones that fit its GPUs."]
    for changes in _changes_to_try(config, sum(node.devices or 0 for node in nodes)):
        trial = config.updated(dict.fromkeys(layout_keys(config)) | changes)
        with suppress(ConfigError):
            found = _Search(trial, model, teacher, nodes, training).fastest().chosen
            return [f"These values would fit: {as_overrides(found | changes)}"]
    return []


def _changes_to_try(config: Config, devices: int) -> Iterator[dict[str, object]]:
    """Besides opening the layout, the mildest first. Each keeps those before it."""
    counts, on_gpu = config.placement, config.run.device == "cuda"
    steps: list[dict[str, object]] = [{}] * any(value is not None for value in layout_keys(config).values())
    steps += [{"placement.offload": "auto"}] * (counts.offload == "never")
    if on_gpu and not config.pool.is_used:
        trainer = devices - max(1, devices // 4) if counts.mode == "split" else None
        if (counts.trainer_devices, counts.rollout_devices) != (trainer, None):
            unset = {"placement.rollout_devices": None} if counts.rollout_devices else {}
            steps.append({"placement.trainer_devices": trainer, **unset})
    steps += [{"optim.cpu_offload": True}] * (on_gpu and not config.optim.cpu_offload)
    return itertools.accumulate(steps, operator.or_)


def _other_ways(config: Config) -> list[str]:
    on_gpu = config.run.device == "cuda"
    ways = {
        "a lower pool.jobs_per_device": on_gpu and config.pool.is_used and config.pool.jobs_per_device > 1,
        "a lower trainer.max_tokens_per_microbatch": config.trainer.max_tokens_per_microbatch,
        "a lower rollout.max_new_tokens or data.max_prompt_tokens": True,
        "more GPUs": on_gpu,
        "a smaller model.path": True,
    }
    return [way for way, helps in ways.items() if helps]


def _place(config: Config, nodes: Sequence[Node], trainer_unit: int, engine_tp: int) -> Placement:
    has_samples = algorithm_of(config.algorithm).supervised or config.run.replay_from
    generates = not (trainer_unit and has_samples) or evaluates_replies(config)
    return plan_placement(config.placement, engine_tp, trainer_unit, nodes, has_engines=generates)


class _Search:
    """A search through the layouts that keep the user's values.

    It starts from the least one, whose mistakes are the user's. The others must use all of its devices.
    """

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        teacher: ModelSpec | None,
        nodes: Sequence[Node],
        training: bool,
        company: Company | None = None,
    ) -> None:
        self._company, self._training = company, training
        self._config, self._model, self._teacher, self._nodes = config, model, teacher, nodes
        self._least, self._card = place(config, nodes, training), find_card(nodes[0].host.gpu_name) or Card("", 0)
        self._node_size = max(node.devices or 1 for node in nodes)
        self._ranks, self._on_gpu = len(self._least.trainer), config.run.device == "cuda"
        problems = Problems()
        problems.add(*self._engine_problems(self._least.engine_tp), *self._trainer_problems(Layout.of(config.trainer)))
        problems.raise_any()

    def fastest(self) -> Fit:
        """Of those with room for the longest sample that the config allows, if there are any."""
        layouts = [(layout, self._trainer_memory(layout)) for layout in self._layouts()]
        if self._on_gpu:  # Most are hopeless, which spares the full check.
            tokens, room = self._config.rollout.max_new_tokens, self._nodes[0].host.device_bytes
            needs = [trainer.state + trainer.activations(tokens) for _, trainer in layouts]
            layouts = [each for each, need in zip(layouts, needs, strict=True) if need <= max(room, min(needs))]
        layouts.sort(key=lambda each: self._training_cost(*each))
        misses: list[DoesNotFit] = []
        for for_the_longest in True, False:
            fits: list[Fit] = []
            for placement in self._placements():
                if fits and placement.engine_tp > self._node_size:  # An engine spans nodes only if it must.
                    break
                fitting = self._fitting(placement, layouts, for_the_longest, misses)
                fits += itertools.islice(fitting, _COMPARED if self._on_gpu else 1)
            if fits:
                return min(fits, key=_cost)
        raise min(misses, key=lambda miss: miss.lacking)

    def _fitting(
        self,
        placement: Placement,
        layouts: Sequence[tuple[Layout, TrainerMemory]],
        for_the_longest: bool,
        misses: list[DoesNotFit],
    ) -> Iterator[Fit]:
        config, model, card = self._config, self._model, self._card
        for layout, trainer in layouts:
            try:
                memory = plan_memory(config, model, placement, layout, trainer, for_the_longest, self._company)
            except DoesNotFit as miss:
                misses.append(miss)
                continue
            values = _values(layout, placement)
            yield Fit(
                layout=layout,
                placement=placement,
                memory=memory,
                card=card if card.name else None,
                training_s=training_seconds(config, model, card, placement, layout, trainer, memory.microbatch_tokens),
                generation_s=generation_seconds(config, model, card, placement, memory),
                switch_s=switch_seconds(memory, trainer),
                chosen={key: values[key] for key, given in layout_keys(config).items() if given is None},
            )

    def _layouts(self) -> Iterator[Layout]:
        given, ranks = self._config.trainer, max(1, self._ranks)

        def sizes(value: int | None, most: int) -> list[int]:
            """On a CPU, more ranks would only divide the same cores and memory."""
            return [value] if value else [n for n in range(1, 1 + (most if self._on_gpu else 1)) if ranks % n == 0]

        choices = itertools.product(
            sizes(given.tp, self._node_size),
            sizes(given.pp, _MOST_STAGES),
            sizes(given.cp, _MOST_CONTEXT_RANKS),
            sizes(given.ep, min((each.count for each in self._model.experts), default=1)),
            [False, True] if given.recompute is None else [given.recompute],
        )
        return (layout for layout in itertools.starmap(Layout, choices) if not any(self._trainer_problems(layout)))

    def _placements(self) -> Iterator[Placement]:
        """One for each size of engine that leaves the trainer its ranks, and no device idle."""
        least = self._least
        yield least
        if self._on_gpu and least.engines and not self._config.engine.tp:
            counts = replace(self._config.placement, trainer_devices=self._ranks, rollout_devices=len(least.engines))
            for tp in range(2, len(least.engines) + 1):
                if len(least.engines) % tp == 0 and _engine_can_split(self._model, tp):
                    with suppress(ConfigError):
                        yield plan_placement(counts, tp, min(1, self._ranks), self._nodes)

    def _training_cost(self, layout: Layout, trainer: TrainerMemory) -> float:
        """With micro-batches of one longest reply, since their real size is not known yet."""
        config, card = self._config, self._card
        tokens = max(config.rollout.max_new_tokens, 4096)
        seconds = training_seconds(config, self._model, card, self._least, layout, trainer, tokens)
        return _handicapped(seconds, layout.tp, layout.pp * layout.cp)

    def _trainer_memory(self, layout: Layout) -> TrainerMemory:
        config = self._config
        if not self._ranks:
            return TrainerMemory()
        roles = roles_of(config.algorithm, self._teacher) if self._training else scoring_roles()
        if company := self._company:  # Any slot may have any job's.
            for each in company.configs:
                roles |= roles_of(each.algorithm, self._teacher)
            roles = {f"{name} {slot}": role for name, role in roles.items() for slot in range(company.slots)}
        settings = config.optim, roles, config.model.dtype or "", config.run.device
        return estimate_memory(self._model, layout, *settings, self._ranks)

    def _trainer_problems(self, layout: Layout) -> list[str]:
        if not self._ranks:
            return []
        if (problems := layout_problems(self._model, layout, self._ranks)) or not self._teacher:
            return problems
        found = layout_problems(self._teacher, layout_for(self._teacher, layout), self._ranks)
        return [f"For algorithm.teacher, which has the same layout: {problem}" for problem in found]

    def _engine_problems(self, tp: int) -> Iterator[str]:
        if not _engine_can_split(self._model, tp):
            sizes = [n for n in range(1, self._model.hidden_size + 1) if _engine_can_split(self._model, n)]
            yield f"engine.tp={tp} does not divide the model's heads, MLP or vocabulary. Use one of {sizes}."


def _handicapped(seconds: float, tp: int, others: int) -> float:
    share = _TP_DOUBLING ** math.log2(tp) * _OTHER_DOUBLING ** math.log2(others)
    return seconds * share + _DOUBLING_S * math.log2(tp * others)


def _cost(fit: Fit) -> float:
    training = _handicapped(fit.training_s, fit.layout.tp, fit.layout.pp * fit.layout.cp)
    return training + _handicapped(fit.generation_s, 1, fit.placement.engine_tp) + fit.switch_s


def _engine_can_split(model: ModelSpec, tp: int) -> bool:
    """SGLang pads the vocabulary to a multiple of 64."""
    return math.ceil(model.vocab_size / 64) * 64 % tp == 0 and all(part.engine_can_split(tp) for part in model.parts)
