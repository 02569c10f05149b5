"""`miles submit --dry-run`, and what it refuses."""

import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from miles.cli import main
from miles.config.slurm import SlurmConfig
from miles.launch.request import read_request
from miles.launch.slurm.script import SUPERVISION, Launch, batch_script, time_limit_s
from miles.rundir.directory import RunDirectory
from tests.support import runs
from tests.support.scripts import ROOT

SINFO = """#!/bin/sh
echo 'big* gpu:h100:8(S:0-1)'; echo 'small gpu:l4:8'; echo 'mixed gpu:l4:8'; echo 'mixed gpu:h100:8'; echo 'cpu (null)'
"""


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capsys, published_configs, tmp_path_factory):
    (programs := tmp_path_factory.mktemp("bin")).joinpath("sinfo").write_text(SINFO)
    (programs / "sinfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(programs), prepend=":")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", "/models/my cache")

    def run(*words, status=0):
        assert main(["submit", *words]) == status
        return capsys.readouterr()[bool(status)]

    return lambda recipe, *words, **options: run(recipe, "--dry-run", *words, **options)


def directives(script):
    return [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")]


def task_of(script):
    """What bash makes of the command that srun gets."""
    array = script[script.index("\ntask=(") : script.rindex(SUPERVISION)]
    printed = subprocess.run(["bash", "-c", array + 'printf "%s\\0" "${task[@]}"'], capture_output=True, check=True)
    return printed.stdout.decode().split("\0")[:-1]


def test_a_dry_run_prints_the_script_and_writes_nothing(dry_run, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "my-own-token")
    script = dry_run("qwen3-30b-a3b", "slurm.nodes=4", "slurm.time=4:00:00", "slurm.setup=module load cuda")
    assert {"--nodes=4", "--gres=gpu:8", "--time=4:00:00", "--exclusive", "--requeue"} < set(directives(script))
    assert "\nmodule load cuda\n" in script and "my-own-token" not in script
    assert task_of(script)[-1].startswith("run.dir=runs/qwen3-30b-a3b-")
    assert not list(tmp_path.iterdir())


def test_a_job_takes_only_what_it_asks_for(dry_run):
    asked = directives(dry_run("qwen3-0.6b"))
    assert {"--gres=gpu:1", "--cpus-per-task=8", "--mem=64G"} < set(asked) and "--exclusive" not in asked
    assert "--nodes=1" in asked and "--nodes=2" in directives(dry_run("qwen3-30b-a3b"))
    assert "gres" not in dry_run("qwen3-0.6b", "run.device=cpu")


def test_any_option_of_sbatch_can_be_added_replaced_or_removed(dry_run):
    words = ["gres=gpu:h100:8", "mem_per_gpu=9G", "exclusive=false", "hold=true", "exclude=[a,b]", "comment=a b"]
    asked = directives(dry_run("qwen3-4b", *(f"slurm.args.{word}" for word in words)))
    assert {"--gres=gpu:h100:8", "--mem-per-gpu=9G", "--hold", "--exclude=a,b", '--comment="a b"'} < set(asked)
    assert not {"--gres=gpu:8", "--mem=0", "--exclusive"} & set(asked)


@settings(max_examples=30)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from("'\"$`\\ \n*#)"))))
def test_any_words_pass_through_bash_unchanged(words):
    script = batch_script(SlurmConfig(), Launch("name", words, "/my python", ROOT, ROOT, ROOT, 300))
    assert task_of(script) == ["/my python", "-P", "-m", "miles", "submit", "--task", *words]


def test_a_container_gets_the_folders_of_the_run(dry_run, tmp_path):
    words = ["run.dir=/scratch/run", "slurm.mounts=[/data,'/a:/b:ro']"]
    mounts = [f"{path}:{path}" for path in (tmp_path, "/scratch/run", "/models/my cache", "/data")] + ["/a:/b:ro"]
    assert task_of(dry_run("qwen3-4b", "slurm.container=host#miles:cuda", *words))[:4] == [
        "--container-image=host#miles:cuda",
        f"--container-mounts={','.join(mounts)}",
        f"--container-workdir={tmp_path}",
        "miles",
    ]
    binds = [word for mount in mounts for word in ("--bind", mount)]
    command = ["apptainer", "exec", "--nv", "--pwd", str(tmp_path), *binds, "miles.sif", "miles"]
    assert task_of(dry_run("qwen3-4b", "slurm.container=miles.sif", *words))[: len(command)] == command


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
@pytest.mark.parametrize("words", [[], ["slurm.container=miles.sqsh"], ["slurm.container=miles.sif"]])
def test_the_script_is_clean_under_shellcheck(dry_run, words):
    subprocess.run(["shellcheck", "-"], input=dry_run("qwen3-4b", *words), text=True, check=True)


def test_the_template_supervises_its_job_as_a_written_script_does():
    assert (ROOT / "scripts" / "slurm.sbatch").read_text().endswith(SUPERVISION)


