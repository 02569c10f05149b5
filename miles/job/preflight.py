"""Checks the other nodes before any work starts on them."""

import functools
from pathlib import Path
from typing import Any

from miles.cluster.base import Cluster
from miles.errors import ConfigError, Problems
from miles.given import why_not_copied
from miles.job.parts import passed_variables
from miles.plan.plan import Plan
from miles.plan.versions import installed_versions
from miles.plugins import load_plugin, share_config, shared_config, ship_plugin


async def check_nodes(plan: Plan, cluster: Cluster, scratch: Path) -> None:
    if not plan.config.cluster.address:
        return
    folder = scratch / "plugins"
    plugins = {key: ship_plugin(name, folder) for key, name in plan.plugin_names.items() if not why_not_copied(name)}
    (marker := scratch / "shared").touch()
    models = {"model.path": plan.model.folder} | ({"algorithm.teacher": plan.teacher.folder} if plan.teacher else {})
    models |= {"lora.path": Path(plan.config.lora.path)} if plan.config.lora.path else {}
    inspect = functools.partial(_inspect, installed_versions(), marker, models, plugins, shared_config())
    found = await cluster.on_each_node(inspect, passed_variables(plan))
    if problems := [f"Node {node.host.name} ({node.address}): {each}" for node, own in found.items() for each in own]:
        raise ConfigError(*problems)


def _inspect(
    versions: dict[str, str], marker: Path, models: dict[str, Path], plugins: dict[str, str], config: dict[str, Any]
) -> list[str]:
    found = [
        f"{name} is {version}, and the driver's is {versions[name]}. Run scripts/setup.sh there."
        for name, version in installed_versions().items()
        if version != versions[name]
    ]
    for key, model in models.items():
        if not any(model.glob("*config.json")):
            found.append(f"it cannot read the model in {model}. Put {key}, or HF_HOME, on a shared file system.")
    if not marker.exists():
        return [*found, f"it does not share {marker.parent.parent}. Put run.dir on a shared file system."]
    problems = Problems()
    share_config(config)
    for key, name in plugins.items():
        with problems.collect():
            load_plugin(key, name)
    return [*found, *problems]
