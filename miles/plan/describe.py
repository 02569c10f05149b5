"""A plan in words."""

import json
import shlex
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path

from miles.agents.attempts import as_input
from miles.agents.stand_in import PYTHON_BIN
from miles.algorithms.catalog import algorithm_of, has_reference
from miles.config.schema import Config
from miles.data import PromptSet
from miles.devices.host import AMPLE_BYTES
from miles.errors import ConfigError
from miles.models import ModelSpec
from miles.plan.early_start import describe_start
from miles.plan.fit import Fit, as_overrides
from miles.plan.hardware import Hardware, HardwarePlan
from miles.plan.lora import why_merged
from miles.plan.plan import Plan
from miles.plan.tokens import typical_prompt
from miles.rewards.by_source import for_set, for_source
from miles.rewards.grader import Grader, NoReward
from miles.rollout.batches import group_of
from miles.sample import Sample, Status
from miles.tracking.console import size
from miles.trainer import checkpoint_bytes
from miles.trainer.layout import data_parallel_size
from miles.trainer.spec import DTYPE_BYTES
from miles.weights.transports import choose_transport, usable_setting

_SHOWN_CHARACTERS = 2000
_SHOWN_DEVICES = 16


def describe_plan(plan: Plan) -> str:
    sections = {
        "Run": _run(plan),
        **_on_devices(plan),
        "Disk, estimated": _disk(plan),
        **({"Agent": _agent(plan)} if plan.agent else {} if plan.openenv else _first_prompts(plan)),
    }
    return "\n".join(_section(title, list(lines)) for title, lines in sections.items())


def describe_hardware_plan(plan: HardwarePlan, hardware: Hardware) -> str:
    sections = {f"On {hardware}": _workload(plan.config, plan.model), **_on_devices(plan)}
    note = "The prompts, the reward and the hosts were not checked. `miles plan` without --on does that."
    return "\n".join([*(_section(title, list(lines)) for title, lines in sections.items()), note])


def describe_layout(plan: Plan | HardwarePlan) -> str:
    layout, placement = plan.fit.layout, plan.fit.placement
    dp = data_parallel_size(layout, len(placement.trainer))
    return (
        f"{plan.config.placement.mode}: trainer DP {dp} x TP {layout.tp} x PP {layout.pp} x CP {layout.cp}, EP "
        f"{layout.ep}{', recomputing' * layout.recompute}; "
        f"{f'engine TP {placement.engine_tp}' if placement.engines else 'no engine'}"
    )


def _on_devices(plan: Plan | HardwarePlan) -> dict[str, Iterator[str]]:
    time = (
        {"A step's time, estimated": _time(plan.config, plan.model, plan.fit)}
        if plan.config.run.device == "cuda"
        else {}
    )
    return {"Devices": _devices(plan), "Memory, estimated": _memory(plan.fit), **time}


async def describe_environment(plan: Plan) -> str:
    """The first episode, as far as the model's first turn."""
    config, messages = plan.config, await plan.try_environment()
    lines = [f"{each['role']}: {each['content'][:_SHOWN_CHARACTERS]}" for each in messages or ()]
    is_own = isinstance(plan.grader, NoReward)
    reward = f"the {config.openenv.reward} of the steps' rewards" if is_own else "not tried: it needs an episode"
    return "\n".join(
        [_section("First episode", lines or ["not shown: no session is free"]), _section("Reward", [reward])]
    )


async def try_reward(plan: Plan) -> str:
    """Scores the first prompt's label as if it were the reply, and then a reply that should do worse."""
    if isinstance(plan.grader, NoReward):
        return _section("Reward", ["each task's own tests" if plan.agent else "none is needed"])
    async with plan.grader:
        return "\n".join([await _try_on(plan, *trial) for trial in _trials(plan)])


