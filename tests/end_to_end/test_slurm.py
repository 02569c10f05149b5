"""Jobs on a real Slurm of two nodes."""

import os
import re
import signal
import sys
import time

import pytest

from miles.launch.request import read_request
from tests.support.hosts import OTHER, needs_hosts
from tests.support.models import write_model
from tests.support.runs import Run, shared_files, wait_until, words
from tests.support.scripts import ROOT, scaled_down
from tests.support.slurm import Job, needs_slurm, running_slurm
from tests.support.tasks import PLUGINS

pytestmark = [needs_hosts, needs_slurm]

ODD_TEXT = """It's "two  words", $HOME `id` # \\ \N{GREEK SMALL LETTER PI}"""


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    with running_slurm(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


@pytest.fixture
def slurm(_cluster):
    yield _cluster
    _cluster.clear()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my work").mkdir()
    return tmp_path / "my work"


@pytest.fixture
def settings(task, tmp_path):
    """The first step is held at its end, until the job has had a signal."""
    return scaled_down(task) | {
        "model.path": write_model(tmp_path / "model"),
        "rollout.hooks": f"{PLUGINS}:Gate",
        "optim.lr": 1e-3,
        "optim.eps": 1e-6,
        "run.steps": 3,
    }


def gate(folder):
    return {"GATE_STEP": "1", "GATE_FILE": os.fspath(folder / "go")}


def until_held(job):
    job.until(lambda: re.search(r"step +1/", job.output), "step 1")


def release_on(notice, job, folder):
    job.until(lambda: f"{notice} from Slurm" in job.output, notice)
    (folder / "go").touch()


def assert_resumed_once(job, folder, settings):
    [run] = map(Run.of, folder.glob("runs/*"))
    assert job["Restarts"] == "1" and f"Loading {run.folder}/checkpoints/step_" in job.output
    assert len(run.steps) == 3
    run.assert_each_prompt_once()
    run.assert_equals_plain_training(settings["model.path"], 1e-3, eps=1e-6)
    return run


@pytest.mark.slow
def test_a_job_on_two_nodes_saves_on_a_signal_is_requeued_and_completes(slurm, folder, settings):
    more = {"slurm.nodes": 2, "placement.mode": "split", "data.system_prompt": ODD_TEXT}
    more |= {"slurm.args.comment": '"a \\"b\\" #c"'}
    before = shared_files()
    job = slurm.submit(folder, *words(settings | more), **gate(folder))
    assert job["Comment"].strip() == 'a "b" #c'
    until_held(job)
    processes = slurm.job_processes()
    [token] = {each.info["environ"].get("RAY_AUTH_TOKEN") for each in processes} - {None}
    assert not any(token in " ".join(each.info["cmdline"]) for each in processes)
    raylets = [each.info for each in processes if each.info["name"] == "raylet"]
    assert [each["environ"]["RAY_AUTH_MODE"] for each in raylets] == ["token"] * 2
    assert any(f"--node_ip_address={OTHER}" in each["cmdline"] for each in raylets)

    slurm.run("scancel", "--batch", "--signal=USR1", job.id)
    release_on("SIGUSR1", job, folder)
    run = assert_resumed_once(job.finish(), folder, settings)
    saved = read_request(run.folder, []).config
    assert saved.data.system_prompt == ODD_TEXT and saved.cluster.address is None
    again = slurm.miles("submit", run.folder, "--dry-run")
    assert "#SBATCH --nodes=2\n" in again and "run.dir=" not in again
    assert not any(token.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    wait_until(lambda: set(slurm.job_processes()) == set(slurm.daemons.values()), "its processes to end", 30)
    assert not shared_files() - before


@pytest.mark.slow
def test_mistakes_are_refused_before_the_queue(slurm, folder, settings):
    more = {"data.path": "missing.jsonl", "slurm.gpus_per_node": 4, "run.device": "auto", "trainer.tp": 4}
    message = slurm.miles("submit", *words(settings | more), cwd=folder, status=2)
    assert "missing.jsonl" in message and "trainer.tp=4 does not divide" in message
    message = slurm.miles("submit", *words(settings), "slurm.partition=nowhere", cwd=folder, status=2)
    assert "invalid partition" in message and "sbatch refused the job" in message
    assert not list(folder.glob("runs/*")) and not slurm.run("squeue", "--noheader")


@pytest.mark.slow
def test_a_preempted_job_saves_although_every_process_is_signalled(slurm, folder, settings):
    job = slurm.submit(folder, *words(settings), **gate(folder))
    until_held(job)
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true", cwd=folder)
    release_on("SIGTERM", job, folder)
    assert_resumed_once(job.finish(), folder, settings)


@pytest.mark.slow
def test_the_template_saves_before_its_time_limit_and_a_cancelled_job_stays_cancelled(slurm, folder, settings):
    command = ["sbatch", "--parsable", "--gres=none", ROOT / "scripts/slurm.sbatch"]
    command += words(settings | {"run.steps": 100000})
    job = Job(slurm, folder, slurm.run(*command, cwd=folder, MILES_VENV=sys.prefix, **gate(folder)).strip())
    until_held(job)
    slurm.run("scontrol", "update", f"job={job.id}", "TimeLimit=10")
    release_on("SIGUSR1", job, folder)
    job.until(lambda: job["Restarts"] == "1", "its requeue")
    slurm.run("scontrol", "update", f"job={job.id}", "TimeLimit=240")
    job.until(
        lambda: re.search(rf"Loading .*/run-{job.id}/checkpoints/(.|\n)*step +\d+/", job.output), "a resumed step"
    )
    slurm.run("scancel", job.id)
    assert job.finish("CANCELLED")["Restarts"] == "1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first_start", "cancels"),
    [("trap '' USR1; exec sleep 600", False), ("kill -TERM $$", False), ("exec sleep 600", True)],
    ids=["a save that outlasts the time limit", "preempted while starting", "cancelled"],
)
def test_a_task_that_never_gets_to_exit_75_is_requeued_unless_it_was_cancelled(slurm, folder, first_start, cancels):
    (programs := folder / ".venv/bin").mkdir(parents=True)
    (programs / "activate").write_text(f'PATH="{programs}:$PATH"')
    (programs / "miles").write_text(f"#!/bin/bash\n((SLURM_RESTART_COUNT)) && exit\necho up\n{first_start}\n")
    (programs / "miles").chmod(0o755)
    command = ["sbatch", "--parsable", "--gres=none", "--time=1", "--signal=B:USR1@1", ROOT / "scripts/slurm.sbatch"]
    job = Job(slurm, folder, slurm.run(*command, cwd=folder, MILES_VENV=".venv").strip())
    if cancels:
        job.until(lambda: "up" in job.output.split(), "its task")
        slurm.run("scancel", job.id)
    wait_until(lambda: not slurm.run("squeue", "--noheader") or time.sleep(0.5), "the queue to empty")
    assert (job["JobState"], job["Restarts"]) == (("CANCELLED", "0") if cancels else ("COMPLETED", "1")), job.output


@pytest.mark.slow
def test_three_requeues_without_progress_end_the_job(slurm, folder, settings):
    job = slurm.submit(folder, *words(settings))
    for start in range(1, 5):
        job.until(lambda start=start: f"start {start}," in job.output, f"start {start}")
        slurm.run("scancel", "--batch", "--signal=USR1", job.id)
    assert "requeued 3 times without getting past step 0" in job.finish("FAILED").output
    assert job["Restarts"] == "3"


@pytest.mark.slow
def test_a_node_that_never_arrives_is_named(slurm, folder, settings):
    job = slurm.submit(folder, *words(settings), "slurm.nodes=2", "cluster.timeout_s=20")

    def task_of_node_b():
        found = (each for each in slurm.job_processes() if "--task" in each.info["cmdline"])
        return next((each for each in found if each.info["environ"].get("SLURMD_NODENAME") == "node-b"), None)

    (frozen := job.until(task_of_node_b, "its tasks")).send_signal(signal.SIGSTOP)
    job.until(lambda: "never arrived" in job.output, "the message")
    frozen.send_signal(signal.SIGCONT)
    assert "Node node-b never arrived" in job.finish("FAILED").output and "node-a never" not in job.output
