"""A sample's tokens are kept in arrays, and are lists to whoever reads them."""

import copy
import dataclasses
import json
import pickle
from array import array

import pytest

from miles.rundir.sample_file import sample_lines
from miles.sample import COLUMNS, Group, Sample, group_from_json, pack


def made(packed):
    sample = Sample("p", prompt_ids=[1])
    sample.append_sampled([5, 6], [-0.1, -0.2], [3, 4])
    sample.append_context([7])
    if packed:
        pack(sample)
    return sample


def is_packed(sample):
    return all(isinstance(vars(sample)[name], array) for name in COLUMNS)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, dataclasses.replace, lambda sample: pickle.loads(pickle.dumps(sample))]
)
def test_a_packed_sample_and_its_copies_read_as_plain_lists(duplicate):
    sample = made(packed=True)
    assert is_packed(sample)
    assert dataclasses.asdict(duplicate(sample)) == dataclasses.asdict(sample) == dataclasses.asdict(made(packed=False))
    assert type(sample.response_ids) is list and not hasattr(sample, "tokens")


def test_what_a_plug_in_assigns_or_changes_in_place_is_kept():
    sample = made(packed=True)
    sample.loss_mask = [0, 1, 0]
    sample.response_ids[0] = 9
    sample.append_context([8])
    pack(sample)
    assert (sample.column("loss_mask").tolist(), sample.column("response_ids").tolist()) == ([0, 1, 0, 0], [9, 6, 7, 8])


def test_a_mask_of_floats_stays_as_it_is():
    sample = made(packed=False)
    sample.loss_mask = [1.0, 1.0, 0.0]
    pack(sample)
    assert (sample.loss_mask, sample.response_ids) == ([1.0, 1.0, 0.0], [5, 6, 7])


def test_columns_line_up_when_they_are_read_while_tokens_arrive():
    sample, ids, logprobs = Sample("p"), array("i", [1]), array("d", [-1.0])
    sample.response_ids, sample.logprobs = ids, logprobs
    assert sample.response_ids == [1]
    ids.append(2), logprobs.append(-2.0)
    assert sample.logprobs == [-1.0]


def test_saving_a_sample_leaves_it_packed_and_leaves_out_a_plug_ins_attributes():
    group = Group(4, [made(packed=True)])
    group.samples[0].turns = 3
    saved = {"number": 4, "samples": list(map(json.loads, sample_lines([group])))}
    assert group.oldest_version == 3 and is_packed(group.samples[0])
    assert group_from_json(saved) == Group(4, [made(packed=False)])
