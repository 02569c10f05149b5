import pytest
import torch

from miles.devices.copying import copy_each


def random_bytes(count):
    return torch.randint(256, (count,), dtype=torch.uint8, generator=torch.Generator().manual_seed(count))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_bit_is_copied_and_nothing_around_it_is_touched(dtype):
    """Random bytes hold every kind of NaN. Some of the sizes and offsets are no multiple of a cache line."""
    sizes = [0, 64, 2**18, 2**18 + 4, 2**21, 2**22 + 64]
    cases = [(size, start, read) for size in sizes for start in (64, 68) for read in (0, dtype.itemsize, 4)]
    wholes = [torch.zeros(start + size + 64, dtype=torch.uint8) for size, start, _ in cases]
    sources = [random_bytes(read + size)[read:] for size, _, read in cases]
    targets = [whole[start:-64] for whole, (_, start, _) in zip(wholes, cases, strict=True)]

    copy_each([each.view(dtype) for each in targets], [each.view(dtype) for each in sources])

    for whole, source, (_, start, _) in zip(wholes, sources, cases, strict=True):
        assert whole[start:-64].equal(source)
        assert not whole[:start].any() and not whole[-64:].any()


def test_values_are_copied_between_layouts_and_types():
    source = torch.arange(2**18, dtype=torch.float32).view(512, 512)
    sources = [source.T, source, source, source, source[0]]
    targets = [torch.zeros(512, 512), torch.zeros(512, 512).T, torch.zeros(512, 1024)[:, :512]]
    targets += [torch.zeros(512, 512, dtype=torch.int32), torch.zeros(512, 512)]

    copy_each(targets, sources)

    for target, each in zip(targets, sources, strict=True):
        assert (target == each).all()
