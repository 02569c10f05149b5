"""A project with two sources, and the part of a run that needs no worker."""

import asyncio

import yaml

from miles.files import json_lines
from miles.launch.planning import planned
from miles.launch.request import read_request
from miles.resume.changes import adopt
from miles.rundir.directory import RunDirectory

REWARDS = """
def stars(sample):
    return 10 + sum(sample.response_ids) % 5


def hundred(sample):
    return 100
"""


def write_mixture(folder, model):
    """`maths` is scored 0 or 1, and `chat` from 10 to 14. Only `maths` has labels. Returns the recipe."""
    (folder / "maths").mkdir(parents=True)  # A source's name is not a path, though there is such a folder.
    pairs = [f"t{a} t{b}" for a in range(8, 12) for b in range(4, 8)]
    (folder / "maths/train.jsonl").write_text(json_lines({"problem": text, "answer": "t5"} for text in pairs))
    (folder / "test.jsonl").write_text(json_lines({"problem": f"t{a}", "answer": "t5"} for a in range(4, 7)))
    (folder / "chat.csv").write_text("topic\n" + "".join(f"t{a}\n" for a in range(4, 14)))
    (folder / "rewards.py").write_text(REWARDS)
    maths = {"name": "maths", "path": "maths", "prompt_key": "problem", "label_key": "answer", "reward": "exact"}
    chat = {"name": "chat", "path": "chat.csv", "prompt_template": "t15 {topic}", "system_prompt": "t14"}
    recipe = {
        "model": {"path": str(model)},
        "data": {"path": [maths | {"weight": 3}, chat | {"reward": "rewards.py:stars"}]},
        "eval": {"holdout": 2, "path": {"maths": "test.jsonl"}},
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 2},
        "run": {"steps": 2, "device": "cpu"},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def start(folder, recipe, *overrides):
    """All that `miles train` does before it takes devices. The run then counts as begun."""

    async def begin():
        request = read_request(recipe, [f"run.dir={folder}", "run.device=cpu", *overrides])
        async with planned(request.config, request.problems) as plan:
            with (directory := RunDirectory(folder)).owned():
                adopt(directory, plan)
        directory.metrics.touch()
        return plan

    return asyncio.run(begin())


def texts(prompts):
    return [prompts.sample(i).prompt for i in range(len(prompts))]
