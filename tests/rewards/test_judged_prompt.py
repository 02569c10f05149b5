from miles import Sample
from miles.rewards.rubric import judged_prompt


def test_the_judge_of_a_later_turn_sees_what_it_answers():
    said = [("user", "2 + 2?"), ("assistant", "4"), ("user", "Twice that?"), ("assistant", "8")]
    messages = [{"role": role, "content": text} for role, text in said]
    sample = Sample("2 + 2?", messages=[each | {"reasoning_content": "Hm."} for each in messages])
    assert judged_prompt(sample) == "2 + 2?"
    sample.episode_counts["turns"] = 2
    assert judged_prompt(sample) == messages[:3]
