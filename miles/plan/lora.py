"""From the `lora` keys to a model with an adapter."""

from dataclasses import replace
from pathlib import Path

from miles.config.schema import Config
from miles.config.training import LoraConfig
from miles.errors import ConfigError
from miles.models import ModelSpec
from miles.models.adapter import Adapter
from miles.models.peft_folder import read_adapter, read_settings
from miles.models.targets import targeted_modules

# With one alpha for all ranks, the best learning rate depends little on the rank.
_ALPHA = 32.0


def resolved_lora(given: LoraConfig) -> LoraConfig:
    """If it is on, then with a rank, an alpha and `rslora`."""
    if given.path:
        own = dict(zip(("rank", "alpha", "rslora"), read_settings(Path(given.path)), strict=True))
        if clashes := [
            key for key, value in (own | {"targets": None}).items() if vars(given)[key] not in (None, value)
        ]:
            raise ConfigError(
                *(f"lora.{key} differs from that of the adapter in lora.path. Remove it." for key in clashes)
            )
        return replace(given, **own)  # type: ignore[arg-type]
    if given.rank:
        return replace(given, alpha=given.alpha or _ALPHA, rslora=bool(given.rslora))
    if idle := [key for key, value in vars(given).items() if value is not None]:
        raise ConfigError(f"lora.{idle[0]} is set, and LoRA is off. Set lora.rank too, or remove it.")
    return given


def with_adapter(model: ModelSpec, config: Config) -> ModelSpec:
    """`config.lora` is resolved."""
    if (lora := config.lora).path:
        adapter = read_adapter(Path(lora.path), model)
    elif lora.rank and lora.alpha:
        adapter = Adapter(lora.rank, lora.alpha, bool(lora.rslora), targeted_modules(model, lora.targets))
    else:
        return model
    return replace(model, adapter=replace(adapter, base=config.model.path, base_revision=config.model.revision))
