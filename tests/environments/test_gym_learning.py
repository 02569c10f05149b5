"""The commands of docs/gym.md that train the real model from the hub."""

import pytest

from tests.docs.pages import ROOT, read_steps
from tests.support.runs import Run, miles


@pytest.mark.slow
def test_rl_raises_held_out_accuracy_by_20_points_after_a_warm_start_on_another_task(tmp_path):
    section = (ROOT / "docs/gym.md").read_text().partition("## Does it teach?")[2]
    for command in read_steps(section):
        result = miles(*command.words[1:], "run.device=cpu", cwd=tmp_path)
        print(result.stdout + result.stderr)
        assert result.returncode == 0
    run = Run.of(tmp_path / "runs/reverse")
    before, after = (run.metrics[end]["eval/eval/part/accuracy"] for end in (0, -1))
    assert after - before >= 0.2
    # A resume makes the items anew, and refuses to go on unless they are the same.
    resumed = miles("plan", run.folder, cwd=tmp_path)
    assert resumed.returncode == 0, resumed.stderr
