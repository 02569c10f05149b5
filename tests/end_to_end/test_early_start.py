"""The trainer starts on a step's first groups while the rest generate, and long replies stay in depots."""

import signal

import pytest
import torch

from tests.support.models import write_model
from tests.support.runs import Run, shared_files, train, weights_of
from tests.support.tasks import PLUGINS
from tests.support.watching import assert_timeline_agrees

LR, LARGE = 1e-3, PLUGINS.with_name("as_if_large.py")


@pytest.fixture(scope="module")
def settings(task, tmp_path_factory):
    """One token in about 250 ends a reply, so a third of them are long enough for a depot."""
    model = write_model(tmp_path_factory.mktemp("model"), vocab_size=251, max_position_embeddings=512)
    return task | {
        "model.path": model,
        "reward.function": f"{PLUGINS}:varied",
        "rollout.prompts_per_step": 8,
        "rollout.samples_per_prompt": 2,
        "rollout.max_new_tokens": 280,
        "rollout.hooks": f"{LARGE}:Hooks",
        "rollout.filter": f"{LARGE}:noting_depots",
        "placement.mode": "split",
        "trainer.max_tokens_per_microbatch": 300,
        "optim.lr": LR,
        "optim.eps": 1e-6,
        "checkpoint.every": 1,
        "run.steps": 3,
    }


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    return train(tmp_path_factory.mktemp("early") / "run", settings)


def assert_trained_as_a_whole(run, settings):
    run.assert_equals_plain_training(settings["model.path"], LR, eps=1e-6)
    run.assert_each_prompt_once()


def test_parts_and_stored_replies_make_the_update_of_plain_transformers(unbroken, settings):
    assert_trained_as_a_whole(unbroken, settings)
    assert_timeline_agrees(unbroken)
    assert all(record["train/parts"] > 2 for record in unbroken.steps)
    rows = [row for step in (1, 2, 3) for row in unbroken.samples(step)]
    assert {(len(row["response_ids"]) >= 256, row["metadata"]["stored"]) for row in rows} == {
        (True, True),
        (False, False),
    }
    assert all(len(row["response"].split()) > 0.9 * len(row["response_ids"]) - 3 for row in rows)
    assert "Warning" not in unbroken.output


@pytest.mark.slow
def test_a_stop_in_mid_step_and_a_depots_death_change_no_bit(unbroken, settings, tmp_path):
    held, before = tmp_path / "held", shared_files()
    own = settings | {"reward.function": f"{PLUGINS}:longest_waits", "run.grace_s": 1}
    with Run(tmp_path / "run", own, {"HOLD_STEP": "2", "HOLD_FILE": str(held)}) as stopped:
        stopped.until(held.exists, "the tail of step 2")
        stopped.descendants()
        stopped.process.send_signal(signal.SIGTERM)
        stopped.finish(75).assert_nothing_left(before)
    assert len(stopped.steps) == 1
    held.unlink()
    with Run(tmp_path / "run", own, {"HOLD_STEP": "3", "HOLD_FILE": str(held)}) as run:
        run.until(held.exists, "the tail of step 3")
        run.worker("depot-1").kill()
        held.with_suffix(".done").touch()
        held.unlink()
        run.finish()
    assert "Starting again from step 2" in run.output
    run.assert_each_prompt_once()
    torch.testing.assert_close(weights_of(run.folder / "hf"), weights_of(unbroken.folder / "hf"), rtol=0, atol=0)


@pytest.mark.slow
def test_colocated_ranks_start_on_a_large_batch_while_the_rest_is_packed(settings, tmp_path):
    run = train(tmp_path / "run", settings | {"placement.mode": "colocate", "placement.trainer_devices": 2})
    assert_trained_as_a_whole(run, settings)
    assert [record["train/parts"] for record in run.steps] == [2, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["eager", "repeatable"])
def test_with_overlap_and_two_replicas(settings, tmp_path, start):
    layout = {"placement.mode": "overlap", "placement.trainer_devices": 2, "placement.rollout_devices": 4}
    own = {"trainer.early_start": start, "placement.offload": "always", "trainer.max_tokens_per_microbatch": 150}
    own |= {
        "rollout.prompts_per_step": 12,
        "rollout.max_new_tokens": 480,
        "rollout.over_sampling": 2 * (start == "eager"),
    }
    run = train(tmp_path / "run", settings | layout | own)
    run.assert_equals_plain_training(settings["model.path"], LR, eps=1e-6)
    assert any(record["train/parts"] > 1 for record in run.steps)
