"""The text that rewards return."""

import json

from miles import Group, Sample
from miles.rollout.saving import restore_group, save_group
from miles.rundir.sample_file import sample_lines
from miles.sample import group_from_json
from miles.secrecy import hide
from tests.rewards import test_remote
from tests.rewards.test_grader import EVALUATE, PLUGINS, both_kinds, grade


@both_kinds
def test_text_is_kept_beside_the_numbers_and_when_the_sample_is_left_out(function):
    replies = ["{'reward': 1, 'n': 2, 'why': 'Good.', 'failed': ['é'], 'no': None}", "{'reward': None, 'why': 'Odd.'}"]
    scored, left_out = grade(replies, function=function)
    assert (scored.reward_parts, scored.reward_notes) == ({"n": 2}, {"why": "Good.", "failed": '["é"]'})
    assert (left_out.reward, left_out.reward_notes) == (None, {"why": "Odd."})


def test_in_a_sum_text_goes_under_its_terms_name():
    function = [{"function": f"{EVALUATE}_async", "name": "own"}, f"{PLUGINS}:length"]
    [sample] = grade(["{'reward': 1, 'note': 'Mine.'}"], function=function, group_function=f"{PLUGINS}:ranked")
    assert sample.reward_notes == {"own/note": "Mine.", "length/note": "not a number", "group/place": "1 of 1"}


def test_a_remote_graders_text_is_kept():
    [sample], _ = test_remote.grade('{"reward": 1, "why": "Right."}')
    assert sample.reward_notes == {"why": "Right."}


def test_a_long_note_keeps_its_ends_and_no_piece_of_a_secret():
    hide({"sk-secret": "KEY"})
    [sample] = grade(["{'reward': 1, 'log': 'a' * 9995 + 'sk-secret' + 'z' * 10**6}"], function=f"{EVALUATE}_async")
    assert sample.reward_notes["log"] == "a" * 9995 + "KEYzz\n[989,998 characters left out]\n" + "z" * 10_000


def test_notes_come_back_from_a_checkpoint_and_from_the_samples_file():
    hide({"sk-secret": "KEY"})
    group = Group(0, [Sample("q", reward_notes={"why": "Two\nlines, sk-secret, \ud800"}), Sample("q")])
    assert restore_group(save_group(group)) == group
    records = list(map(json.loads, sample_lines([group])))
    assert "reward_notes" not in records[1]
    again = group_from_json({"number": 0, "samples": records})
    assert [sample.reward_notes for sample in again.samples] == [{"why": "Two\nlines, KEY, \ud800"}, {}]
