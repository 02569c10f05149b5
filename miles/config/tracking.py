"""Options of where metrics go."""

import importlib.util
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from miles.config.option import option


@dataclass(frozen=True)
class TrackingConfig:
    """Where metrics go besides the run's folder."""

    tensorboard: bool = option(False, "Also write the metrics to `tensorboard/` in the run's folder.", may_change=True)
    wandb_project: str | None = option(
        None, "Also log the metrics to this Weights & Biases project: `NAME` or `ENTITY/NAME`.", may_change=True
    )
    wandb_offline: bool = option(False, "Keep them in the run's folder, for `wandb sync`.", may_change=True)


def tracking_problems(config: TrackingConfig) -> Iterator[str]:
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(config, key) and not _is_installed(package):
            yield f"tracking.{key} needs {package}, which is missing. Run: {sys.executable} -m pip install {package}"
    if config.wandb_project and not re.fullmatch(r"([^/\\#?%:]+/)?[^/\\#?%:]{1,128}", config.wandb_project):
        yield "tracking.wandb_project must be NAME or ENTITY/NAME, not a URL, and without \\ # ? % or :. Rename it."
    if config.wandb_offline and not config.wandb_project:
        yield "tracking.wandb_offline=true logs nothing without a project. Set tracking.wandb_project."


def _is_installed(package: str) -> bool:
    """A folder of logs that is named `wandb` or `tensorboard` is found too, but has no origin."""
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin)
