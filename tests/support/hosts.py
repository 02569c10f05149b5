"""Two hosts, made of network namespaces that reach only each other."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
# SGLang tells hosts apart by whether they share memory. `ip netns exec` keeps the mount private.
_OWN_SHARED_MEMORY = ["sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "-"]

needs_hosts = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def host_environment():
    """This process's, less what names one of this machine's interfaces."""
    return {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}


@contextmanager
def two_hosts():
    """For each address, the words to put before a command that is to run there."""
    names = {address: f"miles-{secrets.token_hex(4)}" for address in (OTHER, HEAD)}
    with ExitStack() as exits:
        for name in names.values():
            _ip(f"netns add {name}")
            exits.callback(_ip, f"netns delete {name}")
        _ip(f"link add wire netns {names[HEAD]} type veth peer name wire netns {names[OTHER]}")
        for address, name in names.items():
            for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                _ip(f"-n {name} {command}")
        yield {
            address: ["ip", "netns", "exec", name, *_OWN_SHARED_MEMORY * (address != HEAD)]
            for address, name in names.items()
        }
