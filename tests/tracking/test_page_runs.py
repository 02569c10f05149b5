"""The pages of real runs of each kind, in a real browser, wide and narrow."""

import json
import shutil
from pathlib import Path

import pytest

from miles.rundir.directory import RunDirectory
from tests.support.chat import ASK_IN_BASH, needs_bubblewrap
from tests.support.pages import assert_readable, lines
from tests.support.runs import train
from tests.support.tasks import PLUGINS

pytestmark = pytest.mark.slow
HARBOR_TASK = Path(__file__).parents[2] / "examples" / "agents" / "tasks" / "fix-add"
KEY = "sk-4fJ9x2LmQ7vT1bNc8RzW"
# Its two calls share no history, so each attempt has two samples.
AGENT = f"""{ASK_IN_BASH}
echo "started with $*" >&2
first=$(ask "$(turn user "t8 t4")")
echo "$first, $(ask "$(turn user "t9 t5")")"
case $first in *[13579]) sed -i 's/a - b/a + b/' sums.py;; esac
"""


@pytest.fixture
def small(task):
    sizes = {"rollout.prompts_per_step": 4, "rollout.samples_per_prompt": 4, "run.steps": 3}
    return task | sizes | {"cluster.backend": "in_process"}


def assert_shows(report, run, *metrics):
    page = report(RunDirectory(run.folder))
    for metric in metrics:
        drawn = [value for line in lines(page, metric) for value in line]
        assert drawn == pytest.approx([record[metric] for record in run.steps], rel=1e-5)
    assert page.locator(".attempt").count() == len(
        {(each["group"], each["index"]) for each in run.samples(len(run.steps))}
    )
    assert_readable(page)
    return page


def test_an_async_run(report, small, tmp_path):
    run = train(
        tmp_path / "async", small | {"rollout.mode": "async", "placement.mode": "split", "cluster.backend": "ray"}
    )
    page = assert_shows(report, run, "reward/mean", "rollout/staleness_max")
    assert "Gap on fresh tokens" in page.locator("#curves").inner_text()
    assert page.locator(".shares > span").all_inner_texts() == ["The loop", "Engines' devices", "Trainer's devices"]


def test_a_run_that_was_resumed_with_another_reward(report, small, tmp_path):
    settings = small | {"eval.path": small["data.path"]}
    train(tmp_path / "resumed", settings)
    changed = {"reward.function": f"{PLUGINS}:varied", "run.allow_changes": True, "run.steps": 6}
    page = assert_shows(report, train(tmp_path / "resumed", settings | changed), "reward/mean")
    assert list(map(len, lines(page, "eval/eval/reward"))) == [2, 2]
    assert "reward.function" in page.locator("#runs").inner_text()


def test_a_supervised_run(report, small, tmp_path):
    chats = [[{"role": "user", "content": f"t{n} t5"}, {"role": "assistant", "content": "t6 t7"}] for n in range(8, 16)]
    (data := tmp_path / "chats.jsonl").write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in chats))
    settings = {key: small[key] for key in small if not key.startswith(("reward.", "rollout."))}
    settings |= {"algorithm.name": "sft", "data.path": data, "rollout.prompts_per_step": 4}
    page = assert_shows(report, train(tmp_path / "sft", settings), "train/loss", "train/grad_norm")
    assert not page.locator(".empty").count() and not page.get_by_label("Order").is_visible()


@needs_bubblewrap
def test_a_run_on_a_harbor_task(report, small, tmp_path):
    (tmp_path / "agent.sh").write_text(AGENT)
    settings = {key: value for key, value in small.items() if key != "reward.function"} | {
        "data.path": shutil.copytree(HARBOR_TASK, tmp_path / "task"),
        "agent.command": f"bash {tmp_path / 'agent.sh'} -k {KEY}",
        "rollout.prompts_per_step": 1,
        "rollout.samples_per_prompt": 8,
    }
    run = train(tmp_path / "harbor", settings)
    page = assert_shows(report, run, "reward/mean")
    assert len(run.samples(3)) == 2 * page.locator(".response").count()
    page.get_by_label("Find").fill("AssertionError")
    assert set(page.locator(".reward b").all_inner_texts()) == {"0"}
    assert "started with -k (hidden)" in page.locator(".agent").first.inner_text()
    assert KEY not in (run.folder / "report.html").read_text()
