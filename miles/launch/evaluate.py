"""Evaluates a model on its own, with engines. Only a loss takes the trainer."""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from miles.cluster.signals import run_to_end
from miles.config.training import LoraConfig
from miles.engine.engine import Engine
from miles.errors import ConfigError
from miles.files import explaining_disk_errors
from miles.job.bracket import Devices
from miles.job.evaluation import score_replies
from miles.job.parts import holding_devices, make_pool, make_sampler, running_agent
from miles.job.validation import measure_losses
from miles.job.workers import OwnWorkers
from miles.launch.eval_folder import EvalFolder
from miles.launch.planning import planned
from miles.launch.request import Request, read_request
from miles.models import read_model_spec
from miles.plan.plan import Plan
from miles.resume.identity import weights_digest
from miles.rollout.sampler import Sampler
from miles.rundir.directory import RunDirectory
from miles.rundir.export import export
from miles.rundir.journal import Journal
from miles.rundir.state import TRAINER_FOLDER, find_checkpoint, read_state
from miles.sharing.lease import make_lease
from miles.tracking.stopwatch import Stopwatch
from miles.weights.delivery import Delivery
from miles.weights.transports.disk import load_folder
from miles.weights.weight_set import WeightSet

log = logging.getLogger(__name__)


def evaluate_model(source: str | None, overrides: Sequence[str]) -> dict[str, float]:
    """`source` is a recipe, or the folder of a model, a run or a checkpoint."""
    log.info("Checking the config, the model and the data")
    with tempfile.TemporaryDirectory(prefix=".miles-eval-", dir=".") as scratch:
        folder = Path(scratch).absolute()
        return run_to_end(_evaluate(_find_subject(source, overrides, folder), folder))


@dataclass(frozen=True)
class _Subject:
    """What is scored: the request's model, which is `version` of `run` if it comes from one."""

    request: Request
    run: RunDirectory | None = None
    version: int = 0
    checkpoint: Path | None = None


def _find_subject(source: str | None, overrides: Sequence[str], scratch: Path) -> _Subject:
    is_folder = source and Path(source).expanduser().is_dir()
    request = read_request(None if is_folder else source, overrides)
    named = {override.partition("=")[0].lstrip("+") for override in overrides}
    folder = source if is_folder else request.config.run.dir if "run.dir" in named else None
    if folder and "model.path" in named:
        raise ConfigError(f"model.path and {folder} each name a model to score. Give one of them.")
    if not (folder := folder or _if_checkpoint(request.config.model.path)):
        return _Subject(request)
    if (Path(folder).expanduser() / "config.json").exists():
        return _Subject(read_request({"model": {"path": folder}}, overrides))
    checkpoint = find_checkpoint(folder, "miles eval")
    state, run = read_state(checkpoint), RunDirectory(checkpoint.parent.parent)
    if is_folder:  # Its layout was for training, perhaps on another machine.
        saved = state["config"]
        values = {name: keys for name, keys in saved.items() if name not in ("placement", "cluster", "pool", "trainer")}
        values["run"] = {key: saved["run"][key] for key in ("seed", "plugin_args")}
        values["engine"].pop("tp")
        request = read_request(run.relocated(values), overrides)
    request.problems.raise_any()
    model = run.result
    is_whole = model.name == "hf" and run.facts.get("hf_step") == state["step"]
    if not is_whole or run.facts.get("hf_digest") != weights_digest(run.result):
        export(checkpoint, model := scratch / "model")
    config = request.config.updated({"model.path": str(model), "model.revision": None})
    return _Subject(replace(request, config=replace(config, lora=LoraConfig())), run, state["step"], checkpoint)


def _if_checkpoint(path: str | None) -> str | None:
    """An evaluation's saved config has its checkpoint as model.path."""
    folder = Path(path or "").expanduser()
    return path if (folder / TRAINER_FOLDER).is_dir() and not (folder / "config.json").exists() else None


