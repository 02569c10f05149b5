"""Thinking, and what holds for any reply."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miles import Sample
from miles.rewards import labels
from miles.rewards.answers import THINKING_OPENERS, open_thinking
from miles.rewards.builtin import COMPARISONS, grade
from miles.rewards.labels import label_problem

THINKING = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|channel|>analysis", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]
LABELS = {"math": "12", "last_number": "12", "exact": "12", "f1": "12", "multiple_choice": "B"}
FORMS = [
    "\\boxed{@}",
    "So $\\fbox{@}$, after 3 steps.",
    "<answer>@</answer>",
    "<answer>\n@\n</answer>\nThat took 3 steps.",
    "<answer>@",
    "Answer: @",
    "**Answer:** @",
    "Final answer: **@**.",
    "The answer is @.",
    "## Final Answer\n\n@",
    "#### @",
    "答案是@。",
]
PIECES = [
    *"{}()[]$\\^_*-+=/.,:!%#|\"'\n 019xAIe²½√\u2212万",
    *("\\boxed{", "\\frac", "\\sqrt", "\\text{", "\\begin{pmatrix}", "\\end{pmatrix}", "\\(", "\\[", "\\approx "),
    *("<answer>", "</answer>", "Answer: ", "the answer is ", "#### ", " or ", " million", " cm", "</think>", ",000"),
]
junk = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=20).map("".join)


def score(name, reply, label):
    return grade(name, Sample("q", label, response=reply))


@pytest.mark.parametrize(("opener", "closer"), THINKING)
@pytest.mark.parametrize(("name", "label"), LABELS.items())
def test_only_what_follows_closed_thinking_is_read(name, label, opener, closer):
    assert score(name, f"{opener}Answer: {label}", label) == 0
    assert score(name, f"{opener}Answer: {label}{closer}", label) == 0
    assert score(name, f"{opener}Answer: 5{closer}{label}", label) == 1
    assert score(name, f"Answer: 5{closer}{label}", label) == 1
    assert score(name, f"{opener}Hm{closer}{label}{opener}But", label) == 0


@pytest.mark.parametrize(("opener", "closer"), THINKING)
def test_open_thinking_names_the_tag_that_is_not_closed(opener, closer):
    assert opener in THINKING_OPENERS
    assert open_thinking(f"{opener}a{closer}b{opener}\n") == opener
    assert open_thinking(f"{opener}a{closer}b") == ""


def test_a_call_on_another_channel_is_no_answer():
    call = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=add<|message|>12"
    assert score("last_number", call, "12") == 0
    assert score("exact", "<|channel|>final<|message|>12<|return|>", "12") == 1


def test_the_last_turn_is_read_in_place_of_the_response():
    reply = "Maybe \\boxed{12}? Let me"
    assert grade("math", Sample("q", "12", response=reply)) == 1
    assert grade("math", Sample("q", "12", response=reply, last_turn=open_thinking("q<think>\n") + reply)) == 0


def test_the_built_ins_import_without_sympy():
    code = "import sys, miles.rewards.answers, miles.rewards.builtin; print('sympy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@given(junk, st.sampled_from(["", *FORMS]))
def test_no_reply_makes_a_built_in_raise(text, form):
    for name in COMPARISONS:
        assert 0 <= score(name, form.replace("@", text) or text, LABELS[name]) <= 1


@pytest.mark.parametrize(
    "piece", [*"{($\\ \n1*A", "1,", "1 ", "\\boxed{", "\\[", "\\begin", "<answer>", "Answer: ", "a "]
)
def test_a_long_run_of_one_piece_is_graded(piece):
    run = piece * (30_000 // len(piece))
    assert [score(name, f"Answer: {run}", label) for name, label in LABELS.items()] == [0] * len(LABELS)


@given(junk)
def test_a_label_that_is_accepted_matches_itself(label):
    for name in ("math", "exact", "f1"):
        if label_problem(name, label) is None and not label.lstrip().startswith("["):
            assert score(name, label, label) == 1


@given(junk | st.floats() | st.integers() | st.from_regex(r"-?\$?[0-9,.]{1,9}", fullmatch=True))
def test_the_quick_check_of_a_label_passes_none_that_the_full_one_refuses(label):
    for name in COMPARISONS:
        assert not (labels._is_plainly_usable(name, label) and labels._unmet_need(name, label))


@st.composite
def written_numbers(draw):
    value = draw(st.integers(-(10**9), 10**9))
    digits = f"{abs(value):,}".replace(",", draw(st.sampled_from(["", ",", "{,}", "\\,", "\u2009", ",\\!"])))
    sign = draw(st.sampled_from("-\u2212")) if value < 0 else ""
    shape = draw(st.sampled_from(["{}{}", "{}{}.00", "{}\\${}", "${}{}$", "{}{} km", "{}{}\\text{{ cm}}^2", "{}{}\\%"]))
    return value, shape.format(sign, digits)


@given(written_numbers(), st.sampled_from(FORMS), st.sampled_from(["math", "last_number"]))
def test_a_number_is_right_in_any_form_and_its_neighbour_is_not(written, form, name):
    value, text = written
    reply = "<think>\\boxed{7}</think>First $x = 5$.\n" + form.replace("@", text)
    assert (score(name, reply, str(value)), score(name, reply, str(value + 1))) == (1, 0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        ("math", r"2\sqrt{3}", r"\sqrt{12}", "2"),
        ("math", r"(1, \frac{1}{2})", "(1,0.5)", "0.5"),
        ("math", "east", r"\text{East}", "assignment"),
        ("multiple_choice", "B", "B", "C"),
        ("exact", "New York", "New York", "York"),
        ("f1", "New York", "new york", "Paris"),
    ],
)
def test_an_answer_is_right_in_any_form(name, answer, right, wrong, form):
    reply = "Paris and C give $x = 2$.\n" + form.replace("@", answer)
    assert (score(name, reply, right), score(name, reply, wrong)) == (1, 0)
