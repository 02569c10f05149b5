"""Checks a run on the login node, where a mistake costs no wait in the queue, and hands it to sbatch."""

import logging
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from miles.cluster.placement import Node
from miles.config.checks import common_problems, training_problems
from miles.config.option import walk
from miles.config.schema import Config
from miles.config.tracking import TrackingConfig
from miles.devices.host import AMPLE_BYTES, Host
from miles.errors import ConfigError
from miles.files import new_folder, write_text
from miles.launch.request import Request
from miles.launch.slurm.folder import open_slurm_folder
from miles.launch.slurm.gpus import expected_card
from miles.launch.slurm.script import Launch, batch_script, script_problems
from miles.models import ModelSpec
from miles.models.folder import find_folder, read_config
from miles.plan.cautions import fit_cautions, input_cautions
from miles.plan.defaults import resolved
from miles.plan.describe import describe_layout
from miles.plan.hardware import Hardware, check_on
from miles.plan.plan import make_plan
from miles.plan.teacher import about_the_teacher
from miles.resume.branch import compared_run
from miles.resume.changes import check_settings, resumed_config
from miles.rundir.directory import RunDirectory

log = logging.getLogger(__name__)


def preview(request: Request, words: Sequence[str]) -> str:
    """The batch script. Reads nothing but the config and the model's, and writes nothing but the hub's cache."""
    request = replace(request, config=_in_the_job(request.config))
    launch = _check_config(request, words)
    _check_layout(request)
    request.problems.raise_any()
    return batch_script(request.config.slurm, launch)


def submit(request: Request, words: Sequence[str]) -> None:
    request = replace(request, config=_in_the_job(request.config))
    config, problems = request.config, request.problems
    launch = _check_config(request, words)
    if not shutil.which("sbatch"):
        problems.add("sbatch is not on PATH. Submit from a login node of the cluster, or add --dry-run.")
        problems.raise_any()
    if config.run.dir and (directory := RunDirectory(config.run.dir)).exists and "dependency" not in config.slurm.args:
        with problems.collect(), directory.owned():
            pass  # No driver is at work in it.
    hardware = _check_layout(request)
    if not config.slurm.container:  # A container has packages and files of its own.
        _check_inputs(request, hardware)
    problems.raise_any()
    if not config.run.dir:
        launch = _launch(request, words, new_folder(request.name))
    directory, script = RunDirectory(launch.run_folder), batch_script(config.slurm, launch)
    path = open_slurm_folder(directory) / "job.sbatch"
    write_text(path, script)
    result = subprocess.run(["sbatch", "--parsable", path], stdout=subprocess.PIPE, text=True)
    if result.returncode:
        if not config.run.dir:
            shutil.rmtree(directory.path)
        raise ConfigError("sbatch refused the job; its reason is above. Change the `slurm` keys, and see --dry-run.")
    job = result.stdout.split()[-1].partition(";")[0]
    log.info("Submitted job %s: %s", job, path)
    log.info("Run folder: %s", directory.path)
    log.info("Output: %s", config.slurm.args.get("output") or launch.working_folder / f"slurm-{job}.out")


def _in_the_job(config: Config) -> Config:
    """What the config will be there, as far as that can be known here."""
    slurm, nodes = config.slurm, config.slurm.nodes or config.cluster.nodes
    config = config.updated({"slurm.nodes": nodes, "cluster.nodes": nodes, "cluster.address": "head:0"})
    if config.run.device == "cpu":
        config = config.updated({"slurm.gpus_per_node": 0})
    if slurm.setup or slurm.container:  # Either may set the variables.
        config = config.updated({"run.env": []})
    return replace(config, tracking=TrackingConfig()) if slurm.container else config  # It has sinks of its own.


def _check_config(request: Request, words: Sequence[str]) -> Launch:
    config, slurm, problems = request.config, request.config.slurm, request.problems
    launch = _launch(request, words, Path(f"runs/{request.name}-{time.strftime('%Y%m%d-%H%M%S')}"))
    problems.add(*common_problems(config), *training_problems(config))
    problems.add(*_override_problems(config, words), *script_problems(slurm, launch))
    if config.run.dir:
        with problems.collect():
            RunDirectory(config.run.dir).check_usable()
            if not config.data.epochs:  # Only the job reads the data, and so knows its steps.
                RunDirectory(config.run.dir).check_can_go_on(config.run.steps)
    return launch


