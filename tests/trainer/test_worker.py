"""One rank in this process, as the in-process backend runs it."""

import contextlib
import itertools
import json
import math
import multiprocessing

import pytest
import torch
from transformers import AutoTokenizer

from miles.errors import BracketError, ConfigError, MilesError
from miles.models import read_model_spec
from miles.trainer import checkpoint_bytes, estimate_memory, export
from miles.trainer.worker import TrainerWorker
from tests.support.batches import (
    OPTIM,
    TEMPERATURE,
    as_rows,
    loaded_worker,
    make_groups,
    make_spec,
    rendezvous_seconds,
    run_steps,
    tensors_left_by_a_step,
    train,
    weights,
)
from tests.support.models import write_model
from tests.support.reference import load_model, logprobs, replay

pytestmark = pytest.mark.filterwarnings("ignore:::megatron")


@pytest.fixture
def start(tiny_model, tmp_path):
    stores = (tmp_path / f"store{n}" for n in itertools.count())

    def start(folder=tiny_model, checkpoint=None, weights_only=False, **settings):
        return loaded_worker(make_spec(folder, **settings), 0, 1, next(stores), checkpoint, weights_only=weights_only)

    return start


def new_folder(path):
    path.mkdir()
    return path


def with_true_logprobs(groups, folder, temperature):
    model = load_model(folder)
    for sample in (sample for group in groups for sample in group.samples):
        sample.logprobs = logprobs(model, sample.prompt_ids, sample.response_ids, temperature).tolist()
    return groups


def flattened(groups):
    for sample in (sample for group in groups for sample in group.usable):
        sample.reward = 1.0
    return groups


def poisoned(version):
    groups = make_groups(version)
    groups[0].samples[3].logprobs[0] = math.nan  # An off-policy token, so it reaches the gradient.
    return groups


def assert_matches(tensors, model):
    torch.testing.assert_close(tensors, model.state_dict(), rtol=0, atol=OPTIM["lr"] / 100)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.5])
def test_trie_logprobs_equal_those_of_unshared_sequences(start, tiny_model, temperature):
    groups = with_true_logprobs(make_groups(0), tiny_model, temperature)
    with start(temperature=temperature) as worker:
        assert train(worker, groups)["train/logprob_abs_diff"] < 2e-6


def test_padding_of_the_vocabulary_is_outside_the_softmax(ranks, tmp_path):
    folder = write_model(tmp_path / "model", vocab_size=61, tokenizer_size=50)
    steps = {0: with_true_logprobs(make_groups(0), folder, TEMPERATURE)}
    [([metrics], _), _] = ranks.run(2, run_steps, make_spec(folder, tp=2), steps)
    assert metrics["train/logprob_abs_diff"] < 2e-6


def test_the_on_policy_gap_covers_only_tokens_of_the_present_version(start, tiny_model):
    groups = with_true_logprobs(make_groups(0), tiny_model, TEMPERATURE)
    groups[0].samples[3].logprobs[0] -= 5
    with start() as worker:
        metrics = train(worker, groups)
        assert metrics["train/on_policy_logprob_abs_diff"] < 2e-6 < 0.05 < metrics["train/logprob_abs_diff"]
        assert "train/on_policy_logprob_abs_diff" not in train(worker, groups, version=1)


def test_without_the_correction_the_engines_logprobs_are_not_used(start, tiny_model):
    options = {"off_policy_correction": False}
    expected, _ = replay(tiny_model, [as_rows(poisoned(0))], temperature=TEMPERATURE, **OPTIM, **options)
    with start(algorithm={"off_policy_correction": "none"}) as worker:
        train(worker, poisoned(0))
        assert_matches(weights(worker), expected)


@pytest.mark.parametrize(("world_size", "layout"), [(1, {}), (4, {"pp": 2}), (4, {"tp": 2, "cp": 2})])
def test_a_step_with_no_gradient_is_adamw_on_zeros_and_still_measures_the_gap(ranks, tiny_model, world_size, layout):
    steps = {0: make_groups(0), 1: flattened(make_groups(1)), 2: [], 3: make_groups(3)}
    rows = [as_rows(groups) for groups in steps.values()]
    expected, _ = replay(tiny_model, rows, temperature=TEMPERATURE, **OPTIM)
    [(metrics, tensors), *_] = ranks.run(world_size, run_steps, make_spec(tiny_model, **layout), steps)
    assert_matches(tensors, expected)
    assert metrics[1]["train/grad_norm"] == 0 < metrics[1]["train/logprob_abs_diff"]


