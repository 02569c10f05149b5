"""A cluster of two hosts, each started by scripts/node.sh."""

import os
from contextlib import suppress

import psutil
import pytest

from tests.support.hosts import HEAD, OTHER, needs_hosts, two_nodes
from tests.support.models import write_model
from tests.support.pools import family
from tests.support.runs import is_running, shared_files
from tests.support.scripts import scaled_down
from tests.support.tasks import PLUGINS

pytestmark = needs_hosts


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("nodes")) as start:
        yield start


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
    """The engine is killed once, so its parts meet again at the same port."""
    settings |= {"engine.tp": 2, "rollout.hooks": f"{PLUGINS}:Gate"}
    with cluster(tmp_path / "run", settings, GATE_STEP="2", GATE_FILE=str(tmp_path / "go")) as run:
        run.until_step(2)
        run.scheduler(0).kill()
        (tmp_path / "go").touch()
        run.finish()
    assert run.output.count("Starting it again") == 1 and "engine-0 serves again" in run.output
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
