import torch

from miles.devices.checksum import MODULUS, checksum
from miles.devices.sglang_cpu.draw import draw

ROWS = 20_000


def test_draws_follow_the_weights():
    weights = torch.tensor([0.3, 0.0, 0.05, 0.15, 0.0, 0.1, 0.4])
    drawn = draw(weights.expand(ROWS, -1), [row // 100 for row in range(ROWS)], [row % 100 for row in range(ROWS)])
    shares = drawn.bincount(minlength=7) / ROWS
    assert ((shares - weights).abs() <= 4 * (weights * (1 - weights) / ROWS).sqrt()).all()


def test_rounding_does_not_change_a_draw():
    logits = torch.randn(200, 5000, generator=torch.Generator().manual_seed(0))
    nudged = logits + 1e-5 * logits.roll(1, 0)
    seeds, positions = list(range(200)), [0] * 200
    assert draw(logits.softmax(-1), seeds, positions).equal(draw(nudged.softmax(-1), seeds, positions))


def test_checksums_of_shards_add_up_and_notice_one_bit():
    for dtype in (torch.float32, torch.bfloat16):
        whole = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
        assert sum(checksum(part) for part in whole.chunk(2, 1)) % MODULUS == checksum(whole)
        assert checksum(whole.float()) == checksum(whole)
        changed = whole.clone()
        changed[0, 0] = changed[0, 0].nextafter(changed[0, 0] + 1)
        assert checksum(changed) != checksum(whole)
