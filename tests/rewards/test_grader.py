import asyncio
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from miles import Sample, Status
from miles.config.inputs import RewardConfig
from miles.errors import ConfigError
from miles.rewards import Grader

PLUGINS = Path(__file__).with_name("plugins.py")
EVALUATE = f"{PLUGINS}:evaluate"
both_kinds = pytest.mark.parametrize("function", [EVALUATE, f"{EVALUATE}_async"], ids=["sync", "async"])


def grade(replies, label=None, **options):
    samples = [reply if isinstance(reply, Sample) else Sample("q", label, response=reply) for reply in replies]

    async def run():
        async with Grader(RewardConfig(**options)) as grader:
            await grader.score(samples)

    asyncio.run(run())
    return samples


def rewards(samples):
    return [sample.reward for sample in samples]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_math_scores_through_a_real_worker_and_truncated_replies_count():
    truncated = Sample("q", 18, response="So 9 * 2 = 18", status=Status.TRUNCATED)
    samples = grade([r"It is \boxed{18}.", "It is 19.", truncated], "9 * 2 = 18\n#### 18", function="math", workers=1)
    assert rewards(samples) == [1, 0, 1] and truncated.status is Status.TRUNCATED


@both_kinds
def test_a_reply_that_breaks_the_reward_gets_the_worst_score_and_none_leaves_it_out(function):
    bad = ["1 / 0", "float('nan')", "float('inf')", "'1'", "sys.exit(3)"]
    samples = grade([*bad, "None", "{'score': 1}", "{'reward': None}", "0.5", "True"], function=function)
    assert rewards(samples) == [0] * 5 + [None] * 3 + [0.5, 1]
    assert [sample.penalized for sample in samples] == [True] * 5 + [False] * 5
    assert [sample.status is Status.FAILED for sample in samples] == [False] * 5 + [True] * 3 + [False] * 2
    error = samples[0].error
    assert "return eval" in error or "result = eval" in error
    assert "ZeroDivisionError" in error and "miles/rewards" not in error
    assert rewards(grade(["1 / 0", "-2", "-3"], function=function)) == [-3, -2, -3]


@pytest.mark.parametrize(
    ("is_down", "expected"),
    [
        (lambda call: call > 2, [1, 1, None, None]),
        (lambda call: call in (3, 4), [1] * 4),
        (lambda call: call % 2 == 0, [1] * 4),
        (lambda call: call in (3, 4, 5), [1, 1, None, 1]),
        (lambda call: call in (3, 4, 6, 7), [1, 1, None, 1]),
        (lambda call: True, [None] * 4),
    ],
    ids=["for good", "briefly", "every other call", "until the control", "again after it", "from the start"],
)
def test_an_outage_is_never_a_reward(is_down, expected):
    calls = itertools.count(1)
    samples = [Sample("q", metadata={"is_down": lambda: is_down(next(calls))}) for _ in range(4)]

    async def one_by_one():
        async with Grader(RewardConfig(function=f"{PLUGINS}:behind_a_server")) as grader:
            for sample in samples:
                await grader.score([sample])

    asyncio.run(one_by_one())
    assert rewards(samples) == expected


def test_a_refused_connection_is_an_outage_though_other_replies_are_scored():
    assert rewards(grade(["refuse()", "1"], function=EVALUATE)) == [None, 1]


def test_a_reply_that_breaks_the_group_reward_does_not_take_its_group_with_it():
    samples = grade(["3", "junk", "-1"], group_function=f"{PLUGINS}:each_number")
    assert rewards(samples) == [3, -1, -1] and [sample.penalized for sample in samples] == [False, True, False]


def test_samples_that_failed_or_have_a_reward_are_left_alone():
    failed = Sample("q", response="1", status=Status.FAILED, error="engine")
    assert rewards(grade([failed, Sample("q", response="1", reward=0.0)], function=EVALUATE)) == [None, 0.0]
    assert failed.error == "engine"


