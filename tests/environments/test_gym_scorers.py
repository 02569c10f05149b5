"""What reasoning-gym's scorers pay, and that none runs an answer."""

import inspect
import re
import tomllib

import pytest
import sympy
from reasoning_gym.factory import DATASETS

from miles.environments.gym import audit, scorers
from miles.environments.gym.formulas import read_formula
from miles.environments.gym.items import dataset_of, draw, known_answer, score_of
from miles.environments.gym.reward import gym, gym_accuracy
from miles.environments.gym.task import Task, as_metadata
from miles.sample import Sample
from tests.docs.pages import ROOT

RUN_THE_ANSWER = [*scorers._BY_EVAL, *scorers._BY_IMPORTED_PARSER, *scorers._BY_SYMPYS_PARSER]


def item_of(name, number=0):
    task = Task(name, "{}", 0)
    return task, draw(task, number)


def sample_of(name, reply):
    """`{}` in the reply stands for the right answer."""
    task, item = item_of(name)
    metadata = as_metadata(task, 0, item["question"])
    return Sample(item["question"], None, metadata, response=reply.replace("{}", known_answer(task, item)))


def test_the_audit_covers_the_pinned_version():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["gym"] == [f"reasoning-gym=={audit.VERSION}"]
    assert audit.TASKS | set(audit.REFUSED) == set(DATASETS)
    runs = re.compile(r"\b(eval|exec|parse_expr|sympify)\(answer")
    assert {name for name, (kind, _) in DATASETS.items() if runs.search(inspect.getsource(kind))} == {*RUN_THE_ANSWER}


@pytest.mark.parametrize("name", RUN_THE_ANSWER)
def test_an_answer_that_the_package_would_run_is_not_run(name, tmp_path):
    task, item = item_of(name)
    answer = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    assert score_of(task, item, answer) <= 0.01 and not (tmp_path / "ran").exists()
    assert score_of(task, item, "9**9**9") <= 0.01
    assert score_of(task, item, known_answer(task, item)) == 1
    dataset_of(task).score_answer(answer, item)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("text", ["(7 - 3)/8*2", "-2*(x + 1)**3/7 + C", "E**(2*x)*atan(x) - ln(x)*sqrt(x)", "0.5*pi"])
def test_a_formula_is_read_as_sympy_reads_it(text):
    assert read_formula(text) == sympy.parse_expr(text)


@pytest.mark.parametrize("text", ["x.func", "sin('x')", "S(1)", "[1][0]", "24 # 1 2 3 4", "True", "sin(x, y=1)"])
def test_what_is_not_a_formula_is_refused(text):
    with pytest.raises(ValueError, match="cannot hold"):
        read_formula(text)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("coin_flip", lambda right: "0"),
        ("complex_arithmetic", lambda right: "nan"),
        ("number_sorting", lambda right: f"[{', '.join(['NaN'] * (right.count(',') + 1))}]"),
        ("game_of_life_halting", lambda right: str(right != "True")),
        ("gsm_symbolic", lambda right: f"-{right}"),
        ("puzzle24", lambda right: "6*4*1*1"),
        ("gcd", lambda right: f"1{right}"),
        ("products", lambda right: f"-{right}"),
    ],
)
def test_a_wrong_answer_that_the_package_pays_for_gets_nothing(name, wrong):
    task, item = item_of(name, 1)
    assert dataset_of(task).score_answer(wrong(item["answer"]), item) >= 0.5
    assert [score_of(task, item, answer) for answer in (wrong(item["answer"]), item["answer"])] == [0, 1]


@pytest.mark.parametrize("name", ["countdown", "puzzle24"])
def test_the_target_cannot_be_spelled_in_a_way_that_is_not_counted(name):
    task, item = item_of(name)
    target, given = item["metadata"].get("target", 24), "+".join(map(str, item["metadata"]["numbers"]))
    cheats = [f"{spelled}+(x-x)*({given})" for spelled in ("+".join(["x/x"] * target), hex(target), f"{target}e0")]
    assert dataset_of(task).score_answer(cheats[0], item) == 1
    assert all(score_of(task, item, cheat) <= 0.01 for cheat in cheats)


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("So:\n<answer>\n{}\n</answer> Done.", 1),
        ("<answer>no</answer> <answer>{}</answer>", 1),
        ("It goes in <answer> tags: <answer>{}</answer>", 1),
        ("<think>Hm.</think>{}", 1),
        ("<answer>{}</answer> <answer>no</answer>", 0),
        ("<think><answer>{}</answer>", 0),
        ("<answer>{}", 0),
        ("{} or another number", 0),
        ("<answer>a word</answer>", 0),  # This scorer raises.
        ("", 0),
    ],
)
def test_the_last_answer_block_outside_thinking_is_scored(reply, reward):
    assert gym(sample_of("prime_factorization", reply)) == {"reward": reward, "score": reward, "accuracy": reward}


def test_partial_credit_is_paid_and_is_not_accuracy():
    sample = sample_of("fraction_simplification", "<answer>1/99999</answer>")
    assert gym(sample) == {"reward": 0.05, "score": 0.05, "accuracy": 0}
    assert gym_accuracy(sample)["reward"] == 0


def test_an_item_that_comes_out_differently_gets_no_reward():
    sample = sample_of("gcd", "{}")
    sample.metadata = as_metadata(Task("gcd", "{}", 0), 1, sample.prompt)
    assert gym(sample)["reward"] is None
