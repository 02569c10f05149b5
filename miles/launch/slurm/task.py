"""A job's task, of which each node has one. All run Ray, and the first also the driver.

The nodes meet in the run's folder: the head writes its address there, and each node a mark once it is up.
"""

import contextlib
import logging
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from miles.cluster.base import local_node
from miles.cluster.guard import Guarded
from miles.cluster.node import LOOPBACK, reach, start_node
from miles.config.load import quoted_override
from miles.config.schema import Config
from miles.devices.host import address_towards, resolve_device
from miles.errors import ConfigError, Interrupted, MilesError
from miles.files import write_text
from miles.launch.request import Request
from miles.launch.slurm.folder import check_progress, forget_cluster, open_slurm_folder, slurm_folder
from miles.launch.slurm.notices import NOTICES
from miles.plan.fit import place
from miles.rundir.directory import RunDirectory
from miles.rundir.summary import how_to_resume

log = logging.getLogger(__name__)

_POLL_S = 0.25
_HEAD_FILE = "head"


@dataclass(frozen=True)
class Allocation:
    """The nodes that Slurm gave a job, as one of its tasks sees them.

    `nodes` maps Slurm's names to its addresses for them. `start` counts requeues.
    """

    job: str
    start: int
    step: str
    nodes: Mapping[str, str]
    own: str
    is_head: bool

    @classmethod
    def read(cls, env: Mapping[str, str]) -> "Allocation":
        needed = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURMD_NODENAME", "MILES_NODES", "RAY_AUTH_TOKEN")
        if missing := [name for name in needed if not env.get(name)]:
            raise ConfigError(
                f"{missing[0]} is not set. Start this with `miles submit`, or as scripts/slurm.sbatch does."
            )
        return cls(
            job=env["SLURM_JOB_ID"],
            start=int(env.get("SLURM_RESTART_COUNT", 0)),
            step=env["SLURM_STEP_ID"],
            nodes=dict(entry.split("=", 1) for entry in env["MILES_NODES"].split()),
            own=env["SLURMD_NODENAME"],
            is_head=env["SLURM_PROCID"] == "0",
        )

    def own_address(self) -> str:
        """The one on the way to another node, since a host's own name often resolves to loopback."""
        peer = next((address for name, address in self.nodes.items() if name != self.own), LOOPBACK)
        try:
            return address_towards(peer)
        except OSError as error:
            raise MilesError(f"Node {self.own} has no route to {peer} ({error}). Check Slurm's NodeAddr.") from None


def run(request: Request, words: Sequence[str]) -> None:
    """Raises `Interrupted` to ask the batch script for a requeue."""
    allocation = Allocation.read(os.environ)
    request.problems.raise_any()
    task = _Task(request, allocation)
    if allocation.is_head:
        task.lead(words)
    else:
        task.follow()


def _cpu_devices(config: Config, nodes: int) -> int:
    """For each node of a job without GPUs: the fewest that the layout needs, as more would divide the same cores."""
    return math.ceil(len(place(config, [local_node("cpu")], training=True).devices) / nodes)


