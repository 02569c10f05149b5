import pytest

from miles import Sample
from miles.rewards.builtin import grade
from miles.rewards.labels import label_problem

CASES = {
    "exact": [
        (" Paris\n", "Paris", 1),
        ("paris", "Paris", 0),
        ("7", "007", 0),
        ("7", 7.0, 1),
        ("seven", 7, 0),
        ("true", True, 1),
        ("cafe\u0301", "café", 1),
        ("<think>Lyon?</think>Paris", ["Lutetia", "Paris"], 1),
    ],
    "last_number": [
        ("3 + 4 = 7.", 7, 1),
        ("7, not 8", "7", 0),
        ("$1,234.50", "so 2 + 2\n#### 1234.5", 1),
        ("1,2,3", 3, 1),
        ("it is -5", 5, 0),
        ("it is \u22125", "-5", 1),
        ("pages 3-5", 5, 1),
        ("about .5", 0.5, 1),
        ("0.00001", 1e-5, 1),
        ("12345678901234567891", 12345678901234567890, 0),
        ("", 0, 0),
        ("9" * 10**5, 9, 0),
    ],
    "f1": [
        ("The Eiffel Tower!", "eiffel tower", 1),
        ("red red fox", "red dog", 0.4),
        ("北京市", "北京", 0.8),
        ("", "fox", 0),
        ("", "A", 0),
        ("fox", ["dog", "fox"], 1),
    ],
    "multiple_choice": [
        ("B", "B", 1),
        ("(b)", "B", 1),
        ("B. A mammal", "b", 1),
        ("A is wrong. The answer is **C**, not D.", "C", 1),
        ("The answer is A because B fails", "A", 1),
        ("The answer is a mammal: B", "B", 1),
        (r"Not A. \boxed{\text{D}}", "(D)", 1),
        ("I think B fits. I'm sure.", "B", 1),
        ("A dog barks.", "A", 0),
        ("Answer: A\nAnswer: B", "A", 0),
    ],
    "math": [
        (r"so \boxed{\frac{1}{2}}", 0.5, 1),
        (r"\boxed{x^2 + 2x + 1}", "(x+1)^2", 1),
        (r"\boxed{2\sqrt{2}}", r"Hence $\boxed{\sqrt{8}}$.", 1),
        ("The answer is 1,080.", "6 * 180 = <<6*180=1080>>1080\n#### 1,080", 1),
        ("The answer is 6.", "6 * 180 = 1080\n#### 1080", 0),
        ("The answer is $x = 3$ a day\n#### 21", 21, 1),
        ("It costs $3 and then $5, so 8 in all.\nA: 8", "8", 1),
        (r"<think>\boxed{3}</think>It is 4", 3, 0),
        ("0.00001", 1e-5, 1),
        ("-3", -3, 1),
        ("", 0, 0),
    ],
}


@pytest.mark.parametrize(
    ("name", "reply", "label", "score"),
    [pytest.param(name, *case, id=f"{name}-{case[0][:30]}") for name, cases in CASES.items() for case in cases],
)
def test_a_built_in_gives_the_expected_score(name, reply, label, score):
    assert grade(name, Sample("q", label, response=reply)) == pytest.approx(score)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("math", None),
        ("f1", []),
        ("exact", {"a": 1}),
        ("last_number", "1,5"),
        ("multiple_choice", 2),
        ("exact", ""),
        ("f1", " \n"),
        ("math", "6 * 3\n#### "),
        ("math", r"$\boxed{}$"),
        ("math", float("nan")),
        ("exact", b"\xff"),
        ("exact", "<think>Paris"),
        ("multiple_choice", '["A", "maybe"]'),
    ],
)
def test_an_unusable_label_is_an_error_and_never_a_zero(name, label):
    assert name in label_problem(name, label)
    with pytest.raises(ValueError, match="label"):
        grade(name, Sample("q", label, response="1"))


@pytest.mark.parametrize(
    ("name", "label", "right", "wrong"),
    [
        ("exact", '["a", "b"]', ["a", "b", '["a", "b"]'], ["c"]),
        ("f1", "['Paris', \"l'Eau\"]", ["Paris", "l'Eau"], ["Lyon"]),
        ("exact", "['a' 'b']", ["a", "b"], ["ab"]),
        ("exact", '["caf\\u00e9", ""]', ["café"], [""]),
        ("multiple_choice", '["a", "b"]', ["A", "B"], ["C"]),
        ("math", r'["\\frac{1}{2}", "3"]', ["0.5", "3"], ["2"]),
        ("math", "[1, 2]", ["[1,2]"], ["1", "2"]),
        ("exact", "[1, 2]", ["[1, 2]"], ["1"]),
        ("last_number", "[1, 2]", ["1", "2"], ["3"]),
        ("math", "2,5", ["2.5", "2,5", r"\boxed{5, 2}"], ["25", "5"]),
        ("exact", "2,5", ["2.5", "2,5"], ["25"]),
        ("math", "2,500", ["2500"], ["2.5"]),
        ("exact", "42.0", ["42", "42.0"], ["420"]),
        ("f1", 42.0, ["42"], ["420"]),
        ("exact", "café".encode(), ["café"], ["cafe"]),
        ("last_number", [b"42"], ["42"], ["4"]),
        ("last_number", 0.10000000149011612, ["0.1"], ["0.11"]),
        ("math", 0.1 + 0.2, ["0.3"], ["0.31"]),
    ],
)
def test_a_label_is_read_as_it_was_meant_before_it_was_saved(name, label, right, wrong):
    scores = {reply: grade(name, Sample("q", label, response=reply)) for reply in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