async def _evaluate(subject: _Subject, scratch: Path) -> dict[str, float]:
    config = subject.request.config
    if not (config.eval.path or config.eval.holdout):
        if not config.data.path:
            raise ConfigError("There is nothing to evaluate on. Set eval.path.")
        log.warning("eval.path is not set, so this scores the prompts of data.path.")
        config = config.updated({"eval.path": config.data.path})
    async with planned(config, subject.request.problems, training=False, scored_run=subject.run) as plan:
        await plan.try_environment()
        folder = EvalFolder()
        log.info("Scores, samples and logs: %s", folder.path)
        plan.fetch_weights()
        folder.describe(plan, subject.checkpoint, subject.version)
        score = _score_with_trainer if plan.placement.trainer else _score
        await score(_with_plain_weights(plan, scratch / "plain"), subject.version, folder)
        return folder.scores


def _with_plain_weights(plan: Plan, folder: Path) -> Plan:
    """The engines read the model's folder, so it has to hold what a run would start from."""
    if not (plan.model.quantization or plan.config.lora.path):
        return replace(plan, model=replace(plan.model, adapter=None))
    from miles.trainer.export import export_start

    log.info("%s the model into %s", "Merging" if plan.config.lora.path else "Dequantizing", folder)
    with explaining_disk_errors(folder):
        export_start(plan.model, plan.engine_spec.dtype, folder)
    return replace(plan, model=read_model_spec(folder))


async def _score(plan: Plan, version: int, results: EvalFolder) -> None:
    """The engines read the model from its folder, and serve it as `version`."""
    config, folder = plan.config, results.path
    log.info("Starting the engines")
    holding = holding_devices(plan, folder, folder)
    async with plan.grader, holding as cluster, running_agent(plan, cluster, folder, folder):
        pool = make_pool(plan, cluster, folder, version)

        async def confirm(engine: Engine) -> None:
            engine.alive, engine.version = True, int(await engine.client.version())
            await pool.open([engine])

        async def reload(engine: Engine) -> None:
            weights = WeightSet.of(plan.model, plan.engine_spec.dtype)
            delivery = Delivery(engine, weights, version)
            await load_folder(delivery, plan.model.folder, weights.names)
            await delivery.confirm(None)

        lease = make_lease(cluster, pool, reload, Stopwatch(), config.pool.timeout_s)
        async with lease.kept():
            try:
                await pool.start(confirm)
                with lease.generating(evaluation=True):
                    await _score_replies(plan, make_sampler(plan, pool.router), version, results)
            finally:
                await pool.stop()


async def _score_with_trainer(plan: Plan, version: int, results: EvalFolder) -> None:
    """The trainer reads the model, with no optimizer. Any engines get it from there, as in a run."""
    directory = RunDirectory(results.path)
    directory.logs.mkdir()
    directory.scratch.mkdir()
    async with AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, directory.scratch, ignore_errors=True)
        await stack.enter_async_context(plan.grader)
        cluster = await stack.enter_async_context(holding_devices(plan, directory.path, directory.logs))
        await stack.enter_async_context(running_agent(plan, cluster, directory.path, directory.logs))
        workers = OwnWorkers(plan, directory, cluster)
        await stack.enter_async_context(workers.lease.kept())
        stack.push_async_callback(workers.stop)
        await workers.start()
        devices = Devices(workers, plan.batcher, plan.memory.offload, Journal(directory.path, 0))
        async with devices.training() as trainer:
            await trainer.load(None, weights_only=True)
            await trainer.publish(version)
        for name, result in (await measure_losses(plan.prompts.evaluation, devices, version)).items():
            results.add(name, result)
        with workers.lease.generating(evaluation=True):
            await _score_replies(plan, make_sampler(plan, workers.router), version, results)


async def _score_replies(plan: Plan, sampler: Sampler, version: int, results: EvalFolder) -> None:
    for each in plan.prompts.evaluation:
        if not each.by_loss:
            results.add(each.name, await score_replies(each, sampler, version, plan.config.rollout.max_failure_rate))