def _trials(plan: Plan) -> Iterator[tuple[str | None, Grader, PromptSet]]:
    """Each training source, and each other reward that an evaluation set has."""
    training = [] if plan.algorithm.supervised or not plan.prompts.training else [(None, plan.prompts.training)]
    tried = set()
    for name, prompts in [
        *training,
        *((each.name, each.prompts) for each in plan.prompts.evaluation if not each.by_loss),
    ]:
        for source, own in prompts.by_source().items():
            grader = for_source(for_set(plan.grader, name), source)
            if not isinstance(grader, NoReward) and (name is None or grader not in tried):
                tried.add(grader)
                yield f"{source} in evaluation" if name and source else source, grader, own


async def _try_on(plan: Plan, source: str | None, grader: Grader, prompts: PromptSet) -> str:
    group = group_of(0, prompts.sample(0), 2)
    label = group.samples[0].label
    for sample, reply in zip(group.samples, [_as_reply(label, grader), "I do not know."], strict=True):
        ids = plan.tokenizer.encode(reply, add_special_tokens=False)
        sample.append_sampled(ids, [0.0] * len(ids), [0] * len(ids))
        sample.response, sample.status = reply, Status.COMPLETED
        sample.messages.append({"role": "assistant", "content": reply})
    await grader.score(group.samples)
    if not group.usable:
        what = f"The reward of {source}" if source else "reward.function"
        raise ConfigError(f"{what} fails on the first prompt. Fix it:\n{group.samples[0].error}")
    lines = [f"{s.response[-100:]!r} -> {_outcome(s)} {s.reward_parts or ''}".rstrip() for s in group.samples]
    lines = [line + _notes(sample) for line, sample in zip(lines, group.samples, strict=True)]
    if (part := plan.config.rollout.filter_part) and not any(part in each.reward_parts for each in group.samples):
        lines.append(f"Neither has rollout.filter_part={part}. The run stops if no reply has that part.")
    return _section(f"Reward{f' of {source}' if source else ''}, tried with the label {label!r:.100}", lines)


def _notes(sample: Sample) -> str:
    return "".join(f"\n  {name}: {text!r:.300}" for name, text in sample.reward_notes.items())


def _outcome(sample: Sample) -> str:
    return f"{sample.reward}, a penalty: {sample.error}" if sample.penalized else str(sample.error or sample.reward)


def _as_reply(label: object, grader: Grader) -> str:
    """To a built-in a list holds several right answers. To any other reward it is one, in JSON."""
    if isinstance(label, list) and label and grader.compares_to_label:
        label = label[0]
    if label is None or isinstance(label, str):
        return label or "Yes."
    return json.dumps(label, ensure_ascii=False)


def _section(title: str, lines: list[str]) -> str:
    return f"{title}\n" + textwrap.indent("\n".join(lines), "  ")


def _workload(config: Config, model: ModelSpec) -> Iterator[str]:
    yield f"{config.model.path}: {model.family}, {model.num_parameters / 1e6:,.1f}M parameters, {config.model.dtype}"
    if tower := model.tower:
        kind, most = "trained" if tower.trained else "frozen", tower.sizing.most_tokens
        yield f"a {kind} vision tower of {tower.num_parameters / 1e6:,.1f}M of those; up to {most:,} tokens an image"
    if adapter := model.adapter:
        trained = f"{model.num_adapter_parameters / 1e6:,.1f}M parameters"
        yield f"frozen, under an adapter of rank {adapter.rank} and alpha {adapter.alpha:g}: {trained}"
    rollout = config.rollout
    steps = f"{'' if config.data.epochs else f'{config.run.steps} '}steps of {rollout.prompts_per_step}"
    if algorithm_of(config.algorithm).supervised:
        yield f"{config.algorithm.name}: {steps} conversations"
    else:
        yield (
            f"{config.algorithm.name}, {rollout.mode}: {steps} "
            f"prompts x {rollout.samples_per_prompt} samples x up to {rollout.max_new_tokens} tokens"
        )


