"""The locks agree with what they were made from. If not, run scripts/lock.sh."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def read(name):
    if name == "pyproject.toml":
        lines = tomllib.loads((ROOT / name).read_text())["project"]["dependencies"]
    else:
        lines = (ROOT / "requirements" / name).read_text().splitlines()
    requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {canonicalize_name(requirement.name): requirement.specifier for requirement in requirements}


@pytest.mark.parametrize(("lock", "source"), [("cpu.lock", "cpu.in"), ("gpu.lock", "pyproject.toml")])
def test_a_lock_pins_every_requirement_within_its_range(lock, source):
    pins = {name: str(specifier).removeprefix("==") for name, specifier in read(lock).items()}
    wanted = [item for name in (source, "build.in", "dev.in") for item in read(name).items()]
    assert [name for name, specifier in wanted if name not in pins or pins[name] not in specifier] == []


def test_the_slim_set_has_every_dependency_of_the_package_but_sglang_and_the_gpus_kernels():
    slim = read("cpu.in")
    left_out = [name for name, specifier in read("pyproject.toml").items() if slim.get(name) != specifier]
    assert left_out == ["sglang", "fla-core"]
