"""What an agent may read of its row."""

import json
from pathlib import Path

import pytest

from miles.agents.metadata import MetadataFilter
from miles.config.inputs import DataConfig
from miles.data.records import Fields
from miles.environments.gym.task import Task, as_metadata
from tests.agents.test_gateway import in_a_loop, served
from tests.support.chat import Script, needs_bubblewrap, play_once, write_task

LABELS = [7, 41, 2, 93, 58, 16, 70, 35]


def shown(row, label_key="label"):
    """For each row, as the data's own reader takes it apart."""
    fields, chosen = Fields(DataConfig(label_key=label_key), supervised=False), MetadataFilter(label_key)
    examples = [fields.example({"prompt": "?", "id": number} | row(label))[1:3] for number, label in enumerate(LABELS)]
    for example in examples:
        chosen.study(*example)
    return [chosen.shown(*example) for example in examples]


@pytest.mark.parametrize(
    ("row", "label_key", "left"),
    [
        (lambda n: {"label": n}, "label", {}),
        (lambda n: {"label": n, "metadata": {"level": "easy", "copy": float(n)}}, "label", {"level": "easy"}),
        (lambda n: {"label": str(n), "steps": ["Add.", f"So it is {n}."]}, "label", {}),
        (lambda n: {"label": n, "Solution": "In other words."}, "label", {}),
        (lambda n: {"label": {"sum": n}, "info": [{"x": n, "y": "a"}]}, "label", {"info": [{"y": "a"}]}),
        (lambda n: {"info": {"key": n, "level": "easy"}}, "info.key", {"info": {"level": "easy"}}),
        (lambda n: {"info": json.dumps({"key": n, "level": "easy"})}, "info.key", {"info": {"level": "easy"}}),
        (lambda n: {"keys": [n, "also right"]}, "keys[0]", {}),
        (lambda n: {"reward_model": {"ground_truth": n}}, "label", {}),
        (lambda n: {"output": str(n)}, "label", {}),
        (lambda n: {"label": n} | as_metadata(Task("gcd", "{}", 0), 0, "?"), "label", {"gym_task": "gcd"}),
    ],
)
def test_the_label_is_withheld_wherever_it_lies_and_an_id_that_equals_it_by_chance_is_not(row, label_key, left):
    assert shown(row, label_key) == [{"id": number} | left for number in range(len(LABELS))]


def test_a_long_label_is_withheld_even_if_only_one_row_repeats_it():
    rows = shown(lambda n: {"label": f"Room {n} West", "hint": "Try room 41  west." if n == 41 else "None."})
    assert ["hint" in row for row in rows] == [label != 41 for label in LABELS]


@in_a_loop
async def test_it_needs_the_attempts_key():
    async with served() as s:
        s.session.metadata = lambda: {"path": Path("a"), "score": float("nan")}
        assert (await s.plain.get("metadata")).json() == {"path": "a", "score": None}
        assert (await s.plain.get("metadata", headers={"x-api-key": "made-up"})).status_code == 401


@needs_bubblewrap
def test_an_agent_in_its_sandbox_reads_it_without_the_tasks_folder(tmp_path):
    metadata = write_task(tmp_path / "task", "echo 1 > /logs/verifier/reward.txt") | {"city": "Zürich", "answer": 4}
    prompt = """ask()
headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["MILES_METADATA_URL"], headers=headers)
print(urllib.request.urlopen(request).read().decode())"""
    settings = {"agent.command": f"python {Path(__file__).with_name('agent.py')}", "reward.function": None}
    [sample] = play_once(tmp_path, Script(), settings, metadata, prompt)
    assert json.loads(sample.response) == {"city": "Zürich"}
