"""The folder that SGLang is started on: a model's own files, under a config.json for its unquantized text model."""

import json
from pathlib import Path

from miles.models import ModelSpec
from miles.models.folder import INDEX, SIDE_FILES, unquantized_config, weight_names
from miles.models.hf_config import text_only_config


def link_model(model: ModelSpec, dtype: str, folder: Path, *, with_weights: bool) -> Path:
    """Makes `folder`. Weights that are not to be read stay out, since SGLang would guess a quantization from them."""
    folder.mkdir()
    config = text_only_config(unquantized_config(model, dtype), model.tower)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    names = [str(path.relative_to(model.folder)) for pattern in SIDE_FILES for path in model.folder.glob(pattern)]
    if with_weights:
        names += weight_names(model.folder) + [INDEX] * (model.folder / INDEX).exists()
    for name in set(names) - {"config.json"}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(model.folder / name)
    return folder