def _run(plan: Plan) -> Iterator[str]:
    config, prompts = plan.config, plan.prompts
    assert prompts.training
    yield from _workload(config, plan.model)
    others = ["a critic"] * plan.algorithm.critic + ["a reference model"] * has_reference(config.algorithm)
    if plan.teacher:
        others.append(f"the teacher {config.algorithm.teacher} ({plan.teacher.num_parameters / 1e6:,.1f}M parameters)")
    if others:
        yield f"the trainer also holds {', '.join(others)}"
    yield f"{len(prompts.training):,} training prompts, and {prompts.training.dropped:,} left out as too long"
    if tokens := prompts.training.images.token_counts():
        yield f"{len(tokens):,} different images, of {sum(tokens) / len(tokens):,.0f} tokens on average"
    yield from _sources(prompts.training)
    for each in prompts.evaluation:
        yield f'{len(each.prompts):,} prompts in the evaluation set "{each.name}"' + ", for its loss" * each.by_loss
    for name, commit in config.data.revisions.items():
        yield f"hf:{name} is pinned to {commit}"


def _sources(prompts: PromptSet) -> Iterator[str]:
    sources, shares = prompts.by_source(), prompts.source_shares()
    for name, own in sources.items() if any(sources) else ():
        dropped = f", and {own.dropped:,} left out" * bool(own.dropped)
        yield f"  {name or 'with no name'}: {len(own):,} prompts{dropped}; {shares[name]:.0%} of those drawn"


def _devices(plan: Plan | HardwarePlan) -> Iterator[str]:
    config, placement = plan.config, plan.fit.placement
    yield describe_layout(plan)
    if plan.fit.chosen:
        yield f"chosen by the plan: {as_overrides(plan.fit.chosen)}"
    reason = None
    if plan.model.adapter and placement.engines:
        reason = why_merged(plan.model, config, plan.fit.memory.offload.engine_weights)
        yield f"the engines get merged weights: {reason}" if reason else "the engines get the adapter alone"
    if isinstance(plan, Plan) and placement.engines and config.placement.mode != "colocate":
        yield describe_start(config, plan.fit, plan.plugins)
    sends_adapter = bool(plan.model.adapter) and not reason
    setting = usable_setting(config.weights, config.model.dtype or "", config.engine.args, sends_adapter)
    devices = placement.devices
    shown = devices if len(devices) <= _SHOWN_DEVICES else [*devices[:2], *devices[-2:]]
    for device in shown:
        if shown is not devices and device == devices[-2]:
            yield f"[{len(devices) - len(shown)} more]"
        users = [f"trainer rank {placement.trainer.index(device)}"] if device in placement.trainer else []
        for index, own in enumerate(placement.engines):
            if device in own:
                sleeps = "sleeps while training" if placement.is_shared(index) else "stays awake"
                transport = choose_transport(setting, placement, index)
                users.append(f"engine {index} ({sleeps}; weights by {transport.name})")
        yield f"{placement.nodes[device.node].address} {config.run.device}:{device.index}  {' + '.join(users)}"


def _memory(fit: Fit) -> Iterator[str]:
    memory, host = fit.memory, fit.placement.nodes[0].host
    yield (
        f"each trainer rank: {size(memory.trainer_bytes)}, {size(memory.activation_bytes)} of activations and "
        f"{size(memory.overhead_bytes)} of overhead; micro-batches of {memory.microbatch_tokens:,} tokens"
    )
    if fit.placement.engines:
        yield (
            f"each engine rank: {size(memory.engine_weight_bytes)}, and "
            f"{size(memory.cache_tokens * memory.cache_bytes_per_token)} "
            f"of cache for {memory.cache_tokens:,} tokens; a sample may have {memory.context:,}"
        )
        if memory.state_slots:
            states = size(memory.state_slots * memory.state_bytes)
            yield f"and {states} of recurrent states, for {memory.max_running} requests at a time"
    yield f"host: {size(memory.host_bytes)} more on each node"
    on_host = [f"{size(host.free_bytes)} on the host"] * (host.free_bytes < AMPLE_BYTES)
    yield f"free: {', '.join(on_host + [f'{size(host.device_bytes)} on each GPU'] * bool(host.gpus))}"
    yield f"offloaded at each switch: {memory.offload}"


