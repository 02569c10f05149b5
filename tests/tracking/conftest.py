import json

import pytest

from miles.config.schema import Config
from miles.files import json_lines, write_parts, write_text
from miles.rundir.directory import RunDirectory
from miles.rundir.journal import sample_lines
from miles.sample import Group, Sample, Status


class Folder(RunDirectory):
    """A run's files, with contents that no short run would have."""

    def __init__(self, path, steps=3, lr=1e-6, **metrics):
        super().__init__(path)
        config = Config().updated({"model.path": "org/model", "run.steps": steps + 1, "optim.lr": lr})
        self.path.mkdir(parents=True)
        self.prepare(config, {})
        if steps:
            records = [self.record(step) | metrics for step in range(1, steps + 1)]
            write_text(self.path / "metrics.jsonl", json_lines([{"step": 0, "eval/test/reward": 0.25}, *records]))

    @staticmethod
    def record(step):
        names = ("rollout/response_length", "train/entropy", "rollout/staleness_max", "train/logprob_abs_diff")
        times = {"time/rollout": 1.0, "time/train": 1.0, "time/switch": 6.0, "time/step": 8.0}
        return {"step": step, "reward/mean": step / 10} | dict.fromkeys(names, 1) | times

    def add_samples(self, step, groups, folder="samples"):
        """Each group is a list of the fields in which its samples differ from a plain one."""
        plain = {"prompt": "2+2?", "response": "4", "reward": 1.0, "status": Status.COMPLETED}
        made = [
            Group(number, [Sample(**plain | {"index": index} | own) for index, own in enumerate(group)])
            for number, group in enumerate(groups)
        ]
        (self.path / folder).mkdir(parents=True, exist_ok=True)
        write_parts(self.path / folder / f"step_{step}.jsonl", sample_lines(made))

    def add_trace(self, name, outputs, stdout=""):
        """Returns the metadata of its samples."""
        calls = [
            {"api": "openai", "parent": number - 1 if number else None, "shared": 7, "finish": "stop"}
            | {"input": f"input {number}", "output": output, "response_ids": [1, 2]}
            for number, output in enumerate(outputs)
        ]
        (path := self.path / "traces" / "ab" / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format": 1, "calls": calls, "stdout": stdout, "stderr": "", "tests": "1 passed"}))
        note = {"trace": f"traces/ab/{name}.json", "ending": "finished", "exit_status": 0, "calls": len(calls)}
        return {"agent": note}


@pytest.fixture
def make_run(tmp_path):
    return lambda name="run", **settings: Folder(tmp_path / name, **settings)