def test_a_non_finite_gradient_skips_the_update_on_every_rank(ranks, tiny_model):
    expected = load_model(tiny_model)
    for metrics, tensors in ranks.run(4, run_steps, make_spec(tiny_model, pp=2), {0: poisoned(0)}):
        assert metrics[0]["train/skipped"] == 1
        torch.testing.assert_close(tensors, expected.state_dict(), rtol=0, atol=0)


def test_three_skipped_updates_in_a_row_stop_the_job_across_a_resume(start, tmp_path):
    with start() as worker:
        steps = [poisoned(0), poisoned(0), make_groups(0), poisoned(0), poisoned(0)]
        assert [train(worker, groups)["train/skipped"] for groups in steps] == [1, 1, 0, 1, 1]
        worker.save_model(new_folder(tmp_path / "saved"))
    with start(checkpoint=tmp_path / "saved") as worker, pytest.raises(MilesError, match="not finite in 3 steps"):
        train(worker, poisoned(0))


@pytest.mark.parametrize(
    ("algorithm", "without_gradient"),
    [({}, 0), ({"name": "gspo"}, 0), ({"kl_loss_coef": 1}, 0), ({"minibatches": 2}, 1), ({"kl_reward_coef": 1}, 1)],
)
def test_the_policy_makes_a_pass_for_old_logprobs_only_if_it_must(start, algorithm, without_gradient):
    passes = []
    with start(algorithm=algorithm, max_tokens_per_microbatch=1000) as worker:
        worker._state.network.module.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
        train(worker, make_groups(0))
    assert passes == [False] * without_gradient + [True] * algorithm.get("minibatches", 1)


@pytest.mark.parametrize("algorithm", [{"name": "ppo", "kl_reward_coef": 1}, {"name": "gspo", "minibatches": 2}])
def test_a_step_with_no_scored_token_changes_no_weight(start, algorithm):
    groups = make_groups(0)
    for sample in (sample for group in groups for sample in group.samples):
        sample.loss_mask = [0] * len(sample.loss_mask)
    with start(algorithm=algorithm, optim={"weight_decay": 0}) as worker:
        before = weights(worker)
        assert train(worker, groups)["train/grad_norm"] == 0
        torch.testing.assert_close(weights(worker), before, rtol=0, atol=0)


def test_out_of_memory_names_the_key_and_the_bracket_still_closes(start):
    with start() as worker:
        last_layer = worker._state.network.module.decoder.layers[-1]
        with last_layer.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8)):
            with pytest.raises(MilesError, match=r"out of memory.*trainer.max_tokens_per_microbatch from 48"):
                train(worker, make_groups(0))
            assert worker.offload(move=True) > 0


def test_the_bracket_is_enforced(start, tmp_path):
    with start() as worker:
        updates = [lambda: train(worker, make_groups(0)), lambda: worker.save_model(tmp_path)]
        worker.offload_optimizer()
        for call in updates:
            with pytest.raises(BracketError, match="after offload_optimizer"):
                call()
        worker.offload(move=False)
        for call in [*updates, lambda: weights(worker), lambda: worker.export_hf(tmp_path), lambda: worker.load(None)]:
            with pytest.raises(BracketError, match="between onload and offload"):
                call()


def test_a_failed_load_names_its_cause_and_the_bracket_still_closes(start, tmp_path):
    with start() as worker:
        worker.save_model(new_folder(tmp_path / "saved"))
    other = make_spec(write_model(tmp_path / "other", intermediate_size=32))
    with contextlib.closing(TrainerWorker(other, 0, 1)) as worker:
        worker.start(tmp_path / "store")
        worker.onload()
        with pytest.raises(ConfigError, match="is not of the model"):
            worker.load(tmp_path / "saved")
        with pytest.raises(ConfigError, match=r"\.metadata is missing"):
            worker.load(tmp_path)
        assert worker.offload(move=True) == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offload_moves_what_was_estimated_and_changes_nothing(start, dtype):
    results = []
    for move in (False, True):
        with start(dtype=dtype) as worker:
            spec = worker.spec
            memory = estimate_memory(spec.model, spec.layout, spec.optim, spec.roles, dtype, "cpu", 1)
            train(worker, make_groups(0))
            assert worker.offload(move) == pytest.approx(move * (memory.parameters + memory.optimizer), rel=0.01)
            worker.onload()
            train(worker, make_groups(1), 1)
            results.append(weights(worker))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_offload_really_frees_memory_and_says_so_if_it_does_not(start, tmp_path, monkeypatch):
    with start(write_model(tmp_path / "model", vocab_size=61, intermediate_size=2**15)) as worker:
        train(worker, flattened(make_groups(0)))
        worker.device.empty_cache()
        before = worker.device.resident_bytes()
        worker.offload(move=True)
        assert before - worker.device.resident_bytes() > 0.9 * 16 * worker.spec.model.num_parameters
        assert list(worker.spec.scratch.iterdir()) == []
        worker.onload()
        monkeypatch.setattr(worker.device, "resident_bytes", lambda: before)
        with pytest.raises(MilesError, match="fell by only 0 MiB"):
            worker.offload(move=True)


