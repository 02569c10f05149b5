"""Computes a tower. The trainer and the engine both run this, on the same pixels."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

from miles.image import Image
from miles.models.vision.tower import Tower, parameter_name

_DECODERS = 4  # Pillow lets other threads run while it decodes and resizes.


def pixels_of(tower: Tower, images: Sequence[Image]) -> Iterator[Tensor]:
    """On the host. The later ones are decoded while the caller works on the first."""
    with ThreadPoolExecutor(_DECODERS, thread_name_prefix="image") as threads:
        yield from map(torch.from_numpy, threads.map(tower.sizing.pixels, images))


class TowerModule(torch.nn.Module):
    """A tower's parameters, which start as zeros, and its forward pass."""

    def __init__(self, tower: Tower, dtype: torch.dtype, device: torch.device | None = None) -> None:
        super().__init__()
        self.tower, self._dtype = tower, dtype
        for weight in tower.weights:
            parameter = torch.nn.Parameter(torch.zeros(weight.shape, dtype=dtype, device=device))
            self.register_parameter(parameter_name(weight.tensor), parameter)

    def forward(self, pixels: Tensor) -> Tensor:
        """From one image's [tiles, height, width, 3] to [tokens, 1 + deep blocks, output_size]."""
        tower, names = self.tower, self.tower.names
        rows, columns = (side // tower.patch for side in pixels.shape[1:3])
        hidden = self._linear(names.patches, self._patches(pixels))
        if names.positions:
            hidden = hidden + self._learned_positions(names.positions, rows, columns)
        rotate = self._rotation(rows, columns, pixels.device)
        windows = _Windows(rows // tower.merge, columns // tower.merge, tower, pixels.device) if tower.window else None
        deep = {}
        for index in range(tower.depth):
            block = names.block.format(index)
            attend = windows.attend if windows and index not in tower.full_blocks else _attend
            hidden = hidden + self._attention(block, self._norm(block + names.norms[0], hidden), rotate, attend)
            hidden = hidden + self._feed_forward(block, self._norm(block + names.norms[1], hidden))
            if index in tower.deep_blocks:
                merger = [name.format(tower.deep_blocks.index(index)) for name in names.deep_merger]
                deep[index] = self._merged(hidden.reshape(-1, tower.width * tower.merge**2), *merger)
        return torch.stack([self._merged(hidden, *names.merger), *deep.values()], 1)

    def _patches(self, pixels: Tensor) -> Tensor:
        """[tiles, patches, numbers]. The patches of one token follow each other."""
        tower, side = self.tower, self.tower.patch
        channels = zip(pixels.unbind(-1), tower.mean, tower.std, strict=True)
        planes = torch.stack([(each.float() * tower.scale - mean) / std for each, mean, std in channels], -1)
        squares = planes.to(self._dtype).unflatten(2, (-1, side)).unflatten(1, (-1, side)).permute(0, 1, 3, 5, 2, 4)
        frames = squares[:, :, :, :, None].expand(-1, -1, -1, -1, tower.frames or 1, -1, -1)
        return self._by_token(frames.flatten(3))

    def _by_token(self, grid: Tensor) -> Tensor:
        """From [tiles, rows, columns, numbers]."""
        merge = self.tower.merge
        return grid.unflatten(2, (-1, merge)).unflatten(1, (-1, merge)).transpose(2, 3).flatten(1, 4)

    def _learned_positions(self, name: str, rows: int, columns: int) -> Tensor:
        table = self._get(name, "weight").float().T.unflatten(1, (self.tower.position_side, -1))
        stretched = F.interpolate(table[None], (rows, columns), mode="bilinear", align_corners=True)
        return self._by_token(stretched.permute(0, 2, 3, 1)).to(self._dtype)

    def _rotation(self, rows: int, columns: int, device: torch.device) -> Callable[[Tensor], Tensor]:
        """Half of the frequencies follow a patch's row, and half its column."""
        if not (theta := self.tower.rope_theta):
            return lambda heads: heads
        half = self.tower.width // self.tower.heads // 2
        frequencies = 1 / theta ** (torch.arange(0, half, 2, device=device).float() / half)
        places = torch.meshgrid(torch.arange(rows, device=device), torch.arange(columns, device=device), indexing="ij")
        angles = self._by_token((torch.stack(places, -1)[..., None] * frequencies).flatten(2)[None])[:, :, None]
        cos, sin = angles.cos(), angles.sin()

        def rotate(heads: Tensor) -> Tensor:
            first, second = heads.float().chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)

        return rotate

    def _attention(
        self, block: str, hidden: Tensor, rotate: Callable[[Tensor], Tensor], attend: Callable[..., Tensor]
    ) -> Tensor:
        projected = [self._linear(block + name, hidden) for name in self.tower.names.qkv]
        parts = projected if projected[1:] else projected[0].chunk(3, -1)
        query, key, value = (each.unflatten(-1, (self.tower.heads, -1)) for each in parts)
        return self._linear(block + self.tower.names.output, attend(rotate(query), rotate(key), value).flatten(2))

    def _feed_forward(self, block: str, hidden: Tensor) -> Tensor:
        first, *gated = (self._linear(block + name, hidden) for name in self.tower.names.ups)
        active = F.silu(first) * gated[0] if gated else F.gelu(first, approximate="tanh")
        return self._linear(block + self.tower.names.down, active)

    def _merged(self, hidden: Tensor, norm: str, *linear: str) -> Tensor:
        joined = self._norm(norm, hidden).reshape(-1, self.tower.width * self.tower.merge**2)
        return self._linear(linear[-1], F.gelu(self._linear(linear[0], joined)) if linear[1:] else joined)

    def _norm(self, name: str, hidden: Tensor) -> Tensor:
        weight, eps = self._get(name, "weight"), self.tower.eps
        if self.tower.has_rms_norms:
            return F.rms_norm(hidden.float(), weight.shape, None, eps).to(hidden.dtype) * weight
        return F.layer_norm(hidden, weight.shape, weight, self._get(name, "bias"), eps)

    def _linear(self, name: str, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self._get(name, "weight"), getattr(self, parameter_name(f"{name}.bias"), None))

    def _get(self, module: str, kind: str) -> Tensor:
        return self.get_parameter(parameter_name(f"{module}.{kind}"))


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """All are [sequences, patches, heads, head_dim]."""
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)


class _Windows:
    """Squares of an image's tokens that attend apart. Those at its edges are padded to the full size."""

    def __init__(self, rows: int, columns: int, tower: Tower, device: torch.device) -> None:
        self._shape, self._side = (rows, columns, tower.merge**2), tower.window
        self._mask = self._cut(torch.ones(1, rows * columns * tower.merge**2, 1, 1, device=device)).bool()

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (rows, columns, patches), side = self._shape, self._side
        result = _attend(self._cut(query), self._cut(key), self._cut(value), self._mask.permute(0, 2, 3, 1))
        squares = result.unflatten(1, (side, side, patches)).unflatten(0, (-(-rows // side), -1)).transpose(1, 2)
        return squares.flatten(2, 3).flatten(0, 1)[:rows, :columns].flatten(0, 2)[None]

    def _cut(self, heads: Tensor) -> Tensor:
        (rows, columns, _), side = self._shape, self._side
        grid = F.pad(heads[0].unflatten(0, self._shape), (0,) * 7 + (-columns % side, 0, -rows % side))
        return grid.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2).flatten(2, 4).flatten(0, 1)
