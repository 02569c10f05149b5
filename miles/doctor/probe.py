"""The checks that use a device directly. Each probe has a process, since a CUDA error spoils the one that it is in."""

import dataclasses
import functools
import json
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from miles.doctor.findings import Finding, attempt
from miles.doctor.models import FAMILIES
from miles.rundir.journal import read_records

PROBES: tuple[str, ...] = ("kernels", "dense update", "experts update", "memory")
# Only the GPU suite runs these. On a new machine, the first takes minutes to build its kernels.
FAMILY_PROBES = ("delta net", *(f"{family} update" for family in FAMILIES))
_PROBE_S = 1200


def run_probe(name: str, device: str, dtype: str, folder: Path, module: str = __name__) -> list[Finding]:
    """`module` is what calls `main` in the new process."""
    (own := folder / name.replace(" ", "-")).mkdir()
    log, command = own / "output.log", [sys.executable, "-m", module, name, device, dtype, str(own)]
    with log.open("w") as output:
        try:
            status: object = subprocess.run(command, stdout=output, stderr=output, timeout=_PROBE_S).returncode
        except subprocess.TimeoutExpired:
            status = f"a timeout after {_PROBE_S} s"
    findings = [Finding(**record) for record in read_records(own / "findings.jsonl")]
    if status:
        findings.append(Finding(name, False, f"it ended with {status}:\n{log.read_text(errors='replace')[-2000:]}"))
    return findings


def _findings(name: str, device: str, dtype: str, folder: Path) -> Iterator[Finding]:
    from miles.devices.runtime import open_device
    from miles.doctor import kernels, trainer

    if name == "kernels":
        yield from kernels.check_kernels(open_device(device), dtype)
    elif name == "delta net":
        yield attempt(name, lambda: kernels.check_delta_net(open_device(device), dtype))
    else:
        check = trainer.check_memory if name == "memory" else functools.partial(trainer.check_update, name.split()[0])
        yield attempt(name, lambda: check(device, dtype, folder))


def main(name: str, device: str, dtype: str, folder: str) -> None:
    warnings.simplefilter("ignore")
    with Path(folder, "findings.jsonl").open("w") as file:
        for finding in _findings(name, device, dtype, Path(folder)):
            print(json.dumps(dataclasses.asdict(finding)), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
