"""Evaluates a model on its own, with engines and no trainer."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from miles.cluster.signals import run_to_end
from miles.config.training import LoraConfig
from miles.engine.engine import Engine
from miles.errors import ConfigError
from miles.files import explaining_disk_errors, new_folder, write_parts
from miles.job.evaluation import describe_evaluation
from miles.job.parts import holding_devices, make_pool, make_sampler, running_agent
from miles.launch.planning import planned
from miles.launch.request import Request, read_request
from miles.models import read_model_spec
from miles.plan.plan import Plan
from miles.resume.identity import weights_digest
from miles.rollout.evaluation import evaluate
from miles.rollout.sampler import Sampler
from miles.rundir.directory import RunDirectory
from miles.rundir.export import export
from miles.rundir.journal import sample_lines
from miles.rundir.state import find_checkpoint, read_state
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


def _find_subject(source: str | None, overrides: Sequence[str], scratch: Path) -> _Subject:
    is_folder = source and Path(source).expanduser().is_dir()
    request = read_request(None if is_folder else source, overrides)
    named = {override.partition("=")[0] for override in overrides}
    if not (folder := source if is_folder else request.config.run.dir if "run.dir" in named else None):
        return _Subject(request)
    if "model.path" in named:
        raise ConfigError(f"model.path and {folder} each name a model to score. Give one of them.")
    if (Path(folder).expanduser() / "config.json").exists():
        return _Subject(read_request({"model": {"path": folder}}, overrides))
    checkpoint = find_checkpoint(folder, "miles eval")
    state, run = read_state(checkpoint), RunDirectory(checkpoint.parent.parent)
    if is_folder:  # Its layout was for training, perhaps on another machine.
        saved = state["config"]
        values = {name: keys for name, keys in saved.items() if name not in ("placement", "cluster", "pool")}
        values["run"] = {key: saved["run"][key] for key in ("seed", "plugin_args")}
        values["engine"].pop("tp")
        request = read_request(run.relocated(values), overrides)
    request.problems.raise_any()
    model = run.result
    is_whole = model.name == "hf" and run.facts.get("hf_step") == state["step"]
    if not is_whole or run.facts.get("hf_digest") != weights_digest(run.result):
        export(checkpoint, model := scratch / "model")
    config = request.config.updated({"model.path": str(model), "model.revision": None})
    return _Subject(replace(request, config=replace(config, lora=LoraConfig())), run, state["step"])


async def _evaluate(subject: _Subject, scratch: Path) -> dict[str, float]:
    config = subject.request.config
    if not (config.eval.path or config.eval.holdout):
        if not config.data.path:
            raise ConfigError("There is nothing to evaluate on. Set eval.path.")
        log.warning("eval.path is not set, so this scores the prompts of data.path.")
        config = config.updated({"eval.path": config.data.path})
    async with planned(config, subject.request.problems, training=False, scored_run=subject.run) as plan:
        folder = new_folder("eval").absolute()
        log.info("Samples and logs: %s", folder)
        plan.fetch_weights()
        return await _score(_with_plain_weights(plan, scratch / "plain"), subject.version, folder)


def _with_plain_weights(plan: Plan, folder: Path) -> Plan:
    """The engines read the model's folder, so it has to hold what a run would start from."""
    if not (plan.model.quantization or plan.config.lora.path):
        return replace(plan, model=replace(plan.model, adapter=None))
    from miles.trainer.export import export_start

    log.info("%s the model into %s", "Merging" if plan.config.lora.path else "Dequantizing", folder)
    with explaining_disk_errors(folder):
        export_start(plan.model, plan.engine_spec.dtype, folder)
    return replace(plan, model=read_model_spec(folder))


async def _score(plan: Plan, version: int, folder: Path) -> dict[str, float]:
    """The engines read the model from its folder, and serve it as `version`. Logs and samples go to `folder`."""
    config = plan.config
    log.info("Starting the engines")
    holding = holding_devices(plan, folder, folder)
    async with plan.grader, holding as cluster, running_agent(plan, cluster, folder, folder):
        pool = make_pool(plan, cluster, folder, version)

        async def confirm(engine: Engine) -> None:
            engine.alive, engine.version = True, int((await engine.client.info())["weight_version"])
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
                    return await _evaluate_all(plan, make_sampler(plan, pool.router), version, folder)
            finally:
                await pool.stop()


async def _evaluate_all(plan: Plan, sampler: Sampler, version: int, folder: Path) -> dict[str, float]:
    results: dict[str, float] = {}
    for each in plan.prompts.evaluation:
        groups, metrics = await evaluate(each, sampler, version, plan.config.rollout.max_failure_rate)
        write_parts(folder / f"{each.name}.jsonl", sample_lines(groups))
        log.info("%s", describe_evaluation(each.name, metrics))
        results |= metrics
    return results
