import pytest
import torch

from miles.devices.offload import FileStore, HostStore, Offloader


@pytest.mark.parametrize("kind", ["file", "host", pytest.param("pinned", marks=pytest.mark.gpu)])
def test_tensors_and_their_views_come_back_the_same(tmp_path, kind):
    store = FileStore(tmp_path) if kind == "file" else HostStore(pinned=kind == "pinned", page_bytes=64)
    offloader, device = Offloader(store), "cuda" if kind == "pinned" else "cpu"
    whole, half = torch.randn(101, device=device), torch.randn(7, device=device).bfloat16()
    view, scratch = whole[10:30].view(4, 5), torch.ones(3, device=device)
    for _ in range(2):
        expected = [whole.mul_(2).clone(), half.clone(), view.clone()]
        assert offloader.discard([scratch]) == 12
        assert offloader.move([half]) == 14
        assert offloader.move([view, whole, half]) == 404
        assert [tensor.untyped_storage().nbytes() for tensor in (whole, half, scratch)] == [0, 0, 0]
        offloader.restore()
        torch.testing.assert_close([whole, half, view], expected, rtol=0, atol=0)
        assert scratch.tolist() == [0, 0, 0]
    offloader.close()