def _launch(request: Request, words: Sequence[str], default_folder: Path) -> Launch:
    """The script names the run's folder, so that every start of the job finds the same one."""
    folder = request.config.run.dir
    cache = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Launch(
        name=Path(folder).name if folder else request.name,
        words=words if folder else [*words, f"run.dir={default_folder}"],
        python=sys.executable,
        working_folder=Path.cwd(),
        run_folder=RunDirectory(folder or default_folder).path,
        model_cache=Path(cache).expanduser().absolute(),
        cluster_timeout_s=request.config.cluster.timeout_s,
    )


def _override_problems(config: Config, words: Sequence[str]) -> Iterator[str]:
    for key, field, value in walk(config):
        assigns = re.compile(rf"\b{key.rpartition('.')[2]}\s*[=:]\s*+(?![\"']?\$\{{)")  # Also inside a map.
        if field.metadata["secret"] and value and any(map(assigns.search, words)):
            yield f"{key} would be written in the batch script. Export it, and pass '{key}=${{oc.env:NAME}}'."
    if any(word.lstrip("+").startswith("cluster.address=") for word in words):
        yield "cluster.address is set by the job, which forms a cluster of its own. Remove it."


def _check_layout(request: Request) -> Hardware | None:
    """What `miles plan --on` checks, for the job's GPUs. Returns them, if it asks for any."""
    config, problems, model, teacher, card = request.config, request.problems, None, None, None
    if not config.slurm.gpus_per_node:
        return None
    with problems.collect():
        card = expected_card(config.slurm)
        if not card:
            log.warning("The kind of GPU is not known, so its memory is not checked. Set slurm.gpu, such as H100.")
    with problems.collect():
        model = _shape(config.model.path, config.model.revision)
        with about_the_teacher():
            teacher = _shape(config.algorithm.teacher, config.algorithm.teacher_revision)
    hardware = Hardware(config.cluster.nodes, config.slurm.gpus_per_node, card)
    with problems.collect():
        fit = check_on(hardware, resolved(config.updated({"run.device": "cuda"})), model, teacher)
        for caution in fit_cautions(fit) if fit else ():
            log.warning("%s", caution)
    return hardware


def _shape(name: str | None, revision: str | None) -> ModelSpec | None:
    """The job may be able to read a model that the login node cannot, as in a container."""
    if not name:
        return None
    try:
        folder, _ = find_folder(name, revision, ["config.json"])
    except ConfigError as error:
        log.warning("The layout is not checked against the model. %s", error)
        return None
    return read_config(folder, name)


def _check_inputs(request: Request, hardware: Hardware | None) -> None:
    """The model, prompts and plug-ins, as `miles plan` checks them."""
    log.info("Checking the config, the model and the data")
    config, gpus = request.config, request.config.slurm.gpus_per_node
    ample = Host("node", 1, AMPLE_BYTES, AMPLE_BYTES, 0, AMPLE_BYTES)
    nodes = hardware.nodes if hardware else [Node("0", "", ample, None)]
    device = "cuda" if gpus or config.run.device == "cuda" else "cpu"
    resumed = compared_run(config.run)
    if resumed:
        dtype = config.model.dtype or resumed.saved_recipe().get("model.dtype")
        config = resumed_config(resumed, config).updated({"model.dtype": dtype})
    plan = make_plan(config.updated({"run.device": device}), nodes, request.problems)
    for caution in input_cautions(plan):
        log.warning("%s", caution)
    if resumed:
        check_settings(resumed, plan.config)
    if (used := len(plan.placement.devices)) < (asked := gpus * config.cluster.nodes):
        log.warning("The job asks for %d GPUs, and its `placement` uses %d.", asked, used)
    if hardware and hardware.card:
        log.info("Layout on %s: %s", hardware, describe_layout(plan))
    if not gpus:
        log.info("The job asks for no GPUs. To have some, set slurm.gpus_per_node.")