def test_a_background_save_holds_the_state_of_its_call(start, tmp_path):
    children = multiprocessing.active_children()
    with start() as worker:
        train(worker, make_groups(0))
        saved = weights(worker)
        worker.save_model(new_folder(tmp_path / "saved"), background=True)
        train(worker, make_groups(1), 1)
        worker.offload(move=True)
        assert worker.finish_save(block=True) and worker.finish_save(block=False)
        assert multiprocessing.active_children() == children
    with start(checkpoint=tmp_path / "saved") as worker:
        torch.testing.assert_close(weights(worker), saved, rtol=0, atol=0)
    size = sum(path.stat().st_size for path in (tmp_path / "saved").iterdir())
    assert size == pytest.approx(checkpoint_bytes(worker.spec.model, "float32", worker.spec.roles), rel=0.2)


def test_a_failed_background_save_is_raised(start, tmp_path):
    (new_folder(tmp_path / "saved") / "__0_0.distcp").symlink_to(tmp_path / "absent" / "file")
    with start() as worker:
        worker.save_model(tmp_path / "saved", background=True)
        with pytest.raises(RuntimeError, match="Cannot write the checkpoint"):
            worker.finish_save(block=True)


def test_weights_only_starts_a_fresh_optimizer(start, tmp_path):
    with start() as worker:
        train(worker, make_groups(0))
        worker.save_model(new_folder(tmp_path / "saved"))
        worker.export_hf(tmp_path / "hf")
    expected, _ = replay(tmp_path / "hf", [as_rows(make_groups(0))], temperature=TEMPERATURE, **OPTIM)
    with start(checkpoint=tmp_path / "saved", weights_only=True) as worker:
        train(worker, make_groups(0))
        assert_matches(weights(worker), expected)


@pytest.mark.parametrize("cpu_offload", [False, True])
def test_master_weights_add_up_updates_too_small_for_bfloat16(start, cpu_offload):
    # Near 1, bfloat16 has steps of at least 2**-8, and Adam moves a weight by about lr at most.
    with start(dtype="bfloat16", optim={"lr": 1e-3, "cpu_offload": cpu_offload}) as worker:
        norms = [weights(worker)["model.norm.weight"]]
        for _ in range(6):
            train(worker, make_groups(0))
            norms.append(weights(worker)["model.norm.weight"])
    assert torch.equal(norms[0], norms[1]) and not torch.equal(norms[0], norms[-1])


def test_a_large_export_is_sharded_and_loads_in_transformers(start, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 50_000)
    with start(dtype="bfloat16") as worker:
        worker.export_hf(tmp_path / "hf")
    assert len(list((tmp_path / "hf").glob("model-*-of-*.safetensors"))) > 2
    assert json.loads((tmp_path / "hf" / "config.json").read_text())["dtype"] == "bfloat16"
    assert read_model_spec(tmp_path / "hf").tensors() == worker.spec.model.tensors()
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template
    assert_matches(load_model(tmp_path / "hf").state_dict(), load_model(tiny_model).bfloat16().float())


def test_the_ranks_wait_for_each_other_longer_than_any_call_may_take_by_default(ranks, tiny_model):
    assert min(ranks.run(2, rendezvous_seconds, make_spec(tiny_model))) > 3600


def test_an_offloaded_model_with_experts_keeps_no_graph_and_no_buffer(ranks, tmp_path):
    spec = make_spec(write_model(tmp_path / "model", "qwen3_moe"), tp=2)
    for left, graphs in ranks.run(2, tensors_left_by_a_step, spec, make_groups(0)):
        assert graphs == 0 and left < 16_000  # The generators' states.