def test_a_reward_may_print_use_signals_and_return_large_results():
    replies = [
        "print('noise') or 1",
        "use_an_alarm()",
        "{'reward': 1} | {str(n): n for n in range(50000)}" + " " * 10**6,
    ]
    assert rewards(grade(replies, function=EVALUATE)) == [1, 1, 1]


def test_endless_checks_do_not_keep_their_workers():
    before = psutil.Process().children()
    *hung, normal = grade(["hang()"] * 3 + ["1"], function=EVALUATE, workers=2, timeout_s=0.5)
    assert all("reward.timeout_s" in sample.error for sample in hung) and rewards([*hung, normal]) == [0, 0, 0, 1]
    assert psutil.Process().children() == before


def test_a_time_out_kills_the_rewards_children(tmp_path):
    grade([f"hang_with_a_child('{tmp_path}/pids')"], function=EVALUATE, timeout_s=1)
    eventually(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split())))


@pytest.mark.parametrize(("kind", "endless"), [("", "hang()"), ("_async", "swallow_one_cancellation()")])
def test_on_timeout_scores_time_outs_and_nothing_else(kind, endless):
    samples = grade([endless, "1", "1 / 0"], function=EVALUATE + kind, timeout_s=0.5, on_timeout=0.25)
    assert rewards(samples) == [0.25, 1, 0]
    assert [sample.reward_parts for sample in samples[:2]] == [{"timed_out": 1}, {"timed_out": 0}]


def test_a_worker_that_dies_costs_one_sample_and_is_replaced():
    crashed, normal = grade(["os._exit(7)", "1"], function=EVALUATE, workers=1, on_timeout=0)
    assert "status 7" in crashed.error and (crashed.reward, normal.reward) == (0, 1)


def test_loading_and_queueing_do_not_count_against_the_time_out(tmp_path):
    file = tmp_path / "slow.py"
    file.write_text(
        f"import os, time\ntime.sleep(0 if os.getpid() == {os.getpid()} else 1.1)\n"
        "def reward(sample):\n    time.sleep(0.05)\n    return 1"
    )
    assert rewards(grade([""] * 24, function=f"{file}:reward", workers=1, timeout_s=1)) == [1] * 24


def test_a_worker_that_cannot_start_fails_the_samples_with_the_cause(tmp_path):
    file = tmp_path / "picky.py"
    file.write_text(f"import os\nassert os.getpid() == {os.getpid()}, 'not here'\ndef reward(sample): return 1")
    assert all("not here" in sample.error for sample in grade([""] * 3, function=f"{file}:reward"))


def test_workers_are_added_while_calls_wait():
    samples = grade(["__import__('time').sleep(0.1) or os.getpid()"] * 30, function=EVALUATE, workers=2)
    assert len(set(rewards(samples))) == 2


def test_a_cancelled_call_does_not_hand_its_score_to_the_next():
    async def run():
        async with Grader(RewardConfig(function=EVALUATE, workers=1)) as grader:
            await grader.score([Sample("q", response="0")])
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(grader.score([Sample("q", response="__import__('time').sleep(0.3) or 1")]), 0.1)
            await grader.score([following := Sample("q", response="2")])
            return following.reward

    assert asyncio.run(run()) == 2


def test_4096_async_rewards_run_at_once():
    metadata = {"barrier": asyncio.Barrier(4096)}
    samples = [Sample("q", metadata=metadata) for _ in range(4096)]
    assert rewards(grade(samples, function=f"{PLUGINS}:meet", timeout_s=30)) == [1] * 4096


DRIVER = """
import asyncio, signal, sys
from miles import Sample
from miles.config.inputs import RewardConfig
from miles.rewards import Grader

print("main ran", flush=True)
signal.signal(signal.SIGINT, lambda *_: None)

async def run():
    async with Grader(RewardConfig(function=sys.argv[1])) as grader:
        await grader.score([Sample("q", response=sys.argv[2])])

asyncio.run(run())
"""


