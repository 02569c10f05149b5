"""An adapter's folder as PEFT 0.22 writes and reads it: its settings, and where each factor lies in its tensors."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from miles.errors import ConfigError
from miles.models.adapter import DOWNS, GATES_AND_UPS, Adapter, Factors, modules_of
from miles.models.folder import read_json
from miles.models.spec import ModelSpec
from miles.models.stored import Stored, stored_tensors

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"
# Settings that change what an adapter computes, in a way that the trainer does not follow.
_NOT_FOLLOWED = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_IN_A_LAYER = re.compile(r"base_model\.model\.(?:language_model\.)?model\.(?:(?:language|text)_model\.)?(layers\..*)")


@dataclass(frozen=True)
class PeftModule:
    """A module's two tensors. A is [experts * rank, inputs], and B is [outputs, rank * experts]."""

    name: str  # From `layers.` on.
    stem: str  # The same for the tensors' names.
    by_expert: list[list[Factors]]  # One list if it has no experts.

    def shapes(self, rank: int) -> dict[str, tuple[int, int]]:
        own, wide = self.by_expert[0], len(self.by_expert) * rank
        outputs = sum(each.b.shape[0] for each in own)
        return {f"{self.stem}.lora_A.weight": (wide, own[0].a.shape[1]), f"{self.stem}.lora_B.weight": (outputs, wide)}


def peft_modules(model: ModelSpec) -> Iterator[PeftModule]:
    for index in range(model.num_layers):
        grouped: dict[str, dict[str, list[Factors]]] = {}
        for each in model.factors(range(index, index + 1)):
            grouped.setdefault(each.module, {}).setdefault(each.a.hf, []).append(each)
        # PEFT wraps a layer's experts once for each of their parameters.
        stems = {GATES_AND_UPS: "mlp.experts" + ".base_layer" * (DOWNS in grouped), DOWNS: "mlp.experts"}
        for module, by_a in grouped.items():
            yield PeftModule(
                f"layers.{index}.{module}", f"layers.{index}.{stems.get(module, module)}", [*by_a.values()]
            )


def peft_settings(model: ModelSpec) -> dict[str, Any]:
    """Modules are named in whole, so that no layer of a vision tower is taken for one."""
    assert model.adapter
    names = [model.names.in_memory + module.name for module in peft_modules(model)]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.adapter.base or str(model.folder),
        "revision": model.adapter.base_revision,
        "r": model.adapter.rank,
        "lora_alpha": model.adapter.alpha,
        "use_rslora": model.adapter.rslora,
        "target_modules": [name for name in names if not name.endswith((GATES_AND_UPS, DOWNS))],
        "target_parameters": [name for name in names if name.endswith((GATES_AND_UPS, DOWNS))] or None,
    }


def read_settings(folder: Path) -> tuple[int, float, bool]:
    """The rank, alpha, and whether it is rsLoRA."""
    for name in SETTINGS, TENSORS:
        if not (folder / name).is_file():
            raise ConfigError(f"lora.path={folder} has no {name}. Name the folder of a PEFT adapter.")
    given: dict[str, Any] = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "bias": "none"} | read_json(
        folder / SETTINGS, "lora.path"
    )
    faults = {key: bool(given.get(key)) for key in _NOT_FOLLOWED} | {
        "peft_type": given["peft_type"] != "LORA",
        "bias": given["bias"] != "none",
        "init_lora_weights": given.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE,
        "r": type(given["r"]) is not int or given["r"] < 1,
        "lora_alpha": not isinstance(given["lora_alpha"], int | float) or not given["lora_alpha"] > 0,
    }
    if refused := [f"{key}={given[key]}" for key, is_fault in faults.items() if is_fault]:
        raise ConfigError(
            f"lora.path={folder} has {', '.join(refused)}, which miles does not implement. "
            "Merge the adapter with PEFT, and name the result as model.path."
        )
    return given["r"], float(given["lora_alpha"]), bool(given.get("use_rslora"))


def read_adapter(folder: Path, model: ModelSpec) -> Adapter:
    """Its tensors say which modules it has."""
    found, modules = peft_tensors(folder), []
    for index, layer in enumerate(model.layers):
        own = {name for name in modules_of(layer) if f"layers.{index}.{name}.lora_A.weight" in found}
        if f"layers.{index}.mlp.experts.base_layer.lora_A.weight" in found:
            own |= {GATES_AND_UPS, DOWNS}
        elif f"layers.{index}.mlp.experts.lora_A.weight" in found:
            listed = str(read_json(folder / SETTINGS, "lora.path").get("target_parameters"))
            own.add(GATES_AND_UPS if "gate_up_proj" in listed else DOWNS)
        modules.append(frozenset(own & modules_of(layer)))
    adapter = Adapter(*read_settings(folder), tuple(modules), folder)
    expected = (module.shapes(adapter.rank).items() for module in peft_modules(replace(model, adapter=adapter)))
    stored = {(name, each.shape) for name, each in found.items()}
    if not stored:
        raise ConfigError(f"lora.path={folder} has no tensors in its {TENSORS}. Save the adapter again.")
    if differences := sorted(stored ^ {pair for pairs in expected for pair in pairs}):
        raise ConfigError(
            f"lora.path={folder} does not fit the linear layers in the blocks of model.path, at {differences[0][0]}. "
            "Name the model that it was trained on. Or merge it with PEFT, and name the result as model.path."
        )
    return adapter


def peft_tensors(folder: Path) -> dict[str, Stored]:
    """By their names from `layers.` on. What comes before that depends on the class that held the model."""
    try:
        found = stored_tensors([folder / TENSORS], None)
    except ConfigError as error:
        raise ConfigError(*(each.replace("model.path", "lora.path") for each in error.problems)) from None
    return {(match[1] if (match := _IN_A_LAYER.fullmatch(name)) else name): each for name, each in found.items()}