class _Task:
    """What one node does for a job: the first leads, and the others follow."""

    def __init__(self, request: Request, allocation: Allocation) -> None:
        self._config, self._allocation = request.config, allocation
        self._directory = RunDirectory(request.config.run.dir or f"runs/{request.name}-{allocation.job}")
        self._meeting = slurm_folder(self._directory) / f"start-{allocation.job}.{allocation.start}.{allocation.step}"
        self._log = self._directory.logs / f"ray-{allocation.own}.log"
        self._timeout_s = request.config.cluster.timeout_s

    def lead(self, words: Sequence[str]) -> None:
        """Runs the head and the driver."""
        allocation, directory = self._allocation, self._directory
        log.info("Job %s, start %d, on %s", allocation.job, allocation.start + 1, ", ".join(allocation.nodes))
        open_slurm_folder(directory)
        check_progress(directory, allocation.job, allocation.start)
        directory.logs.mkdir(exist_ok=True)
        with self._node("--port=0") as (node, address_file):
            deadline = time.monotonic() + self._timeout_s
            while not address_file.exists():
                if not node.is_running() or time.monotonic() > deadline:
                    raise MilesError(f"Ray did not start on {allocation.own}. Its log: {self._log}")
                time.sleep(_POLL_S)
            write_text(self._meeting / _HEAD_FILE, address := address_file.read_text())
            self._mark_arrival()
            count = len(allocation.nodes)
            own = [f"cluster.address={address}", f"cluster.nodes={count}", f"slurm.nodes={count}"]
            own += [f"run.dir={directory.path}"] * (not self._config.run.dir)
            status = _drive([*words, *own], lambda: forget_cluster(directory, address))
        if status:
            raise self._explain(status)

    def _explain(self, status: int) -> MilesError:
        allocation, directory = self._allocation, self._directory
        if status == Interrupted.exit_status:
            check_progress(directory, allocation.job, allocation.start + 1)
            return Interrupted(f"Job {allocation.job} has stopped, and can go on from its last checkpoint.")
        if status == ConfigError.exit_status:
            return ConfigError(f"Job {allocation.job} ends: its config or input was refused, as shown above.")
        lines = [f"Job {allocation.job} ends: `miles train` exited {status}."]
        lines += [
            f"Node {name} never arrived. To avoid it, submit with slurm.args.exclude={name}"
            for name in allocation.nodes
            if not (self._meeting / f"{name}.up").exists()
        ]
        if directory.config.exists():
            lines.append(how_to_resume(directory, f"miles submit {quoted_override('run.dir', str(directory.path))}"))
        return MilesError("\n".join(lines))

    def follow(self) -> None:
        """Runs a node for as long as the head does."""
        name, deadline = self._allocation.own, time.monotonic() + self._timeout_s
        while not (self._meeting / _HEAD_FILE).exists():
            if time.monotonic() > deadline:
                raise MilesError(
                    f"Node {name} saw no head in {self._meeting} in {self._timeout_s:g} s. Either the first node, "
                    f"{next(iter(self._allocation.nodes))}, never arrived, or the nodes do not share that folder. "
                    "Exclude that node, move run.dir, or raise cluster.timeout_s."
                )
            time.sleep(_POLL_S)
        head, has_arrived = (self._meeting / _HEAD_FILE).read_text(), False
        with self._node(f"--join={head}") as (node, address_file):
            while not _has_closed(head):
                if not node.is_running():
                    raise MilesError(f"Ray has ended on node {name}. Its log: {self._log}")
                if not has_arrived and (has_arrived := address_file.exists()):
                    self._mark_arrival()
                time.sleep(2 * _POLL_S)

    def _mark_arrival(self) -> None:
        (self._meeting / f"{self._allocation.own}.up").touch()

    @contextlib.contextmanager
    def _node(self, role: str) -> Iterator[tuple[Guarded, Path]]:
        os.environ["RAY_AUTH_MODE"] = "token"
        arguments = [role, f"--ip={self._allocation.own_address()}", f"--device={self._config.run.device}"]
        if resolve_device(self._config.run.device) == "cpu":
            arguments.append(f"--cpu-devices={_cpu_devices(self._config, len(self._allocation.nodes))}")
        with self._log.open("ab") as output:
            node, address_file = start_node([*arguments, f"--timeout-s={self._timeout_s}"], output)
        try:
            yield node, address_file
        finally:
            node.stop()


def _drive(words: Sequence[str], forget: Callable[[], bool]) -> int:
    """Runs `miles train`. SIGTERM is not blocked in it, because the programs that plug-ins start may rely on it."""
    driver = subprocess.Popen(
        [sys.executable, "-P", "-m", "miles", "train", *words],
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM]),
    )
    has_notice = has_forgotten = False
    while driver.poll() is None:
        if (received := signal.sigtimedwait(NOTICES, _POLL_S)) and not has_notice:
            log.info("%s from Slurm.", signal.Signals(received.si_signo).name)
            has_notice = True
            driver.terminate()
        has_forgotten = has_forgotten or forget()  # Not at the end, which a killed job never reaches.
    # A driver that is still starting dies of the signal, and one that loses a worker to it fails.
    if (has_notice or signal.sigpending()) and driver.returncode not in (0, ConfigError.exit_status):
        return Interrupted.exit_status
    return driver.returncode if driver.returncode >= 0 else 128 - driver.returncode


def _has_closed(address: str) -> bool:
    """Only a refusal counts. A head that is merely silent is Ray's to give up on."""
    try:
        reach(address)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
