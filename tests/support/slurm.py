"""A real Slurm on two test hosts. Its config, key and state are in one folder, and its daemons are our children."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.hosts import HEAD, OTHER, host_environment, two_hosts
from tests.support.runs import wait_until

needs_slurm = pytest.mark.skipif(
    not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])),
    reason="needs Debian's munge, slurmctld, slurmd and slurm-client",
)

NODES = {"node-a": HEAD, "node-b": OTHER}
# linuxproc signals every process of a job, where cgroup signals only its tasks, so it is the harder of the two.
# A requeued job waits for cred_expire, of which this is the least.
CONFIG = """
ClusterName=test
SlurmctldHost={host}({head})
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node-a NodeAddr={head} Port=6818 CPUs=2 RealMemory=1000
NodeName=node-b NodeAddr={other} Port=6819 CPUs=2 RealMemory=1000
PartitionName=main Nodes=ALL Default=YES GraceTime=300
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, on_head, env):
        self._on_head, self._env, self.daemons = on_head, env, {}

    def run(self, *command, cwd=None, status=0, **env):
        """Runs a command on the login node, and gives what it printed."""
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run([*self._on_head, *map(str, command)], env=self._env | env, cwd=cwd, **output)
        assert result.returncode == status, result.stdout
        return result.stdout

    def miles(self, *arguments, **options):
        return self.run(sys.executable, "-P", "-m", "miles", *arguments, **options)

    def submit(self, folder, *words, **env):
        return Job(self, folder, re.search(r"Submitted job (\d+)", self.miles("submit", *words, cwd=folder, **env))[1])

    def job_processes(self):
        """By the variable that they all inherit, since slurmstepd detaches itself."""
        found = psutil.process_iter(["environ", "cmdline", "name"])
        return [each for each in found if (each.info["environ"] or {}).get("SLURM_CONF") == self._env["SLURM_CONF"]]

    def clear(self):
        self.run("scancel", "--user=root")
        wait_until(lambda: not self.run("squeue", "--noheader"), "the queue to empty", 90)


class Job:
    def __init__(self, slurm, folder, number):
        self._slurm, self._output, self.id = slurm, folder / f"slurm-{number}.out", number

    @property
    def output(self):
        return self._output.read_text() if self._output.exists() else ""

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(.*?)( \w+=|$)", self._slurm.run("scontrol", "show", "job", self.id), re.M)[1]

    def has_ended(self):
        return self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")

    def until(self, condition, what):
        def reached():
            has_ended, found = self.has_ended(), condition()
            assert found or not has_ended, f"ended before {what}:\n{self.output}"
            return found or time.sleep(0.2)

        return wait_until(reached, what)

    def finish(self, state="COMPLETED"):
        self.until(self.has_ended, "its end")
        assert self["JobState"] == state, self.output
        return self


@contextlib.contextmanager
def running_slurm(folder):
    config, key = folder / "slurm.conf", folder / "munge.key"
    config.write_text(CONFIG.format(folder=folder, host=socket.gethostname().split(".")[0], head=HEAD, other=OTHER))
    # slurmd 22.05 looks for the version of cgroups even if it uses none, and a test host's /sys has neither.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    key.touch(0o600)
    key.write_bytes(secrets.token_bytes(128))
    env = host_environment() | {"SLURM_CONF": os.fspath(config)}
    with two_hosts() as hosts, contextlib.ExitStack() as exits:
        slurm = Slurm(hosts[HEAD], env)

        def start(name, address, *command):
            log = exits.enter_context((folder / f"{name}.log").open("w"))
            slurm.daemons[name] = daemon = psutil.Popen([*hosts[address], *command], env=env, stdout=log, stderr=log)
            exits.callback(daemon.wait, 60)
            exits.callback(daemon.terminate)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", HEAD, "munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_until((folder / "munge").exists, "munged", 30)
        start("slurmctld", HEAD, "slurmctld", "-D")
        for name, address in NODES.items():
            (folder / name).mkdir()
            start(name, address, "slurmd", "-D", "-N", name)
        wait_until(lambda: slurm.run("sinfo", "-h", "-p", "main", "-o", "%T %D") == "idle 2\n", "Slurm's nodes", 60)
        exits.callback(slurm.clear)
        yield slurm
