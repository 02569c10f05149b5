"""A step, a loss, an array and a model that the trainer has never heard of."""

import dataclasses

import numpy as np
import pytest
import torch

from miles.trainer import pack
from miles.trainer.datum import Datum, StepBatch
from miles.trainer.spec import POLICY, Role
from tests.support.batches import TEMPERATURE, loaded_worker, make_spec
from tests.support.reference import load_model, logprobs

pytestmark = pytest.mark.filterwarnings("ignore:::megatron")

PROMPT, REPLIES, PULLS = [1, 2], [[7, 8, 9], [7, 5]], [np.array([1, 0, -2], np.float32), 0.5]


class Pull:
    sums, needs_entropy = ["loss", "drift"], False

    def __call__(self, outputs, arrays):
        return {"loss": outputs * arrays["pull"], "drift": (outputs - arrays["anchor"]).abs()}


def pull(trainer, batch):
    [update] = batch.updates
    sums = trainer.forward_backward(POLICY, update, Pull(), {"anchor": trainer.forward("anchor", [update])})
    trainer.optim_step(POLICY)
    return sums | {"pulls": trainer.array("pull").tolist()}


@pytest.fixture
def train(tiny_model, tmp_path):
    """Gives the worker, and a function that runs a step on it."""
    steps, roles = [], {POLICY: Role(trained=True), "anchor": Role()}
    spec = make_spec(tiny_model, max_tokens_per_microbatch=4)
    spec = dataclasses.replace(spec, roles=roles, load_step=lambda: lambda *arguments: steps.pop()(*arguments))
    datums = [
        Datum(np.array(PROMPT + reply, np.int32), np.arange(2 + len(reply)) >= 2, {"pull": own})
        for reply, own in zip(REPLIES, PULLS, strict=True)
    ]
    [batch] = pack(StepBatch([datums], np.array([3, 2]), has_gradient=True, metrics={}), spec, 1)

    def run(step):
        steps.append(step)
        return worker.train(batch)

    with loaded_worker(spec, 0, 1, tmp_path / "store") as worker:
        yield worker, run


def test_a_new_loss_gets_its_arrays_by_name_and_only_the_trained_model_moves(train, tiny_model):
    model, (_, run) = load_model(tiny_model), train
    found = [logprobs(model, PROMPT, reply, TEMPERATURE) for reply in REPLIES]
    loss = sum((each * torch.as_tensor(own)).sum() for each, own in zip(found, PULLS, strict=True))
    loss.backward()
    first, second = run(pull), run(pull)
    assert first["pulls"] == [1, 0, -2, 0.5, 0.5]
    assert first["loss"] == pytest.approx(loss.item(), rel=1e-5)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    assert first["train/grad_norm"] == pytest.approx(norm, rel=2e-5)
    assert first["drift"] == 0 < second["drift"]


def test_a_failed_step_leaves_the_trainer_untouched_only_before_its_first_update(train):
    worker, run = train
    for step, is_untouched in [(lambda *arguments: pull(*arguments)["absent"], False), (lambda *_: {}["absent"], True)]:
        with pytest.raises(KeyError, match="absent"):
            run(step)
        assert worker.is_untouched() is is_untouched
