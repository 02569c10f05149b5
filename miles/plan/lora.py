"""From the `lora` keys to a model with an adapter, and how that reaches the engines."""

from dataclasses import replace
from pathlib import Path

from miles.config.schema import Config
from miles.config.training import LoraConfig
from miles.engine.launch import normalized
from miles.errors import ConfigError
from miles.models import ModelSpec
from miles.models.adapter import DOWNS, GATES_AND_UPS, Adapter
from miles.models.mixers import LatentAttention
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


def why_merged(model: ModelSpec, config: Config, releases_weights: bool) -> str | None:
    """Why the engines get whole weights with the adapter merged in. None if they get it alone."""
    assert model.adapter
    modules = frozenset().union(*model.adapter.modules)
    reasons = {
        "weights.merge_adapter is set": config.weights.merge_adapter,
        "the engines' weights are offloaded, so a wake needs all of them": releases_weights,
        "the engines cannot read a quantized folder": model.quantization,
        "the engines quantize their weights": normalized(config.engine.args).get("quantization"),
        "it is on experts, which SGLang computes in one kernel": modules & {GATES_AND_UPS, DOWNS},
        "SGLang fuses the layers of latent attention": any(isinstance(part, LatentAttention) for part in model.parts),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
