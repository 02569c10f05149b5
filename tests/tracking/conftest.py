import json
import shutil

import pytest

from miles.cli import main
from miles.config.schema import Config
from miles.files import json_lines, write_parts, write_text
from miles.rundir.directory import RunDirectory
from miles.rundir.journal import read_records
from miles.rundir.sample_file import sample_lines
from miles.sample import Group, Sample, Status


class Folder(RunDirectory):
    """A run's files, with contents that no short run would have."""

    def __init__(self, path, steps=3, lr=1e-6, config=None, **metrics):
        super().__init__(path)
        settings = {"model.path": "org/model", "run.steps": steps + 1, "optim.lr": lr} | (config or {})
        self.path.mkdir(parents=True)
        self.prepare(Config().updated(settings), {})
        if steps:
            records = [self.record(step) | metrics for step in range(1, steps + 1)]
            write_text(self.path / "metrics.jsonl", json_lines([{"step": 0, "eval/test/reward": 0.25}, *records]))

    @staticmethod
    def record(step):
        names = ("rollout/response_length", "train/entropy", "rollout/staleness_max", "train/logprob_abs_diff")
        times = {"time/rollout": 1.0, "time/train": 1.0, "time/switch": 6.0, "time/step": 8.0}
        return {"step": step, "reward/mean": step / 10} | dict.fromkeys(names, 1) | times

    def set_metric(self, name, by_step):
        records = read_records(self.metrics)
        own = [{name: by_step[each["step"]]} if each["step"] in by_step else {} for each in records]
        write_text(self.metrics, json_lines(map(dict.__or__, records, own)))

    def add_fields(self, step, fields):
        """To each saved sample of a step, in turn."""
        path = self.path / "samples" / f"step_{step}.jsonl"
        write_text(path, json_lines(line | own for line, own in zip(read_records(path), fields, strict=True)))

    def add_samples(self, step, groups, folder="samples"):
        """Each group is a list of the fields in which its samples differ from a plain one."""
        plain = {"prompt": "2+2?", "response": "4", "reward": 1.0, "status": Status.COMPLETED}
        made = [
            Group(number, [Sample(**plain | {"index": index} | own) for index, own in enumerate(group)])
            for number, group in enumerate(groups)
        ]
        (self.path / folder).mkdir(parents=True, exist_ok=True)
        write_parts(self.path / folder / f"step_{step}.jsonl", sample_lines(made))

    def add_trace(self, name, outputs, stdout="", stderr="", tests="1 passed"):
        """Returns the metadata of its samples."""
        calls = [
            {"api": "openai", "parent": number - 1 if number else None, "shared": 7, "finish": "stop"}
            | {"input": f"input {number}", "output": output, "response_ids": [1, 2]}
            for number, output in enumerate(outputs)
        ]
        (path := self.path / "traces" / "ab" / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format": 1, "calls": calls, "stdout": stdout, "stderr": stderr, "tests": tests}))
        note = {"trace": f"traces/ab/{name}.json", "ending": "finished", "exit_status": 0, "calls": len(calls)}
        return {"agent": note}


@pytest.fixture
def make_run(tmp_path):
    return lambda name="run", **settings: Folder(tmp_path / name, **settings)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def report(browser, tmp_path):
    """Opens the page about some runs. It must raise no error, and ask for nothing but itself."""
    page, path, faults = browser.new_page(offline=True), tmp_path / "page.html", []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url != path.as_uri() and faults.append(request.url))

    def open_page(*runs, options=()):
        assert main(["report", *(str(run.path) for run in runs), *options, "--output", str(path)]) == 0
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not faults
