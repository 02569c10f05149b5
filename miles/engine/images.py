"""Shows images to SGLang's text model: they come with a request's ids, and our own tower computes them.

SGLang 0.5.23 has classes for some vision models. They resize and tokenize a request again, so the trainer could
get other pixels and ids, and they keep an image's embedding through a weight update. Here nothing outlives a pass.
"""

import base64
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from miles.engine.adapter import Loaders
from miles.engine.request import IMAGES, STARTS
from miles.image import Image
from miles.models.vision.forward import TowerModule, pixels_of
from miles.models.vision.places import Placed, positions
from miles.models.vision.tower import MODULE, Tower, parameter_name

_FIRST_KEY = 2**62  # With 60 bits of an image's digest, its tokens' id in the prefix cache.


def take_images(request: Any, tower: Tower) -> None:
    """Turns those in a request's parameters into the inputs that SGLang's scheduler carries to each pass."""
    from sglang.srt.managers.schedule_batch import MultimodalInputs

    given = request.sampling_params.custom_params or {}
    if IMAGES not in given:
        return
    starts, placed, ids = iter(given.pop(STARTS)), [], np.array(request.input_ids, np.int64)
    for image in (Image(base64.b64decode(each)) for each in given.pop(IMAGES)):
        grid = tower.sizing.grid(image.size)
        placed.append(Placed(image, grid, tuple(itertools.islice(starts, grid.tiles))))
        ids[placed[-1].places] = _FIRST_KEY + int(image.digest[:15], 16)
    request.mm_inputs = inputs = MultimodalInputs(mm_items=[], padded_input_ids=ids.tolist())
    inputs.placed = placed
    if tower.sections:
        found = torch.from_numpy(positions(len(ids) + 1, placed))
        inputs.mrope_positions, inputs.mrope_position_delta = found[:-1].T, found[-1:, :1] - len(ids)


def add_tower(module: Any, tower: Tower) -> Loaders:
    """Every tensor-parallel rank gets all of it."""
    from sglang.srt.layers.layer_boundary.residual.batch import add_to_output

    embed, forward = module.model.embed_tokens, module.forward
    own = TowerModule(tower, embed.weight.dtype, embed.weight.device).requires_grad_(False)
    module.add_module(MODULE, own)
    deep: list[Tensor] = []  # During a pass with images, what follows each of the first layers.

    @functools.wraps(forward)
    def seeing(input_ids: Tensor, positions: Tensor, forward_batch: Any, **options: Any) -> Any:
        if found := _features(own, forward_batch):
            places, features = found
            embedded = embed(input_ids.index_fill(0, places, tower.pad_id))
            options["input_embeds"] = embedded.index_copy(0, places, features[:, 0])
            deep.extend(torch.zeros_like(embedded).index_copy_(0, places, x) for x in features.unbind(1)[1:])
        try:
            return forward(
                input_ids, forward_batch.mrope_positions if tower.sections else positions, forward_batch, **options
            )
        finally:
            deep.clear()

    def add_after(index: int, _: Any, arguments: Sequence[Any], hidden: Tensor) -> Tensor:
        return add_to_output(hidden, arguments[2], deep[index]) if deep else hidden

    for index in range(len(tower.deep_blocks)):
        module.model.layers[index].register_forward_hook(functools.partial(add_after, index))
    module.forward = torch.no_grad()(seeing)
    parameters = {each.tensor: own.get_parameter(parameter_name(each.tensor)) for each in tower.weights}
    return {name: functools.partial(_load, parameter) for name, parameter in parameters.items()}


def _features(module: TowerModule, batch: Any) -> tuple[Tensor, Tensor] | None:
    """The places in this pass that images have, and the tower's outputs there. What is cached is not in the pass."""
    if not (batch.forward_mode.is_extend() and any(batch.mm_inputs or ())) or batch.forward_mode.is_target_verify():
        return None  # SGLang counts a pass over drafted tokens as an extension, and gives it no lengths.
    wanted: dict[Image, list[tuple[Any, Any]]] = {}
    lengths = batch.extend_seq_lens_cpu
    requests = zip(batch.mm_inputs, batch.extend_prefix_lens_cpu, lengths, np.cumsum([0, *lengths]), strict=False)
    for inputs, cached, length, offset in requests:
        for placed in inputs.placed if inputs else ():
            places = placed.places - cached
            if len(rows := np.flatnonzero((places >= 0) & (places < length))):
                wanted.setdefault(placed.image, []).append((offset + places[rows], rows))
    if not wanted:
        return None
    device, features = batch.input_ids.device, []
    for pixels, uses in zip(pixels_of(module.tower, list(wanted)), wanted.values(), strict=True):
        features.append(module(pixels.to(device))[np.concatenate([rows for _, rows in uses])])
    at = np.concatenate([places for uses in wanted.values() for places, _ in uses])
    return torch.tensor(at, device=device), torch.cat(features)


def _load(parameter: Tensor, tensor: Tensor) -> None:
    parameter.data.copy_(tensor.reshape(parameter.shape))
