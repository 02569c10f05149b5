"""A cluster of two hosts, each started by scripts/node.sh."""

import os
import secrets
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.hosts import HEAD, OTHER, host_environment, needs_hosts, two_hosts
from tests.support.models import write_model
from tests.support.pools import family
from tests.support.runs import Run, is_running, shared_files
from tests.support.scripts import copy_scripts, scaled_down, through
from tests.support.tasks import PLUGINS

pytestmark = needs_hosts

JOIN = {"cluster.address": f"{HEAD}:6379", "cluster.nodes": 2}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs `miles train`, or a script, on the head. The other node starts first, and each has one device."""
    env, logs = {"RAY_AUTH_TOKEN": secrets.token_hex(16)}, tmp_path_factory.mktemp("nodes")
    scripts = copy_scripts(logs)
    with two_hosts() as hosts, ExitStack() as exits:
        nodes = {}
        for address, host in hosts.items():
            command = [*host, "env", "--unset=MILES_VENV", scripts / "node.sh", f"--ip={address}"]
            command += ["--device=cpu", "--cpu-devices=1", *[f"--join={HEAD}:6379"] * (address != HEAD)]
            log = exits.enter_context((logs / address).open("w"))
            nodes[address] = psutil.Popen(command, env=host_environment() | env, stdout=log, stderr=log, cwd=logs)
            exits.callback(nodes[address].wait, 60)
            exits.callback(lambda node: is_running(node) and node.terminate(), nodes[address])

        def start(folder, settings, script=None, **more):
            prefix = hosts[HEAD] + (through(scripts / script) if script else [])
            return Run(folder, JOIN | settings, env | more, prefix=prefix)

        start.nodes = nodes
        yield start
        started = [child for node in filter(is_running, nodes.values()) for child in node.children(recursive=True)]
    assert not any(map(is_running, started))


@pytest.fixture
def settings(task, tmp_path):
    return task | {
        "model.path": write_model(tmp_path / "model"),
        "reward.function": f"{PLUGINS}:varied",
        "rollout.samples_per_prompt": 4,
        "optim.lr": 1e-3,
        "optim.eps": 1e-6,
        "weights.verify_every": 1,
        "run.steps": 4,
    }


@pytest.mark.slow
def test_the_script_for_several_nodes_trains_on_one_host_and_generates_on_the_other(cluster, settings, tmp_path):
    """The engine is killed once, so the weights cross by broadcast, through the shared folder, and by a new group."""
    more = {"placement.mode": "split", "run.env": "[PASSED_ON]", "rollout.hooks": f"{PLUGINS}:Gate"}
    settings |= {"model.path": write_model(tmp_path / "experts", "qwen3_moe")}
    more = scaled_down(settings) | more | {"run.steps": 4}
    env = {"PASSED_ON": "yes", "GATE_STEP": "2", "GATE_FILE": str(tmp_path / "go")}
    with cluster(tmp_path / "run", more, "qwen3-30b-a3b.sh", **env) as run:
        run.until_step(2)
        assert run.worker("trainer-0") in cluster.nodes[HEAD].children(recursive=True)
        assert run.worker("engine-0") in cluster.nodes[OTHER].children(recursive=True)
        assert run.worker("engine-0").children()[0].environ()["PASSED_ON"] == "yes"
        run.scheduler(0).kill()
        (tmp_path / "go").touch()
        run.finish()
    run.assert_equals_plain_training(settings["model.path"], 1e-3, eps=1e-6)
    assert "engine-0 serves again" in run.output and run.steps[0]["train/replayed_routing"] > 0
    assert all(map(is_running, cluster.nodes.values()))


@pytest.mark.slow
def test_a_plugin_that_another_node_cannot_import_is_refused_before_any_worker(cluster, settings, tmp_path):
    (tmp_path / "only_here.py").write_text("def reward(sample):\n    return 0\n")
    more = {"placement.mode": "split", "reward.function": "only_here:reward"}
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with cluster(tmp_path / "run", settings | more, PYTHONPATH=path) as run:
        run.finish(2)
    assert f"({OTHER}): reward.function=only_here:reward does not import" in run.output
    assert not (run.folder / "logs" / "trainer-0.log").exists()


@pytest.mark.slow
def test_a_node_that_never_arrives_and_a_wrong_token_are_named(cluster, settings, tmp_path):
    with cluster(tmp_path / "run", settings | {"cluster.nodes": 3, "cluster.timeout_s": 10}) as run:
        assert "Only 2 of cluster.nodes=3 arrived" in run.finish(1).output
    with cluster(tmp_path / "run", settings, RAY_AUTH_TOKEN="wrong") as run:
        assert "RAY_AUTH_TOKEN" in run.finish(2).output


@pytest.mark.slow
def test_an_engine_and_a_trainer_that_each_span_both_hosts(cluster, settings, tmp_path):
    with cluster(tmp_path / "run", settings | {"engine.tp": 2}) as run:
        run.finish()
    run.assert_equals_plain_training(settings["model.path"], 1e-3, eps=1e-6)


@pytest.mark.slow
def test_a_killed_driver_leaves_the_cluster_and_nothing_else(cluster, settings, tmp_path):
    before = shared_files()
    with cluster(tmp_path / "run", settings | {"placement.mode": "split", "run.steps": 1000}) as run:
        run.until_step(2)
        for worker in (run.worker("trainer-0"), run.worker("engine-0")):
            run.seen |= {worker, *worker.children(recursive=True)}
        run.process.kill()
        run.assert_nothing_left(before)
    assert all(map(is_running, cluster.nodes.values()))


@pytest.mark.slow
def test_nodes_that_are_signalled_with_the_driver_stay_until_it_has_saved(cluster, settings, tmp_path):
    """It ends the cluster, so it comes last."""
    with cluster(tmp_path / "run", settings | {"checkpoint.every": 1000, "run.steps": 1000}) as run:
        run.until_step(2)
        for process in [run.process, *family(*cluster.nodes.values())]:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        run.finish(75)
    assert (run.folder / "checkpoints" / f"step_{len(run.steps)}").exists()
    assert [node.wait(60) for node in cluster.nodes.values()] == [0, 0]
