"""The sandbox that `agent.sandbox` names."""

import inspect

from miles.agents.sandbox.base import Sandbox
from miles.agents.sandbox.container import Docker, Podman
from miles.agents.sandbox.local import Bubblewrap, Unconfined
from miles.errors import ConfigError
from miles.plugins import load_plugin

_BUILT_IN: dict[str, type[Sandbox]] = {"bubblewrap": Bubblewrap, "docker": Docker, "podman": Podman, "none": Unconfined}
ON_THE_HOST = ("bubblewrap", "none")
IN_AN_IMAGE = ("docker", "podman")
FIXES = {
    "bubblewrap": (
        "Install the bubblewrap package, and allow unprivileged user namespaces: see Sandboxes in docs/agents.md. "
        "Or choose another agent.sandbox."
    ),
    "docker": "Check that `docker run IMAGE true` works there for your user, or choose another agent.sandbox.",
    "podman": "Check that `podman run IMAGE true` works there for your user, or choose another agent.sandbox.",
}


def sandbox_type(name: str) -> type[Sandbox]:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if ":" not in name:
        raise ConfigError(f"agent.sandbox={name} is not known. Use {', '.join(_BUILT_IN)}, or file.py:Class.")
    plugin = load_plugin("agent.sandbox", name)
    if not (isinstance(plugin, type) and issubclass(plugin, Sandbox)) or inspect.isabstract(plugin):
        raise ConfigError(f"agent.sandbox={name} must subclass miles.Sandbox, and define create, launch and remove.")
    return plugin
