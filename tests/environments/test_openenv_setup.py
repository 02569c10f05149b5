"""What needs no real server: seeds, mistakes, and what stands between a run and its server."""

import asyncio
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Listening

from miles import Status
from miles.cli import main
from miles.data.sources import resolve_sources
from miles.sample import broke_reward
from tests.support.chat import Script
from tests.support.openenv import FUNCTIONS, Episodes
from tests.support.runs import words

START = {"type": "observation", "data": {"observation": {"text": "Go"}, "reward": None, "done": False}}


@pytest.fixture
def closed_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def refusal(task, closed_url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def train(settings):
        base = FUNCTIONS | {"model.path": task["model.path"], "openenv.url": closed_url, "run.device": "cpu"}
        assert main(["train", *words(base | {"rollout.max_new_tokens": 2, "data.path": "seeds:9"} | settings)]) == 2
        assert not (tmp_path / "runs").exists()
        return capsys.readouterr().err

    return train


def played(handler, *replies, **settings):
    async def play():
        app = web.Application()
        app.router.add_get("/{path:.*}", handler)
        async with Listening(app) as server:
            return await Episodes(str(server.make_url("/env")), Script(*replies), **settings).play()

    return asyncio.run(play())[0]


def test_the_seeds_of_an_evaluation_are_never_those_of_training():
    def seeds(key, path):
        return {record["seed"] for _, record in resolve_sources(key, path)[0].streams[0].read(None)}

    training, held_out = seeds("data.path", "seeds:1000"), seeds("eval.path", "seeds:100")
    assert training == set(range(1000)) and len(held_out) == 100 and min(held_out) > 10**6 and max(held_out) < 2**31


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["cannot be reached", "Start it"]),
        ({"openenv.url": "null"}, ["openenv.observe is set, but there is no server"]),
        (
            {"openenv.url": "me/my-space", "openenv.act": "null", "openenv.reset.seed": 1, "eval.path": "seeds:0"},
            ["is not a URL", "def act(reply)", "openenv.reset has a seed", "Give a count"],
        ),
        ({"openenv.url": "http://me:word@127.0.0.1:1", "agent.command": "true"}, ["openenv.token", "Remove one"]),
    ],
)
def test_mistakes_are_named_before_a_run_begins(refusal, settings, expected):
    output = refusal(settings)
    assert all(text in output for text in expected), output


def test_a_row_that_cannot_reset_is_named(refusal, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,seed,reset\nt4,1,\nt5,,\nt6,x,\nt7,2,hard\n")
    problems = [line for line in refusal({"data.path": "rows.csv"}).splitlines() if "rows.csv" in line]
    assert len(problems) == 2 and 'line 4: "seed"' in problems[0] and 'line 5: "reset"' in problems[1]


def test_a_server_that_stays_away_fails_the_sample(closed_url):
    [sample] = Episodes(closed_url, Script(), wait_s=0.3).once()
    assert sample.status is Status.FAILED and "openenv.wait_s" in sample.error


def test_a_socket_that_is_cut_is_tried_again_and_never_scored():
    requests = []

    async def cut(request):
        requests.append((request.path, request.headers["Authorization"]))
        await (client := web.WebSocketResponse()).prepare(request)
        await client.receive()
        await client.send_json(START)
        await client.receive()
        request.transport.abort()
        return client

    sample = played(cut, "1", token="sesame")
    assert sample.status is Status.FAILED and sample.reward is None and "dropped" in sample.error
    assert requests == [("/env/ws", "Bearer sesame")] * 2
    gave_up = played(cut, "Hm", token="sesame")
    assert (gave_up.reward, gave_up.ending, broke_reward(gave_up)) == (0, "invalid_action", False)


def test_a_redirect_is_not_followed():
    paths = []

    async def redirect(request):
        paths.append(request.path)
        raise web.HTTPFound("/elsewhere")

    assert "redirects to /elsewhere" in played(redirect, retries=0).error and paths == ["/env/ws"]
