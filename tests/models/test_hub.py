"""The hub's own client against a stand-in server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from miles.errors import ConfigError
from miles.models import hub

COMMIT = "c0ffee".ljust(40, "0")
[(PINNED, PIN)] = hub.PINS.items()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        status, code = self.server.answer(self.path) or (200, "")
        listing = [{"type": "file", "path": "config.json", "size": 2, "oid": "1"}]
        content = (
            listing if "/tree/" in self.path else {"id": "org/model", "sha": COMMIT} if "/api/" in self.path else {}
        )
        body = json.dumps(content if status == 200 else {}).encode()
        self.send_response(status)
        for name, value in {
            "X-Error-Code": code,
            "X-Repo-Commit": COMMIT,
            "ETag": "1",
            "Content-Length": len(body),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.answer = [], lambda path: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", url := f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "_PAUSES_S", (0, 0))
        yield server
        server.shutdown()


def download(name="org/model", revision=None):
    return hub.download(name, revision, ["config.json"], quiet=True)


@pytest.mark.parametrize(
    ("route", "answer", "revision", "message"),
    [
        ("/resolve/", (401, "GatedRepo"), None, "is gated. Accept its terms"),
        ("/", (404, "RevisionNotFound"), "v9", "has no revision v9"),
        ("/", (404, "RevisionNotFound"), COMMIT, f"has no revision {COMMIT}"),
        ("/", (404, ""), "v9", "has no revision v9"),
        ("/", (404, "RepoNotFound"), None, "neither a folder nor on the hub"),
        ("/", (429, ""), None, "rate limit still holds"),
    ],
)
def test_each_refusal_has_its_own_message(server, route, answer, revision, message):
    server.answer = lambda path: answer if route in path else None
    with pytest.raises(ConfigError, match=message):
        download(revision=revision)


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_rate_limit_is_waited_out(server, revision):
    server.answer = lambda path: (429, "") if len(server.paths) <= 2 else None
    assert (download(revision=revision) / "config.json").read_text() == "{}"


def test_the_pin_applies_to_its_own_model_unless_a_revision_is_given(server):
    download(PINNED.lower())
    assert PIN in server.paths[0]
    server.paths.clear()
    download(PINNED, "main"), download()
    assert server.paths and PIN not in "".join(server.paths)


def test_a_commit_that_another_program_cached_is_found_offline(server, tmp_path, monkeypatch):
    (folder := tmp_path / "models--org--model" / "snapshots" / COMMIT).mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download(revision=COMMIT) == folder
    with pytest.raises(ConfigError, match="did not give it"):
        download("org/other", COMMIT)
