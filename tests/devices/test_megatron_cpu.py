import pytest
import torch

from miles.devices import megatron_cpu


@pytest.mark.filterwarnings("ignore:::megatron")
def test_only_megatron_takes_the_cpu_for_cuda():
    megatron_cpu.install()
    megatron_cpu.install()
    from megatron.core.optimizer import clip_grads

    weight = torch.nn.Parameter(torch.zeros(1))
    weight.grad = torch.tensor([4.0])
    # This asserts that the gradient's type is CUDA's, and makes a tensor with device="cuda".
    clip_grads.clip_grad_by_total_norm_fp32([weight], max_norm=1.0, total_norm=4.0)
    assert weight.grad.item() == pytest.approx(1.0)
    assert weight.type() == "torch.FloatTensor"
    assert clip_grads.torch.device("cuda", 0).type == "cpu"
    assert torch.device("cuda", 0).type == "cuda"
