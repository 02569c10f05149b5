"""The batch script, as a pure function of the config."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from miles.config.slurm import SlurmConfig
from miles.secrecy import masked

# scripts/slurm.sbatch ends with these lines too, and a test compares them.
SUPERVISION = """\
# Each start has a new secret for Ray, which is only ever in the environment.
set +x
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')
MILES_NODES=$(sinfo --all --noheader --Node --nodes="$SLURM_JOB_NODELIST" --format='%N=%o')
export RAY_AUTH_TOKEN MILES_NODES

srun --ntasks-per-node=1 --cpu-bind=none --export=ALL --kill-on-bad-exit=0 --wait=$wait_s "${task[@]}" &
step=$!
set +e
requeue() { echo "Requeueing job $SLURM_JOB_ID."; scontrol requeue "$SLURM_JOB_ID"; }

# The time limit is near: the run saves, and exits 75.
trap 'kill -USR1 $step' USR1
# Slurm is ending the job. It requeues a preempted one itself, but not one whose save outlasts the time limit.
ending=false
trap 'ending=true; [[ $(squeue --noheader --job="$SLURM_JOB_ID" --format=%r) != TimeLimit ]] || requeue' TERM
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?

# 143 is a task that was preempted while it started.
if ((status == 75 || status == 143)) && ! $ending; then requeue; fi
exit $status
"""


@dataclass(frozen=True)
class Launch:
    """What a batch script is to run, and where. `words` are the arguments of `miles train`. The paths are absolute."""

    name: str
    words: Sequence[str]
    python: str
    working_folder: Path
    run_folder: Path
    model_cache: Path
    cluster_timeout_s: float


def batch_script(slurm: SlurmConfig, launch: Launch) -> str:
    lines = ["#!/bin/bash", *_directives(slurm, launch.name), "set -e", f"cd {_quote(launch.working_folder)}"]
    if slurm.container:
        lines += [f"export HF_HOME={_quote(launch.model_cache)}", f'mkdir -p "$HF_HOME" {_quote(launch.run_folder)}']
    program = ["miles"] if slurm.container else [launch.python, "-P", "-m", "miles"]
    command = [*_container(slurm, launch), [*program, "submit", "--task"]]
    task = [f"    {shlex.join(line)}" for line in [*command, *([word] for word in launch.words)]]
    comment = "# On every node this runs Ray, and on the first also `miles train` with these arguments."
    # The head must get to name a node whose task ended at once.
    wait = f"wait_s={launch.cluster_timeout_s + 120:.0f} # Once one task has ended, the others get this long."
    return "\n".join(
        [*lines, *map(_without_secrets, slurm.setup), "", comment, "task=(", *task, ")", wait, "", SUPERVISION]
    )


def _without_secrets(line: str) -> str:
    """The job has the variables that it was submitted with, so its shell can put them in, inside any quotes."""
    if len(parts := re.split(r"\$\{oc\.env:(\w+)\}", masked(line))) == 1:
        return line
    return "eval " + "".join(f'"${{{part}:?}}"' if i % 2 else shlex.quote(part) for i, part in enumerate(parts))


def script_problems(slurm: SlurmConfig, launch: Launch) -> Iterator[str]:
    name, time = ("slurm.args.time", slurm.args["time"]) if "time" in slurm.args else ("slurm.time", slurm.time)
    if time:
        if (limit := time_limit_s(str(time))) is None:
            yield f"{name}={time} is not a time that Slurm reads. Write 90 (minutes), 4:00:00 or 2-12:00:00."
        elif limit <= slurm.save_before_s + 60:  # Slurm may signal up to a minute early.
            yield (
                f"{name}={time} is {limit:g} s, which leaves no time to train before "
                f"slurm.save_before_s={slurm.save_before_s}. Raise the one or lower the other."
            )
    texts = {"partition": slurm.partition, "account": slurm.account} | {f"args.{k}": v for k, v in slurm.args.items()}
    for key, value in texts.items():
        if not re.fullmatch(r"(args\.)?-*\w[\w-]*", key) or isinstance(value, dict) or not str(value).isprintable():
            yield f"slurm.{key} must be the long name of an option of sbatch, with one line of text as its value."
        elif key.startswith("args.") and masked(str(value)) != str(value):
            yield f"slurm.{key} would write a secret in the batch script. Remove it: the job gets all your variables."
    if not slurm.container:
        if slurm.mounts or slurm.container_runtime:
            yield "slurm.mounts and slurm.container_runtime need slurm.container. Name an image, or remove them."
        return
    for folder in _own_folders(launch):
        if re.search("[,:]", folder):
            yield f"{folder} cannot be mounted in slurm.container, because of its comma or colon. Use another folder."


def time_limit_s(text: str) -> float | None:
    """Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. A limit of 0 is none."""
    if text.lower() in ("infinite", "unlimited"):
        return float("inf")
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text, re.ASCII)):
        return None
    days, parts = match[1], [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False)) or float("inf")


def _directives(slurm: SlurmConfig, name: str) -> Iterator[str]:
    given = {key.lstrip("-").replace("_", "-"): value for key, value in slurm.args.items()}
    takes_whole_nodes = not slurm.cpus_per_node
    options: dict[str, Any] = {
        "job-name": re.sub(r"[^\w.-]", "_", name),
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "nodes": slurm.nodes,
        "ntasks-per-node": 1,
        "gres": f"gpu:{slurm.gpus_per_node}" if slurm.gpus_per_node else None,
        "cpus-per-task": slurm.cpus_per_node,
        "exclusive": takes_whole_nodes,
        "mem": 0 if takes_whole_nodes and not {"mem-per-cpu", "mem-per-gpu"} & given.keys() else None,
        "signal": f"B:USR1@{slurm.save_before_s}",
        "requeue": True,
        "open-mode": "append",
    }
    for option, value in (options | given).items():
        if value is True:
            yield f"#SBATCH --{option}"
        elif value is not None and value is not False:
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            yield f"#SBATCH --{option}={_directive_value(text)}"


def _directive_value(text: str) -> str:
    """sbatch reads these lines itself. It knows quotes and backslashes, and takes a bare # for a comment."""
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"' if re.search(r"""[\s#'"\\]""", text) else text


def _container(slurm: SlurmConfig, launch: Launch) -> list[list[str]]:
    """Pyxis is options of srun, and Apptainer a program for it to run."""
    if not slurm.container:
        return []
    mounts = [each if ":" in each else f"{each}:{each}" for each in [*_own_folders(launch), *slurm.mounts]]
    if (slurm.container_runtime or ("apptainer" if slurm.container.endswith(".sif") else "pyxis")) == "pyxis":
        return [
            [f"--container-image={slurm.container}"],
            [f"--container-mounts={','.join(mounts)}"],
            [f"--container-workdir={launch.working_folder}"],
        ]
    return [
        ["apptainer", "exec", *["--nv"] * bool(slurm.gpus_per_node), "--pwd", str(launch.working_folder)],
        *(["--bind", mount] for mount in mounts),
        [slurm.container],
    ]


def _own_folders(launch: Launch) -> list[str]:
    others = [
        path for path in (launch.run_folder, launch.model_cache) if not path.is_relative_to(launch.working_folder)
    ]
    return [str(path) for path in (launch.working_folder, *others)]


def _quote(path: Path) -> str:
    return shlex.quote(str(path))
