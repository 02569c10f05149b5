from collections import Counter

import numpy as np
import pytest

from miles.data import PromptOrder
from miles.data.order import Drawn
from miles.errors import ConfigError


def numbered(count, prefix="q"):
    return [{"prompt": f"{prefix}{n}"} for n in range(count)]


def texts(prompts):
    return [prompts.sample(i).prompt for i in range(len(prompts))]


def test_each_epoch_has_every_prompt_once_in_a_new_order(load):
    order = PromptOrder(load(records=numbered(20)), seed=1, shuffle=True)
    epochs = [[order.at(20 * epoch + n) for n in range(20)] for epoch in range(3)]
    assert [{s.epoch for s in epoch} for epoch in epochs] == [{0}, {1}, {2}]
    rows = [tuple(s.row for s in epoch) for epoch in epochs]
    assert all(sorted(epoch) == list(range(20)) for epoch in rows) and len(set(rows)) == 3


def test_the_order_depends_only_on_the_seed_and_the_number(load):
    prompts = load(records=numbered(7))
    order = PromptOrder(prompts, seed=1, shuffle=True)
    unbroken = [order.at(n) for n in range(30)]
    assert [PromptOrder(prompts, seed=1, shuffle=True).at(n) for n in reversed(range(30))] == unbroken[::-1]
    assert [PromptOrder(prompts, seed=2, shuffle=True).at(n) for n in range(30)] != unbroken


def test_without_shuffling_the_file_is_read_round_and_round(load):
    order = PromptOrder(load(records=numbered(2)), seed=1, shuffle=False)
    assert [(s.epoch, s.row) for s in map(order.at, range(5))] == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)]


def test_weights_set_each_files_share_whatever_its_size(load, write):
    mix = {"a": (3, 0.6), "b": (50, 0.3), "c": (10, 0.1)}
    path = [{"path": write(numbered(size, n), f"{n}.jsonl"), "weight": weight} for n, (size, weight) in mix.items()]
    samples = list(map(PromptOrder(load(path), seed=0, shuffle=True).at, range(100)))
    for start in range(0, 100, 10):
        assert Counter(s.prompt[0] for s in samples[start : start + 10]) == {"a": 6, "b": 3, "c": 1}
    assert len({(s.epoch, s.row) for s in samples}) == 100
    assert len({s.prompt for s in samples}) == 3 + 30 + 10


def test_files_without_weights_are_one_pool(load, write):
    order = PromptOrder(load([write(numbered(1, "a"), "a.jsonl"), write(numbered(9, "b"))]), seed=0, shuffle=True)
    assert sorted(order.at(n).row for n in range(10)) == list(range(10))


@pytest.mark.parametrize("size", [0.1, 10, 10.0])
def test_a_holdout_does_not_depend_on_the_order_of_the_file(load, size):
    train, held = load(records=numbered(100)).split_holdout(size)
    assert (len(train), len(held)) == (90, 10)
    assert set(texts(held)) == set(texts(load(records=numbered(100)[::-1]).split_holdout(size)[1]))
    order = PromptOrder(train, seed=0, shuffle=True)
    assert sorted([order.at(n).prompt for n in range(90)] + texts(held)) == sorted(f"q{n}" for n in range(100))
    assert all(s.prompt == f"q{s.row}" for s in map(held.sample, range(10)))


def test_copies_of_a_prompt_stay_on_one_side_of_a_holdout(load):
    records = [record | {"label": copy} for copy in range(3) for record in numbered(20)]
    train, held = load(records=records).split_holdout(10)
    assert len(held) == 12 and not set(texts(train)) & set(texts(held))


@pytest.mark.parametrize("size", [0, -1, 2.5, 5, 99])
def test_an_impossible_holdout_names_its_key(load, size):
    with pytest.raises(ConfigError, match=r"eval\.holdout"):
        load(records=numbered(5)).split_holdout(size)


def test_after_a_change_a_prompt_that_was_in_flight_keeps_its_turn_in_the_epoch_before(load):
    # q0 has had epochs 0 and 1, q1 epoch 0, q2 none, and q3 is new.
    order = PromptOrder(load(records=numbered(4)), 0, False, Drawn(np.array([0, 1, 3]), np.array([2, 1, 0, -1])))
    drawn = [(sample.epoch, sample.row) for sample in map(order.at, [2, 4, 5, 6, 7])]
    assert drawn == [(0, 2), (1, 1), (1, 2), (1, 3), (2, 0)]
