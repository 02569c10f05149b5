"""The upstream releases whose inner workings miles relies on."""

from importlib import metadata

from packaging.requirements import Requirement

_EXACT = ("sglang", "megatron-core", "ray")


def installed_versions() -> dict[str, str]:
    return {name: _version(name) for name in ("miles", "torch", *_EXACT)}


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "missing"


def version_problems(needs_ray: bool) -> list[str]:
    installed = installed_versions()
    pins = [pin for pin in map(Requirement, metadata.requires("miles") or []) if pin.name in _EXACT]
    return [
        f"miles needs {pin}, and the installed one is {installed[pin.name]}. Run scripts/setup.sh, or pip "
        f"install '{pin}'."
        for pin in pins
        if (needs_ray or pin.name != "ray")
        and (installed[pin.name] == "missing" or installed[pin.name] not in pin.specifier)
    ]
