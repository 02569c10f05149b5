"""`miles doctor`: runs every check that applies, and reports each as it ends."""

import asyncio
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from miles.cluster.connect import cluster_nodes
from miles.config.schema import ClusterConfig
from miles.devices.host import default_dtype, resolve_device
from miles.doctor.findings import Finding
from miles.doctor.probe import PROBES, run_probe
from miles.doctor.runs import check_colocated, check_experts, check_split
from miles.errors import MilesError
from miles.files import new_folder
from miles.launch.request import read_request
from miles.plan.versions import installed_versions, version_problems
from miles.tracking.console import printable, write


def examine(overrides: Sequence[str]) -> None:
    request = read_request(None, overrides)
    config = request.config
    request.problems.add(*version_problems(config.cluster.backend == "ray"))
    request.problems.raise_any()
    device = resolve_device(config.run.device)
    dtype = config.model.dtype or default_dtype(device)
    devices = asyncio.run(_count_devices(config.cluster, device, config.placement.trainer_devices))
    folder = new_folder("doctor").absolute()  # Under the working folder, which a cluster's nodes share.
    failed = []
    for finding in _findings(config.cluster, device, dtype, overrides, devices, folder):
        write(printable(str(finding)) + "\n")
        failed += [finding.check] * (not finding.passed)
    if failed:
        raise MilesError(f"These checks failed: {', '.join(failed)}. Their runs and logs are in {folder}")
    shutil.rmtree(folder)
    write("Everything works.\n")


def _findings(
    cluster: ClusterConfig, device: str, dtype: str, overrides: Sequence[str], devices: int, folder: Path
) -> Iterator[Finding]:
    yield Finding("versions", True, ", ".join(f"{name} {version}" for name, version in installed_versions().items()))
    yield Finding("devices", True, f"{devices} x {device}")
    probes = PROBES[1:] if device == "cpu" else PROBES  # A CPU's kernels are the twins themselves.
    if device == "cuda" and cluster.address and resolve_device("auto") == "cpu":
        write("        This machine has no GPU. Run this on a node that has one, to check kernels and memory too.\n")
        probes = ()
    for name in probes:
        yield from run_probe(name, device, dtype, folder)
    everywhere = [f"placement.trainer_devices={devices}", *overrides, "placement.mode=colocate"]
    runs = {"colocate": (check_colocated, everywhere), "experts": (check_experts, everywhere)}
    if devices > 1:
        runs["split"] = check_split, list(overrides)
    for name, (check, own) in runs.items():
        write(f"        training: {name}\n")
        yield from check(folder / name, own)


async def _count_devices(cluster: ClusterConfig, device: str, asked_for: int | None) -> int:
    if cluster.backend == "in_process":
        return 1
    async with cluster_nodes(cluster, device) as nodes:
        return asked_for or sum(node.devices or 2 for node in nodes)
