"""A cluster of two hosts, made of network namespaces that reach only each other."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.support.models import write_model
from tests.support.runs import Run, is_running, shared_files
from tests.support.tasks import PLUGINS

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
JOIN = {"cluster.address": f"{HEAD}:6379", "cluster.nodes": 2}
# SGLang tells hosts apart by whether they share memory. `ip netns exec` keeps the mount private.
OWN_SHARED_MEMORY = ["sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "-"]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs `miles train` on the head. The other node starts first, and each has one device."""
    names = {address: f"miles-{os.getpid()}-{address[-1]}" for address in (OTHER, HEAD)}
    env, logs = {"RAY_AUTH_TOKEN": secrets.token_hex(16)}, tmp_path_factory.mktemp("nodes")
    with ExitStack() as exits:
        for name in names.values():
            ip(f"netns add {name}")
            exits.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[HEAD]} type veth peer name wire netns {names[OTHER]}")
        for address, name in names.items():
            for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {command}")
        inherited = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
        nodes = {}
        for address, name in names.items():
            command = ["ip", "netns", "exec", name, *OWN_SHARED_MEMORY * (address != HEAD)]
            command += [sys.executable, "-m", "miles.cluster.node", f"--ip={address}"]
            command += ["--device=cpu", "--cpu-devices=1", *[f"--join={HEAD}:6379"] * (address != HEAD)]
            log = exits.enter_context((logs / address).open("w"))
            nodes[address] = psutil.Popen(command, env=inherited | env, stdout=log, stderr=log, cwd=logs)
            exits.callback(nodes[address].wait, 60)
            exits.callback(nodes[address].terminate)

        def start(folder, settings, **more):
            return Run(folder, JOIN | settings, env | more, prefix=["ip", "netns", "exec", names[HEAD]])

        start.nodes = nodes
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


def test_the_trainer_on_one_host_and_an_engine_on_the_other(cluster, settings, tmp_path):
    """The engine is killed once, so the weights cross by broadcast, through the shared folder, and by a new group."""
    more = {"placement.mode": "split", "run.env": "[PASSED_ON]", "rollout.hooks": f"{PLUGINS}:Gate"}
    with cluster(
        tmp_path / "run", settings | more, PASSED_ON="yes", GATE_STEP="2", GATE_FILE=str(tmp_path / "go")
    ) as run:
        run.until_step(2)
        assert run.worker("trainer-0") in cluster.nodes[HEAD].children(recursive=True)
        assert run.worker("engine-0") in cluster.nodes[OTHER].children(recursive=True)
        assert run.worker("engine-0").children()[0].environ()["PASSED_ON"] == "yes"
        run.scheduler(0).kill()
        (tmp_path / "go").touch()
        run.finish()
    run.assert_equals_plain_training(settings["model.path"], 1e-3, eps=1e-6)
    assert "engine-0 serves again" in run.output
    assert all(map(is_running, cluster.nodes.values()))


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
