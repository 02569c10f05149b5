"""Everything that can be decided or refused before a worker starts."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from miles.agents.attempts import Agent
from miles.agents.program import load_program
from miles.algorithms.catalog import Algorithm, algorithm_of, roles_of, scoring_roles
from miles.algorithms.checks import algorithm_problems
from miles.algorithms.datums import Batcher
from miles.algorithms.plugins import check_plugins, load_step, plugin_names, shipped
from miles.chat.codec import Chat
from miles.cluster.placement import Node, Placement
from miles.config.checks import common_problems, training_problems
from miles.config.saving import plain_values
from miles.config.schema import Config
from miles.data import Tokenizer, load_tokenizer
from miles.data.roster import Roster
from miles.data.template import template_date
from miles.engine.launch import EngineSpec, argument_problems, normalized
from miles.engine.request import support_arguments
from miles.environments.gym.source import GymSource
from miles.environments.openenv import OpenEnv, load_openenv
from miles.errors import Problems
from miles.models import ModelSpec, fetch_model, find_model, serving_problems
from miles.models.folder import with_checked_weights
from miles.plan.defaults import resolved, with_epochs_as_steps
from miles.plan.early_start import early_start
from miles.plan.fit import Fit, fit_model, place
from miles.plan.graders import make_graders
from miles.plan.inputs import Prompts, check_sources, read_prompts
from miles.plan.lora import why_merged, with_adapter
from miles.plan.memory import MemoryPlan
from miles.plan.sources import pinned
from miles.plan.teacher import fetch_teacher, find_teacher
from miles.plan.versions import version_problems
from miles.plan.vision import seeing_model, seeing_teacher
from miles.plugins import share_config
from miles.rewards import Grader
from miles.rollout.early import EarlyStart
from miles.rollout.part_filter import part_filter
from miles.rollout.plugins import RolloutPlugins, load_rollout_plugins
from miles.rollout.replay import replay_problems
from miles.rollout.tool_loop import offer_of
from miles.sample import Messages
from miles.sharing.nodes import pool_problems
from miles.trainer import TrainerSpec
from miles.trainer.spec import Roles

_SMALL_MODEL = 10_000_000  # Below this, threads spend longer waiting for each other than working.


@dataclass(frozen=True)
class Plan:
    """A run, checked and ready to start: its config with every default resolved, its inputs, and how it fits."""

    config: Config
    model: ModelSpec
    tokenizer: Tokenizer
    prompts: Prompts
    grader: Grader
    plugins: RolloutPlugins
    fit: Fit
    teacher: ModelSpec | None = None
    agent: Agent | None = None
    chat: Chat | None = None
    trains: bool = True
    openenv: OpenEnv | None = None

    @property
    def placement(self) -> Placement:
        return self.fit.placement

    @property
    def memory(self) -> MemoryPlan:
        return self.fit.memory

    @property
    def algorithm(self) -> Algorithm:
        return algorithm_of(self.config.algorithm)

    @property
    def plugin_names(self) -> dict[str, str]:
        """The plug-ins that decide what is learned, by config key."""
        return self.grader.plugins | self.plugins.names | plugin_names(self.config.algorithm)

    async def try_environment(self) -> Messages | None:
        """What the model would read first, if an OpenEnv server has room. Raises ConfigError if it cannot be played."""
        played = [] if self.algorithm.supervised else [self.prompts.training]
        played += [each.prompts for each in self.prompts.evaluation if not each.by_loss]
        prompts = next(filter(None, played), None)
        return await self.openenv.try_server(prompts.sample(0)) if self.openenv and prompts else None

    def fetch_weights(self) -> None:
        """Apart from planning, so that a mistake costs no download."""
        fetch_model(self.config.model.path or "", self.config.model.revision)
        with_checked_weights(self.model)
        if self.teacher:
            fetch_teacher(self.config.algorithm, self.teacher)

    @property
    def engine_spec(self) -> EngineSpec:
        return _engine_spec(self.config, self.model, self.fit)

    @property
    def roles(self) -> Roles:
        if not self.trains:
            return scoring_roles()
        return roles_of(self.config.algorithm, self.teacher, self.config.optim.critic_lr)

    @property
    def early_start(self) -> EarlyStart | None:
        return early_start(self.config, self.fit, self.plugins)

    @property
    def batcher(self) -> Batcher:
        temperature = 1.0 if self.algorithm.supervised else self.config.rollout.temperature
        return Batcher(self.algorithm, self.model, temperature, self.config.rollout.max_new_tokens)

    def trainer_spec(self, scratch: Path) -> TrainerSpec:
        config, algorithm = self.config, self.config.algorithm
        if config.cluster.address:
            algorithm = shipped(algorithm, scratch / "plugins")
        return TrainerSpec(
            model=self.model,
            dtype=config.model.dtype or "",
            device=config.run.device,
            trainer=replace(
                config.trainer, max_tokens_per_microbatch=self.memory.microbatch_tokens, **asdict(self.fit.layout)
            ),
            optim=config.optim,
            roles=self.roles,
            load_step=functools.partial(load_step, algorithm),
            temperature=self.batcher.temperature,
            seed=config.run.seed,
            total_steps=config.run.steps,
            scratch=scratch,
        )

    @functools.cached_property
    def threads(self) -> int:
        """For each worker: a node's cores, divided among those that compute at the same time, a pool's included."""
        placement = self.placement
        engines = {device for devices in placement.engines for device in devices}
        together = [placement.devices] if self.config.rollout.mode == "async" else [placement.trainer, engines]
        shares = [
            node.host.cores // max(1, node.pooled, sum(device.node == number for device in devices))
            for number, node in enumerate(placement.nodes)
            for devices in together
        ]
        return 1 if self.model.num_parameters < _SMALL_MODEL else max(1, min(shares))


def make_plan(
    config: Config,
    nodes: Sequence[Node] | None,
    problems: Problems,
    *,
    training: bool = True,
    held_out: Roster | None = None,
    fit: Fit | None = None,
) -> Plan:
    """Raises one ConfigError with `problems` and all that it finds itself. Without `training`, it only evaluates.

    `held_out` are the prompts that the run has held out so far. On a shared base, `fit` comes in place of nodes.
    """
    config = resolved(config, training)
    share_config(plain_values(config))  # A plug-in may read it as it is imported.
    problems.add(*common_problems(config), *pool_problems(config), *version_problems(config.cluster.backend == "ray"))
    if training:
        problems.add(*training_problems(config), *algorithm_problems(config))
        check_plugins(config.algorithm, problems)
    grader = model = tokenizer = teacher = None
    with problems.collect():
        grader = make_graders(config, training)
    plugins = load_rollout_plugins(config.rollout, problems)
    if training and grader and config.rollout.filter_part and not algorithm_of(config.algorithm).supervised:
        with problems.collect():
            plugins.keep = part_filter(config.rollout.filter_part, config, grader.known_parts())
    program = load_program(config, problems)
    if openenv := load_openenv(config, problems):
        plugins.episode, plugins.names = openenv.play, plugins.names | openenv.plugins
    gym = GymSource(config.reward.timeout_s)
    check_sources(config, training, gym.stream, problems)
    if config.model.path:
        with problems.collect():
            model, revision = find_model(config.model.path, config.model.revision)
            config, tokenizer = config.updated({"model.revision": revision}), load_tokenizer(model.folder)
            model = seeing_model(with_adapter(model, config), config, tokenizer)
            if training and config.algorithm.teacher:
                teacher, revision = find_teacher(config.algorithm, model, tokenizer)
                teacher = seeing_teacher(teacher, model)
                config = config.updated({"algorithm.teacher_revision": revision})
    if nodes:
        with problems.collect():
            problems.add(*placement_problems(config, model, place(config, nodes, training)))
        with problems.collect():
            fit = fit_model(config, model, teacher, nodes, training) if model else None
    if model and fit:
        problems.add(*argument_problems(_engine_spec(config, model, fit)))
    if model and tokenizer is not None:
        with problems.collect(), gym:
            config = config.updated({"data.template_date": template_date(config.data, tokenizer)})
            context = fit.memory.context if fit else model.context_length
            config = pinned(config, training)
            chat = _chat(config, tokenizer, model)
            offer = offer_of(plugins.tools, chat) if plugins.tools else None
            prompts = read_prompts(
                config, model, tokenizer, grader, program, context, training, held_out, offer, gym.stream
            )
    problems.raise_any()
    assert model and grader and fit
    if prompts.training:
        config = with_epochs_as_steps(config, len(prompts.training))
    if training and config.run.replay_from:
        problems.add(*replay_problems(config.run.replay_from, config.run.steps, config.algorithm.replay_routing))
        problems.raise_any()
    # Plug-ins see the sizes that were chosen. The saved config lacks them, so that a resume chooses again.
    share_config(plain_values(config.updated(fit.chosen)))
    agent = Agent(program, config, tokenizer, model.tower) if program else None
    return Plan(config, model, tokenizer, prompts, grader, plugins, fit, teacher, agent, chat, training, openenv)


def _chat(config: Config, tokenizer: Tokenizer, model: ModelSpec) -> Chat | None:
    data = config.data
    if not data.apply_chat_template:
        return None
    return Chat(tokenizer, data.chat_template_args, normalized(config.engine.args), data.template_date, model.tower)


def placement_problems(config: Config, model: ModelSpec | None, placement: Placement) -> Iterator[str]:
    """Those that no layout would mend."""
    ranks = len(placement.trainer)
    if model and placement.engines:
        yield from serving_problems(model)
    if model and ranks and config.algorithm.replay_routing and not model.experts:
        yield "algorithm.replay_routing=true needs a model with experts. Remove it."
    if ranks > 1 and config.cluster.backend == "in_process":
        yield f"cluster.backend=in_process runs one trainer rank, not {ranks}. Set placement.trainer_devices=1."
    for host in (node.host for node in placement.nodes):
        if lacking := host.lacks_to_generate if placement.engines else host.lacks_to_train:
            yield f"{host.name} lacks what GPU kernels need: {lacking}. Install that, or use run.device=cpu."


def _engine_spec(config: Config, model: ModelSpec, fit: Fit) -> EngineSpec:
    memory = fit.memory
    is_merged = model.adapter and why_merged(model, config, memory.offload.engine_weights)
    return EngineSpec(
        model=replace(model, adapter=None) if is_merged else model,
        dtype=config.model.dtype or "",
        device=config.run.device,
        tp=fit.placement.engine_tp,
        context=memory.context,
        cache_tokens=memory.cache_tokens,
        max_running=memory.max_running,
        timeout_s=config.engine.timeout_s,
        releases_memory=memory.offload.cache,
        args=support_arguments(config.rollout.top_k) | config.engine.args,
        returns_routing=config.algorithm.replay_routing,
        state_slots=memory.state_slots,
        adapter_slots=fit.adapter_slots,
    )