def test_all_mistakes_are_named_at_once(dry_run):
    mistakes = {
        "slurm.node=2": "Did you mean slurm.nodes",
        "slurm.time=4h": "slurm.time=4h is not a time",
        "slurm.partition=a\nrm -r b": "slurm.partition must be",
        "slurm.mounts=/data": "need slurm.container",
        "reward.token=hunter2": "reward.token would be written in the batch script",
        "cluster.address=a:1": "cluster.address is set by the job",
        "rollout.temperature=0": "rollout.temperature=0",
    }
    message = dry_run("quickstart", *mistakes, status=2)
    assert [word for word, cause in mistakes.items() if cause not in message] == [] and "hunter2" not in message


def test_a_secret_passes_only_through_the_environment(dry_run, monkeypatch):
    monkeypatch.setenv("MINE", "hunter2")
    assert "would be written" in dry_run("quickstart", "reward={token: hunter2}", status=2)
    assert "hunter2" not in dry_run("quickstart", "reward.token=${oc.env:MINE}", "rollout.max_new_tokens=9")


def test_a_resume_that_cannot_go_on_is_refused_before_the_queue(dry_run, task, tmp_path, monkeypatch, capsys):
    directory = RunDirectory(tmp_path / "old")
    with directory.owned():
        directory.prepare(read_request(None, [*runs.words(task), "model.dtype=float32"]).config, {})
    directory.checkpoint(10).mkdir(parents=True)
    assert "already at step 10" in dry_run("old", "run.steps=5", status=2)
    assert "--job-name=old" in directives(dry_run("old"))

    (tmp_path / "sbatch").write_text("#!/bin/sh\necho 7\n")
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert main(["submit", "old", "rollout.samples_per_prompt=2"]) == 2
    assert "rollout.samples_per_prompt: 16 -> 2" in capsys.readouterr().err
    with directory.owned():
        assert main(["submit", "old"]) == 2 and "is in use" in capsys.readouterr().err
    assert main(["submit", "old", "run.steps=50"]) == 0


def test_a_time_limit_must_leave_time_to_train(dry_run):
    assert "slurm.args.time=5 is 300 s" in dry_run("quickstart", "slurm.args.time=5", status=2)
    assert "slurm.save_before_s=600" in dry_run("quickstart", "slurm.time=10:00", status=2)
    assert "--signal=B:USR1@60" in directives(dry_run("quickstart", "slurm.time=10:00", "slurm.save_before_s=60"))


def test_a_time_that_yaml_takes_for_a_number_is_refused(dry_run, tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [quickstart]\nslurm:\n  time: 12:00:00\n")
    assert "put slurm.time in quotes" in dry_run("mine.yaml", status=2)


def test_times_are_read_as_slurm_reads_them():
    seconds = {"90": 5400, "2:30": 150, "1:02:03": 3723, "1-2": 93600, "1-0:05": 86700, "0-0:0:7": 7, "1:2:3:4": None}
    assert {text: time_limit_s(text) for text in seconds} == seconds
    assert time_limit_s("0") == time_limit_s("UNLIMITED") == float("inf")


@pytest.mark.parametrize("words", [[], ["slurm.container=miles.sif"], ["model.path=/only/in/the/job"]])
def test_a_layout_that_does_not_divide_the_gpus_is_refused(dry_run, words):
    assert "use only 6 of the 8 GPUs" in dry_run("qwen3-4b", "trainer.tp=3", *words, status=2)


@pytest.mark.parametrize("small", ["slurm.gpu=24GiB", "slurm.partition=small", "slurm.args.gres=gpu:l4:8"])
def test_memory_is_checked_on_the_gpus_that_the_job_will_get(dry_run, small):
    large = ["qwen3-4b", "model.path=Qwen/Qwen3-32B", "slurm.nodes=2"]
    assert "does not fit a GPU" in dry_run(*large, small, status=2)
    assert dry_run(*large).startswith("#!")


def test_an_unknown_gpu_is_said_and_stays_out_of_the_script(dry_run, capsys):
    assert main(["submit", "qwen3-4b", "slurm.partition=mixed", "--dry-run"]) == 0
    script, warning = capsys.readouterr()
    assert script.startswith("#!") and "Set slurm.gpu" in warning


def test_a_feature_that_names_no_gpu_is_not_taken_for_its_size(dry_run):
    large = ["qwen3-4b", "model.path=Qwen/Qwen3-32B", "slurm.args.constraint='l4&ram_512gb&ib_200g'"]
    assert "does not fit a GPU" in dry_run(*large, status=2)


def test_no_values_are_advised_for_a_gpu_whose_memory_is_not_known(dry_run):
    refusal = dry_run("qwen3-4b", "slurm.partition=mixed", "trainer.tp=3", status=2)
    assert "Leave the parallel sizes out" in refusal and "would fit" not in refusal
