"""Passes that only a GPU's engine makes."""

from types import SimpleNamespace

import pytest

from miles.engine.images import _features


@pytest.mark.parametrize("inputs", [None, [SimpleNamespace(placed=[])]])
def test_a_pass_over_drafted_tokens_has_no_images(inputs):
    verify = SimpleNamespace(is_extend=lambda: True, is_target_verify=lambda: True)
    lengths = {"extend_seq_lens_cpu": None, "extend_prefix_lens_cpu": None}
    assert _features(None, SimpleNamespace(forward_mode=verify, mm_inputs=inputs, **lengths)) is None
