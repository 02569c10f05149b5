"""The plan for real models' shapes on GPUs that CI lacks."""

import pytest

from benchmarks.shapes import CONFIGS
from miles.cluster.placement import Node
from miles.devices.host import Host
from miles.errors import ConfigError
from miles.launch.request import read_request
from miles.models.hf_config import parse_config
from miles.plan.fit import fit_model
from miles.plan.memory import Offload

GIB = 1 << 30
QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "vocab_size": 151936, "num_key_value_heads": 8}
QWEN3 |= {
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
SMALL = QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072}  # 0.6B
MEDIUM = QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144}  # 1.7B


def fit(shape, gpu_gib, *overrides, gpus=1, host_gib=128, shared_gib=32):
    config = read_request(
        None, ["run.device=cuda", "model.dtype=bfloat16", "rollout.max_new_tokens=1024", *overrides]
    ).config
    node = Node("n", "n", Host("box", 16, host_gib * GIB, shared_gib * GIB, gpus, gpu_gib * GIB), gpus)
    return fit_model(config, parse_config(None, "model", shape, {}), None, [node], training=True).memory


def test_whatever_fits_stays_resident():
    assert fit(SMALL, 80).offload == Offload()
    assert fit(SMALL, 80, "placement.offload=always").offload == Offload(True, True, True)
    assert fit(MEDIUM, 40).offload.cache


def test_a_pool_offloads_everything_and_leaves_room_for_the_neighbours():
    assert fit(SMALL, 80, "placement.mode=split", "pool.name=a", gpus=2).offload == Offload(True, True, True)
    fit(SMALL, 24, "pool.name=a", "pool.jobs_per_device=1")
    with pytest.raises(ConfigError, match=r"a lower pool\.jobs_per_device"):
        fit(SMALL, 24, "pool.name=a")


def test_an_engine_that_gets_deltas_has_room_to_copy_two_layers_of_experts():
    def cache_bytes(transport):
        words = ["placement.mode=split", "placement.trainer_devices=12", "engine.tp=2", "weights.bucket_mib=1"]
        words += ["rollout.prompts_per_step=512", "rollout.max_new_tokens=8192", f"weights.transport={transport}"]
        memory = fit(CONFIGS["Qwen3-30B-A3B"], 79, *words, gpus=14, host_gib=1999, shared_gib=999)
        return memory.cache_tokens * memory.cache_bytes_per_token

    bucket, experts = 151936 * 2048 * 2, 128 * 3 * 768 * 2048 * 2  # The largest tensor, and one layer's.
    assert cache_bytes("broadcast") - cache_bytes("delta") == pytest.approx(2 * bucket + 2 * experts / 2, rel=1e-3)


def test_nothing_is_offloaded_from_a_device_that_is_not_shared():
    assert fit(SMALL, 80, "placement.mode=split", "placement.offload=always", gpus=2).offload == Offload()


def test_a_24_gb_card_trains_1_7b_only_with_the_optimizer_on_the_host():
    with pytest.raises(ConfigError, match=r"optim\.cpu_offload=true"):
        fit(MEDIUM, 22)
    plan = fit(MEDIUM, 22, "optim.cpu_offload=true")
    assert plan.trainer_bytes + plan.activation_bytes < 22 * GIB and plan.host_bytes > 19 * GIB


def test_the_micro_batch_and_the_cache_follow_the_free_memory():
    small, large = fit(SMALL, 22), fit(SMALL, 80, "rollout.prompts_per_step=64")
    assert small.microbatch_tokens < large.microbatch_tokens and small.cache_tokens < large.cache_tokens


def test_never_offloading_is_named_as_the_cause():
    with pytest.raises(ConfigError, match=r"placement\.offload=auto"):
        fit(MEDIUM, 37, "placement.offload=never")


def test_a_small_host_or_shared_memory_is_refused():
    with pytest.raises(ConfigError, match="host memory"):
        fit(MEDIUM, 22, "optim.cpu_offload=true", host_gib=16)
    with pytest.raises(ConfigError, match="--shm-size"):
        fit(SMALL, 80, shared_gib=1)


def test_the_host_holds_a_save_and_the_offloaded_state_at_once():
    plan = fit(MEDIUM, 80, "placement.offload=always")
    parameters = plan.engine_weight_bytes // 2
    assert plan.host_bytes == parameters * (2 + 12 + 14)  # The host copy, a save, and the offload.


def test_an_engine_of_its_own_leaves_what_sglang_would_and_room_for_a_broadcast():
    plan = fit(
        CONFIGS["Qwen3-4B"],
        79,
        "placement.mode=split",
        "rollout.prompts_per_step=512",
        "rollout.max_new_tokens=8192",
        "engine.tp=1",
        gpus=8,
        host_gib=999,
    )
    left = 79 * GIB - plan.engine_weight_bytes - plan.cache_tokens * plan.cache_bytes_per_token
    assert left == pytest.approx(10 * GIB + 2 * 151936 * 2560 * 2, rel=1e-3)


def test_each_of_nccls_groups_is_counted():
    one, replicas, divided = (fit(SMALL, 80, f"trainer.tp={tp}", gpus=gpus) for gpus, tp in [(1, 1), (4, 1), (4, 2)])
    assert one.overhead_bytes < replicas.overhead_bytes < divided.overhead_bytes


def test_there_is_room_for_the_longest_prompt_that_the_user_allows():
    short, long = (
        fit(SMALL, 80, "trainer.max_tokens_per_microbatch=1", f"data.max_prompt_tokens={n}") for n in (512, 8192)
    )
    assert long.activation_bytes > 4 * short.activation_bytes


def test_a_small_host_gets_a_layout_that_offloads_less():
    words = ["rollout.max_new_tokens=8192", "rollout.prompts_per_step=32", "data.max_prompt_tokens=2048"]
    assert fit(CONFIGS["Qwen3-4B"], 79, *words, gpus=8, host_gib=64).offload == Offload(cache=True)


@pytest.mark.parametrize("words", [["algorithm.name=sft"], ["agent.command=agent"]])
def test_conversations_and_episodes_get_room_for_the_whole_context_if_any_layout_has_it(words):
    assert fit(CONFIGS["Qwen3-8B"], 79, *words, gpus=8, host_gib=999).longest_sample == 40960
    fixed = fit(
        CONFIGS["Qwen3-8B"],
        79,
        *words,
        "trainer.tp=2",
        "trainer.pp=1",
        "trainer.cp=1",
        "trainer.recompute=false",
        gpus=8,
        host_gib=999,
    )
    assert fixed.longest_sample < fixed.allowed_sample == 40960
