"""`hf:` data sets through the libraries' own clients, against a stand-in for the hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

import datasets
import pytest
import yaml
from huggingface_hub import constants

import miles
from miles.config.saving import saved_values
from miles.errors import ConfigError
from miles.rundir.directory import RunDirectory
from miles.rundir.state import seal, write_state
from tests.support.sources import start, texts

OLD, NEW = "a" * 40, "b" * 40
SPLITS = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]


def files_of(word):
    card = f"---\nconfigs: {json.dumps([{'config_name': 'default', 'data_files': SPLITS}])}\n---\n"
    rows = {each["path"]: {"prompt": f"{word} t{8 + number}", "label": "t5"} for number, each in enumerate(SPLITS)}
    return {"README.md": card} | {name: json.dumps(row) + "\n" for name, row in rows.items()}


COMMITS = {OLD: files_of("t4"), NEW: files_of("t6")}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        kind, revision, name = re.fullmatch(r".*?/org/sums(?:/([\w-]+)/([^/]+)/?(.*))?", path).groups()
        commit = self.server.refs.get(revision or "main", revision)
        if commit not in COMMITS:
            return self.answer(404, "{}", {"X-Error-Code": "RevisionNotFound"})
        files, headers = COMMITS[commit], {"X-Repo-Commit": commit}
        listing = [{"type": "file", "path": each, "size": len(text), "oid": oid(text)} for each, text in files.items()]
        if kind == "resolve" and name in files:
            return self.answer(200, files[name], headers | {"ETag": oid(files[name])})
        if name:
            return self.answer(404, "{}", headers | {"X-Error-Code": "EntryNotFound"})
        answers = {"tree": listing, "paths-info": [each for each in listing if each["path"] in form.get("paths", ())]}
        self.answer(200, json.dumps(answers.get(kind, {"id": "org/sums", "sha": commit})), headers)

    do_HEAD = do_POST = do_GET

    def answer(self, status, text, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(text)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode() * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


def oid(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def set_offline(is_offline=True):
        for module in (constants, datasets.config):
            monkeypatch.setattr(module, "HF_HUB_OFFLINE", is_offline)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.refs, server.go_offline = {"main": OLD, "v1": OLD}, set_offline
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", url := f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
        set_offline(False)
        yield server
        server.shutdown()


@pytest.fixture
def recipe(task):
    return {
        "model": {"path": str(task["model.path"])},
        "data": {"path": "hf:org/sums"},
        "reward": {"function": "exact"},
        "eval": {"path": "hf:org/sums@test"},
        "rollout": {"max_new_tokens": 2},
    }


def read(plan):
    return texts(plan.prompts.training) + texts(plan.prompts.evaluation[0].prompts)


def test_a_run_keeps_its_commit_when_the_hub_moves_on_and_when_it_is_away(hub, recipe, tmp_path):
    run, old, new = tmp_path / "run", ["t4 t8", "t4 t9"], ["t6 t8", "t6 t9"]
    assert read(start(run, recipe)) == old
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["revisions"] == {"org/sums": OLD}
    hub.refs["main"] = NEW
    assert read(start(run, recipe)) == read(start(tmp_path / "again", run / "config.yaml")) == old
    assert read(start(tmp_path / "later", recipe)) == new
    with pytest.raises(ConfigError, match=r"data\.path: its contents have changed"):
        start(run, None, "data.revisions={org/sums: main}")
    hub.go_offline()
    assert read(start(run, None)) == old
    assert start(tmp_path / "offline", recipe).config.data.revisions == {"org/sums": NEW}
    with pytest.raises(ConfigError, match=f"does not give its commit {'c' * 40}, and the cache has {NEW}"):
        start(tmp_path / "other", recipe, f"data.revisions={{org/sums: {'c' * 40}}}")


def test_going_back_takes_the_commit_that_the_step_had(hub, recipe, tmp_path):
    config, parent = start(tmp_path / "run", recipe).config, RunDirectory(tmp_path / "run")
    (checkpoint := parent.checkpoint(1)).mkdir(parents=True)
    write_state(checkpoint, {"step": 1, "config": saved_values(config), "facts": parent.facts})
    seal(checkpoint)
    hub.refs["main"] = NEW
    moved = start(parent.path, None, "data.revisions={org/sums: main}", "run.allow_changes=true")
    assert moved.config.data.revisions == {"org/sums": NEW}
    for given in None, recipe:
        shown = miles.plan(given, [f"run.branch_from={checkpoint}", "run.device=cpu"])
        assert "t4 t8" in shown and OLD[:7] in shown and NEW[:7] not in shown


def test_an_entry_may_name_its_own_revision(hub, recipe, tmp_path):
    hub.refs["main"] = NEW
    plan = start(tmp_path / "run", recipe, "data.path.revision=v1")
    assert read(plan) == ["t4 t8", "t6 t9"]
    assert plan.config.data.revisions == {"org/sums@v1": OLD, "org/sums": NEW}
    with pytest.raises(ConfigError, match=r"(?s)data\.path=hf:org/sums cannot be loaded.*v2"):
        start(tmp_path / "other", recipe, "data.path.revision=v2")


def test_a_run_from_before_pins_gets_them_with_no_change(hub, recipe, tmp_path, miles_log):
    start(run := tmp_path / "run", recipe)
    facts, config = json.loads((run / "run.json").read_text()), yaml.safe_load((run / "config.yaml").read_text())
    del facts["settings"]["data.revisions"], facts["entries"], config["data"]["revisions"]
    (run / "run.json").write_text(json.dumps(facts))
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert start(run, None).config.data.revisions == {"org/sums": OLD}
    assert "Changed" not in miles_log.text