def _time(config: Config, model: ModelSpec, fit: Fit) -> Iterator[str]:
    if fit.card is None:
        yield "not known, because the speed of this GPU is not"
        return
    overlap = config.rollout.mode == "async" and config.placement.mode == "split"
    total = max(fit.generation_s, fit.training_s) if overlap else fit.generation_s + fit.training_s
    parts = {"generate": fit.generation_s, "train": fit.training_s, "offload and return": fit.switch_s}
    yield f"about {_seconds(total + fit.switch_s)}: " + ", ".join(
        f"{_seconds(n)} to {verb}" for verb, n in parts.items() if n
    )
    yield (
        f"from the {fit.card.name}'s peak rates, if prompts have {typical_prompt(config, model):,} tokens and every "
        f"reply {config.rollout.max_new_tokens:,}; no GPU has checked this estimate"
    )


def _seconds(value: float) -> str:
    return f"{value:,.0f} s" if value >= 10 else f"{value:.1g} s" if value < 1 else f"{value:.1f} s"


def _disk(plan: Plan) -> Iterator[str]:
    config, dtype = plan.config, plan.config.model.dtype or ""
    each = checkpoint_bytes(plan.model, dtype, plan.roles, bool(config.run.fork_from))
    export = (plan.model.num_adapter_parameters or plan.model.num_parameters) * DTYPE_BYTES[dtype]
    result = "adapter" if plan.model.adapter else "hf"
    most = config.checkpoint.keep + 1 + bool(plan.prompts.evaluation)  # The newest is written before any is removed.
    kept, exported = (
        config.run.steps // every if every else 0
        for every in (config.checkpoint.keep_every, config.checkpoint.export_every)
    )
    folder = Path(config.run.dir or "runs").expanduser().absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    yield (
        f"{size(each)} for each checkpoint and {size(export)} for {result}/: at most "
        f"{size((most + kept) * each + (1 + exported) * export)}, with {size(free)} free"
    )


def _agent(plan: Plan) -> Iterator[str]:
    assert plan.agent and plan.prompts.training
    config, program, sample = plan.config.agent, plan.agent.program, plan.prompts.training.sample(0)
    setting = program.setting(sample.metadata)
    yield shlex.join(setting.command.words)
    where = " ".join(filter(None, [config.sandbox, setting.image or setting.build]))
    is_open = config.network or config.sandbox == "none"
    yield f"sandbox: {where}, with {'the network' if is_open else 'no network but the gateway'}"
    if config.sandbox != "none":
        for source, target, is_writable in program.spec(setting, "", "", "").mounts:
            if target != PYTHON_BIN:
                yield f"{'writes' if is_writable else 'reads'} {source}{f' as {target}' * (target != source)}"
    yield f"first input: {as_input(sample.prompt, sample.images)[:_SHOWN_CHARACTERS]!r}"


def _first_prompts(plan: Plan) -> dict[str, Iterator[str]]:
    assert plan.prompts.training
    sources = plan.prompts.training.by_source()
    return {f"First prompt{f' of {name}' if name else ''}": _prompt(plan, own) for name, own in sources.items()}


def _prompt(plan: Plan, prompts: PromptSet) -> Iterator[str]:
    text = prompts.render(0)
    half = _SHOWN_CHARACTERS // 2
    yield (text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}").rstrip("\n")
    sample = prompts.sample(0)
    scored = f", of which {sum(sample.loss_mask):,} are learned" if plan.algorithm.supervised else ""
    yield f"({len(sample.prompt_ids) + len(sample.response_ids):,} tokens{scored})"
