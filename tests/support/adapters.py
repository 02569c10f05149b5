"""Adapters that PEFT makes and loads. It uses nothing from miles."""

import json
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForImageTextToText

from tests.support.reference import load_model


def load_base(folder):
    """As the class that its config names."""
    if "text_config" in json.loads((folder / "config.json").read_text()):
        return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return load_model(folder)


def write_adapter(model_folder, folder, only=None, **settings):
    """On the linear layers and experts of the text model's blocks, or `only` on some. Its B is not zero."""
    model = load_base(model_folder)

    def wanted(name):
        return ".layers." in name and "vis" not in name and name.endswith(only or ("",))

    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear) and wanted(name)]
    experts = [
        name for name, each in model.named_parameters() if ".experts." in name and each.ndim == 3 and wanted(name)
    ]
    targets = {"target_modules": [name for name in linear if "expert_gate" not in name], "target_parameters": experts}
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6} | targets | settings))
    for name, parameter in adapted.named_parameters():
        parameter.data += ("lora_B" in name) * 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    # PEFT 0.22 shortens a long list to names that it takes for the experts' when it loads them.
    saved = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(saved | targets))
    return folder


def load_adapter(model_folder, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return PeftModel.from_pretrained(load_base(model_folder), folder, is_trainable=True)


def factors_of(adapted):
    return {name: each for name, each in adapted.state_dict().items() if "lora_" in name}
