import dataclasses
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from miles.algorithms.catalog import roles_of
from miles.config.training import AlgorithmConfig, OptimConfig
from miles.models import read_model_spec
from miles.models.hf_config import parse_config
from miles.trainer import Layout, estimate_memory, layout_problems
from miles.trainer.layout import stage_layers
from miles.trainer.rank.shards import Box, Shard


def qwen3_moe(**config):
    shape = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2}
    return parse_config(None, "m", {"model_type": "qwen3_moe"} | shape | experts | config, {})


@pytest.mark.parametrize(
    ("experts", "world_size", "layout", "problem"),
    [
        (0, 3, {"tp": 3}, "trainer.tp=3 does not divide the model's 4 attention heads. Use 1 or 2."),
        (0, 4, {"tp": 4}, "trainer.tp=4 does not divide the model's 2 key-value heads. Use 1 or 2."),
        (0, 3, {"pp": 3}, "trainer.pp=3 is more than the model's 2 layers. Use 1 to 2."),
        (0, 2, {"ep": 2}, "trainer.ep=2 needs a model with experts"),
        (4, 3, {"ep": 3}, "trainer.ep=3 does not divide the model's 4 experts. Use 1, 2 or 4."),
        (4, 2, {"tp": 2, "ep": 2}, "trainer.ep=2 does not divide the trainer's 2 devices"),
        (0, 3, {"cp": 2}, "placement.trainer_devices a multiple of 2"),
    ],
)
def test_an_impossible_layout_names_its_key_and_what_works(experts, world_size, layout, problem):
    model = qwen3_moe(mlp_only_layers=[] if experts else [0, 1])
    [found] = layout_problems(model, Layout(**layout), world_size)
    assert problem in found
    assert layout_problems(model, Layout(), world_size) == []


@pytest.mark.parametrize("odd", ["intermediate_size", "moe_intermediate_size"])
def test_every_kind_of_layer_must_divide(odd):
    [found] = layout_problems(qwen3_moe(mlp_only_layers=[0], **{odd: 33}), Layout(tp=2), 2)
    assert "does not divide the model's 33 MLP units. Use 1." in found


def test_context_parallelism_must_divide_a_delta_nets_heads_and_says_why():
    model = parse_config(None, "m", {"model_type": "qwen3_5_text"}, {})
    assert layout_problems(model, Layout(tp=2, cp=8), 16) == []
    [found] = layout_problems(model, Layout(tp=2, cp=3), 6)
    assert "16 key heads" in found and "A recurrence needs whole sequences" in found


def test_the_fullest_stage_counts_wherever_it_is():
    def memory(dense):
        model = qwen3_moe(mlp_only_layers=dense, intermediate_size=10**6)
        return estimate_memory(model, Layout(pp=2), OptimConfig(), roles_of(AlgorithmConfig()), "bfloat16", "cuda", 2)

    none, last, both = memory([]), memory([1]), memory([0, 1])
    assert none.parameters < last.parameters == both.parameters
    assert both.per_token / 2 < last.per_token < both.per_token  # The first stage has two micro-batches in flight.


def test_spare_layers_go_to_the_first_stages():
    assert [len(layers) for layers in stage_layers(30, 4)] == [8, 8, 7, 7]


def test_replicas_share_the_optimizer_and_cpu_offload_moves_it_to_the_host(tiny_model):
    model = read_model_spec(tiny_model)
    plain, offloaded = (
        estimate_memory(
            model, Layout(), OptimConfig(cpu_offload=host), roles_of(AlgorithmConfig()), "bfloat16", "cpu", 4
        )
        for host in (False, True)
    )
    count = model.num_parameters
    assert dataclasses.astuple(plain)[:4] == (2 * count, 4 * count, 3 * count, 0)
    assert dataclasses.astuple(offloaded)[:4] == (2 * count, 4 * count, 0, 3 * count)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([(7,), (4, 5), (3, 1)]), st.integers(0, 6), st.lists(st.integers(0, 30), max_size=4))
def test_any_cut_of_a_parameter_gives_boxes_that_cover_a_shard_once(shape, start, cuts):
    parameter, box = torch.arange(1.0, 31), Box((2,) * len(shape), shape)
    shard, whole = Shard("name", box, "parameter", start, False, False), torch.zeros([9] * len(shape))
    edges = sorted({0, 30, *cuts})
    for first, stop in itertools.pairwise(edges):
        for part, data in shard.within(parameter[first:stop], first):
            whole[part.slices] += data
    assert torch.equal(whole[box.slices], shard.view(parameter))
    assert whole.count_nonzero() == math.prod(shape)
