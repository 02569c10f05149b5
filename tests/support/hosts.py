"""Two hosts, made of network namespaces that reach only each other."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.support.runs import Run, is_running
from tests.support.scripts import copy_scripts, through

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
JOIN = {"cluster.address": f"{HEAD}:6379", "cluster.nodes": 2}
# SGLang tells hosts apart by whether they share memory. `ip netns exec` keeps the mount private.
_OWN_SHARED_MEMORY = ["sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "-"]

needs_hosts = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def host_environment():
    """This process's, less what names one of this machine's interfaces."""
    return {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}


@contextmanager
def two_hosts(rate=None):
    """For each address, the words to put before a command that is to run there. `rate` is each way's, as in `1gbit`."""
    names = {address: f"miles-{secrets.token_hex(4)}" for address in (OTHER, HEAD)}
    with ExitStack() as exits:
        for name in names.values():
            _ip(f"netns add {name}")
            exits.callback(_ip, f"netns delete {name}")
        _ip(f"link add wire netns {names[HEAD]} type veth peer name wire netns {names[OTHER]}")
        for address, name in names.items():
            for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                _ip(f"-n {name} {command}")
            if rate:
                _ip(f"netns exec {name} tc qdisc add dev wire root tbf rate {rate} burst 1mb latency 50ms")
        yield {
            address: ["ip", "netns", "exec", name, *_OWN_SHARED_MEMORY * (address != HEAD)]
            for address, name in names.items()
        }


@contextmanager
def two_nodes(logs, rate=None):
    """Gives what runs `miles train`, or a script, on the head. The other node starts first, and each has one device."""
    env = {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
    scripts = copy_scripts(logs)
    with two_hosts(rate) as hosts, ExitStack() as exits:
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