def test_workers_miss_ctrl_c_and_die_with_a_killed_driver(tmp_path):
    (tmp_path / "driver.py").write_text(DRIVER)
    command = [sys.executable, tmp_path / "driver.py", EVALUATE, f"hang_with_a_child('{tmp_path}/pids')"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as driver:
        try:
            eventually((tmp_path / "pids").exists)
            pids = (tmp_path / "pids").read_text().split()
            os.killpg(driver.pid, signal.SIGINT)
            time.sleep(0.2)
            assert not any(map(is_gone, pids))
        finally:
            driver.kill()
        eventually(lambda: all(map(is_gone, pids)))
        assert driver.stdout.read() == "main ran\n"


def test_a_dict_gives_the_reward_and_its_numeric_parts():
    [sample] = grade(["a b"], function=f"{PLUGINS}:length")
    assert (sample.reward, sample.reward_parts) == (3, {"words": 2})


def test_a_weighted_sum_logs_its_parts():
    function = ["last_number", {"function": f"{PLUGINS}:length", "weight": -0.125, "name": "size"}]
    [sample] = grade(["is 5"], 5, function=function)
    assert (sample.reward, sample.reward_parts) == (0.5, {"last_number": 1, "size": 4, "size/words": 2})
    assert Grader(RewardConfig(function=function)).plugins == {"reward.function.1": f"{PLUGINS}:length"}


def test_a_part_may_have_its_terms_name():
    [sample] = grade(["is 5"], 5, function=["last_number", {"function": f"{PLUGINS}:length", "name": "words"}])
    assert sample.reward_parts == {"last_number": 1, "words": 4, "words/words": 2}


def test_one_failed_term_fails_the_sum():
    assert rewards(grade(["1", "1 / 0", "None"], ["1", "1 / 0"], function=["exact", EVALUATE])) == [2, 0, None]


def test_a_group_reward_sees_the_samples_that_are_left():
    options = {"function": "exact", "group_function": f"{PLUGINS}:shortest"}
    samples = grade([Sample("q", status=Status.FAILED), "a", "bb", "odd", "ccc"], "bb", **options)
    assert rewards(samples) == [None, 1, 1, None, 0] and samples[1].reward_parts == {"exact": 0, "group": 1}
    assert not Grader(RewardConfig(**options)).per_sample and Grader(RewardConfig(function="exact")).per_sample


def test_a_group_reward_must_score_every_sample():
    assert all("each of the 2 samples" in s.error for s in grade(["a", "b"], group_function=f"{PLUGINS}:too_few"))


def test_a_field_chooses_each_rows_reward():
    options = {"by": "task", "function": {"sums": "last_number", "echo": ["exact", "f1"]}}
    samples = [Sample("q", "5", {"task": task}, response="is 5") for task in ("sums", "echo", "other")]
    assert rewards(grade(samples, **options)) == [1, pytest.approx(2 / 3), None]
    check = Grader(RewardConfig(**options)).check_record
    assert check("five", {"Task": "echo "}) is None
    assert Grader(RewardConfig(**options | {"by": "info.task"})).check_record("5", {"info": {"task": "sums"}}) is None
    assert "needs a label such as" in check("five", {"task": "sums"})
    assert "has no reward" in check("5", {"task": "other"}) and 'no "task" field' in check("5", {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "reward.function is not set"),
        ({"function": "maths"}, "reward.function=maths is not known. Use one of math,"),
        ({"function": "missing.py:reward"}, "there is no file"),
        ({"function": f"{PLUGINS}:takes_two"}, "Declare it as `def reward(sample"),
        ({"function": ["math", "math"]}, 'two terms called "math"'),
        ({"function": [{"function": "math", "weight": "high"}]}, "reward.function.0: the weight"),
        ({"function": {"a": "math"}}, "set reward.by"),
        ({"function": "math", "by": "task"}, "maps that field's values"),
        ({"function": "remote", "url": "localhost:80"}, "needs reward.url"),
    ],
)
def test_a_bad_reward_is_refused_at_start_up(options, message):
    with pytest.raises(ConfigError) as error:
        Grader(RewardConfig(**options))
    assert message in str(error.value)
