"""Score a model, a run or a checkpoint on the evaluation sets."""

import argparse
import json
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from miles.cli.arguments import add_config_arguments, split_words
from miles.errors import ConfigError
from miles.tracking.console import logging_to_terminal, write

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "RECIPE | RUN | CHECKPOINT", "what to score; a recipe scores its model.path")


def run(arguments: argparse.Namespace) -> None:
    from miles.cluster.signals import run_to_end

    with logging_to_terminal():
        log.info("Checking the config, the model and the data")
        with tempfile.TemporaryDirectory(prefix=".miles-eval-", dir=".") as scratch:
            metrics = run_to_end(_evaluate(*split_words(arguments.words), Path(scratch).absolute()))
    write(json.dumps(metrics) + "\n")


async def _evaluate(source: str | None, overrides: list[str], scratch: Path) -> dict[str, float]:
    from miles.files import new_folder
    from miles.launch.evaluate import score
    from miles.launch.request import read_request
    from miles.launch.train import planned
    from miles.resume.identity import weights_digest
    from miles.rundir.directory import RunDirectory
    from miles.rundir.export import export
    from miles.rundir.state import find_checkpoint, read_state

    is_folder = source and Path(source).expanduser().is_dir()
    request = read_request(None if is_folder else source, overrides)
    named = {override.partition("=")[0] for override in overrides}
    named_run = request.config.run.dir if "run.dir" in named else None
    run_folder = source if is_folder else named_run
    config, run, version = request.config, None, 0
    if run_folder and "model.path" in named:
        raise ConfigError(f"model.path and {run_folder} each name a model to score. Give one of them.")
    if run_folder and (Path(run_folder).expanduser() / "config.json").exists():
        request = read_request({"model": {"path": run_folder}}, overrides)
        config = request.config
    elif run_folder:
        checkpoint = find_checkpoint(run_folder, "miles eval")
        state, run = read_state(checkpoint), RunDirectory(checkpoint.parent.parent)
        version = state["step"]
        if is_folder:  # Its layout was for training, perhaps on another machine.
            saved = state["config"]
            values = {name: keys for name, keys in saved.items() if name not in ("placement", "cluster", "pool")}
            values["run"] = {key: saved["run"][key] for key in ("seed", "plugin_args")}
            values["engine"].pop("tp")
            request = read_request(run.relocated(values), overrides)
        request.problems.raise_any()
        is_exported = run.facts.get("hf_step") == version and run.facts.get("hf_digest") == weights_digest(run.hf)
        model = run.hf if is_exported else scratch / "model"
        if model != run.hf:
            export(checkpoint, model)
        config = replace(request.config, model=replace(request.config.model, path=str(model), revision=None))
    if not (config.eval.path or config.eval.holdout):
        if not config.data.path:
            raise ConfigError("There is nothing to evaluate on. Set eval.path.")
        config = replace(config, eval=replace(config.eval, path=config.data.path))
        log.warning("eval.path is not set, so this scores the prompts of data.path.")
    async with planned(config, request.problems, training=False, scored_run=run) as plan:
        folder = new_folder("eval").absolute()
        log.info("Samples and logs: %s", folder)
        return await score(plan, version, folder)
