"""One Ray node that makes no outward request: `python -m miles.cluster.node --help`.

`ray start` and `ray.init` also start an API server, which asks the cloud metadata addresses where it runs and reports
to Ray's makers even with statistics off, and a client server on a fixed port. This starts neither, and no agent that
exports metrics.
"""

import argparse
import contextlib
import os
import re
import secrets
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from miles.cluster.guard import Guarded, outlasting_signals
from miles.devices.host import describe_host, huge_pages_environment, resolve_device

LOOPBACK = "127.0.0.1"
ADDRESS_FILE = "address"
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Despite its name it applies on Linux: Ray never looks for a route outward to learn the node's address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy program would starve the workers.
    "RAY_memory_monitor_refresh_ms": "0",  # It would kill a worker for what other programs use.
}
# Ray reads its token once in a process, so all of a driver's private clusters share one.
PRIVATE_AUTH = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
# Ray 2.61's raylet insists on an agent for the dashboard, and waits for its ports unless they are -1.
_NO_DASHBOARD_AGENT = [
    "--dashboard_agent_command=sleep infinity",
    "--dashboard_agent_listen_port=-1",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
]
_SAVE_S, _POLL_S = 300.0, 0.2
_PRIVATE_STORE_BYTES = 8 << 30  # A batch takes 10 bytes a token there. Pages are taken only as they are used.


def start_node(arguments: list[str], output: Any) -> tuple[Guarded, Path]:
    """The node, and the file in which its cluster's address appears once it is up."""
    # Not under $TMPDIR, which can be too long for the names of Ray's Unix sockets.
    scratch = Path(tempfile.mkdtemp(prefix="miles-", dir="/tmp"))
    env = {**os.environ, **huge_pages_environment(), **QUIET}
    env.pop("RAY_ADDRESS", None)
    command = [sys.executable, "-P", "-m", "miles.cluster.node", "--guarded", *arguments]
    with outlasting_signals():
        return Guarded(command, scratch, env, output), scratch / ADDRESS_FILE


def reach(address: str) -> str:
    """Connects to `host:port` once, or raises OSError. Gives this machine's address on the way there."""
    host, _, port = address.rpartition(":")
    with socket.create_connection((host, int(port)), timeout=5) as connection:
        return str(connection.getsockname()[0])


def _serve(arguments: argparse.Namespace) -> None:
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class QuietNode(Node):
        """Ray's node, without its API server."""

        def start_api_server(self, **_: Any) -> None:
            pass

    start = services.start_ray_process

    def start_process(command: list[str], kind: str, **options: Any) -> Any:
        """Of two equal flags, the raylet takes the last."""
        return start(command + _NO_DASHBOARD_AGENT * (kind == "raylet"), kind, **options)

    services.start_ray_process = start_process
    scratch, host = Path(tempfile.gettempdir()), describe_host(resolve_device(arguments.device))
    if arguments.join:
        _wait_for_head(arguments.join, arguments.timeout_s)
    store_bytes = min(_PRIVATE_STORE_BYTES, host.shared_bytes // 8, host.free_bytes // 4)
    settings = RayParams(
        node_ip_address=arguments.ip,
        gcs_address=arguments.join,
        gcs_server_port=None if arguments.join else arguments.port or None,
        num_cpus=arguments.cpu_devices or host.cores,
        num_gpus=host.gpus,
        object_store_memory=max(80 << 20, store_bytes),
        temp_dir=str(scratch / "ray"),  # Ray opens this folder to everyone. The one above it stays closed.
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
    )
    node = QuietNode(settings, head=not arguments.join, shutdown_at_exit=False, spawn_reaper=False)
    (scratch / "pending").write_text(node.gcs_address)
    (scratch / "pending").rename(scratch / ADDRESS_FILE)
    print(f"This node is up. Train with cluster.address={node.gcs_address}", flush=True)
    while not (dead := node.dead_processes()):
        time.sleep(1)
    sys.exit(f"Ray's {dead[0][0]} has ended.")


def _wait_for_head(address: str, timeout_s: float) -> None:
    """Workers may start before the head."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            reach(address)
            return
        time.sleep(0.5)
    sys.exit(f"No head answered at {address} in {timeout_s:g} s. Check the address, or raise --timeout-s.")


def _check(arguments: argparse.Namespace) -> Iterator[str]:
    """Mistakes that Ray would answer with a long wait or a traceback."""
    if not os.environ.get("RAY_AUTH_TOKEN"):
        yield "export the same secret RAY_AUTH_TOKEN on every node and for `miles train`"
    if arguments.join is not None and not re.fullmatch(r".+:\d{1,5}", arguments.join):
        yield f"--join {arguments.join} must be HOST:PORT, such as 10.0.0.1:6379"
    try:
        socket.create_server((arguments.ip, 0 if arguments.join else arguments.port)).close()
    except (OSError, OverflowError) as error:
        yield f"cannot listen there ({error}). Give --ip an address of this machine, and a head a free --port"


def _run_until_signalled(node: Guarded, is_in_use: Callable[[], bool]) -> int:
    """A SIGTERM may have gone to a driver too, which needs the node to save and to leave."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    while node.is_running() and not signals:
        time.sleep(_POLL_S)
    deadline = time.monotonic() + _SAVE_S

    def waits() -> bool:
        return signals == [signal.SIGTERM] and node.is_running() and time.monotonic() < deadline and is_in_use()

    if waits():
        print(f"This node ends when its jobs have, or in {_SAVE_S:g} s. Signal again to end it now.", flush=True)
        while waits():
            time.sleep(_POLL_S)
    node.process.terminate()
    return node.process.wait()


def _has_drivers(address_file: Path) -> bool:
    """For the head. A driver that loses it is ended by Ray, a minute later."""
    import ray

    try:
        client = ray._raylet.GcsClient(address=address_file.read_text())
        jobs = client.get_all_job_info(skip_submission_job_info_field=True, skip_is_running_tasks_field=True, timeout=5)
    except (OSError, ray.exceptions.RayError):
        return False
    return any(not job.is_dead for job in jobs.values())


def _has_workers(node: Guarded) -> bool:
    """Ray names an actor's process after its class."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for pid in node.pids():
            with contextlib.suppress(psutil.NoSuchProcess):
                if psutil.Process(pid).name().startswith("ray::_Actor"):
                    return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(prog="node.sh", description="Runs one node of a cluster, until it is signalled.")
    parser.add_argument("--ip", required=True, help="this node's address, as the others reach it")
    parser.add_argument("--port", type=int, default=6379, help="the head's port; 0 picks a free one")
    parser.add_argument("--join", metavar="HOST:PORT", help="join this head, and do not be one")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--cpu-devices", type=int, help="logical CPU devices; by default, one for each core")
    parser.add_argument("--timeout-s", type=float, default=300, help="how long to wait for the head")
    parser.add_argument("--guarded", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.guarded:
        return _serve(arguments)
    if problems := list(_check(arguments)):
        parser.error("\n".join(problems))
    os.environ["RAY_AUTH_MODE"] = "token"
    node, address_file = start_node(sys.argv[1:], sys.stdout)
    sys.exit(_run_until_signalled(node, lambda: _has_workers(node) if arguments.join else _has_drivers(address_file)))


if __name__ == "__main__":
    main()
