import re
import runpy
from pathlib import Path

import pytest

from miles.cli import main

ELSEWHERE = ("judge_mixture", "openenv", "verifiers", "colours")  # In end_to_end/ and environments/.
EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*/recipe.yaml"))
EXAMPLES = [recipe for recipe in EXAMPLES if recipe.parent.name not in ELSEWHERE]


@pytest.mark.parametrize("recipe", ["quickstart", *EXAMPLES], ids=lambda recipe: Path(recipe).parent.name or recipe)
def test_a_recipe_plans_from_any_folder_and_its_reward_accepts_the_label(recipe, task, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gsm8k.jsonl").write_text(
        "".join(f'{{"question": "{i} + 1?", "answer": "#### {i + 1}"}}\n' for i in range(40))
    )
    local = ["data.path=gsm8k.jsonl"] * ("gsm8k" in str(recipe))
    assert main(["plan", str(recipe), f"model.path={task['model.path']}", "run.device=cpu", *local]) == 0
    *_, right, wrong = capsys.readouterr().out.splitlines()
    assert re.search(r"-> 1\.0( \{.*)?$", right) and re.search(r"-> 0\.0( \{.*)?$", wrong)


def test_the_json_examples_warm_start_plans_and_its_data_is_what_its_script_makes(task, tmp_path, capsys):
    [folder] = (recipe.parent for recipe in EXAMPLES if recipe.parent.name == "json_extraction")
    assert main(["plan", str(folder / "warm_start.yaml"), f"model.path={task['model.path']}", "run.device=cpu"]) == 0
    assert "no engine" in capsys.readouterr().out
    runpy.run_path(str(folder / "make_data.py"))["main"](tmp_path)
    made, kept = ({path.name: path.read_text() for path in each.glob("*.jsonl")} for each in (tmp_path, folder))
    assert made == kept and len(made) == 3
