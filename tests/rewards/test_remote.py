import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from miles import Sample
from miles.config.inputs import RewardConfig
from miles.rewards import Grader, remote


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_PAUSE_S", 0.001)


def grade(*answers, count=1, **options):
    """Scores against a server that gives these answers in turn, then the last for ever."""
    requests = []
    samples = [Sample("q", 5, {"id": 1 + i}, response="five") for i in range(count)]

    async def handle(request):
        requests.append((request.path, request.headers.get("Authorization"), await request.json()))
        answer = answers[min(len(requests), len(answers)) - 1]
        answer = answer(requests[-1][2]) if callable(answer) else answer
        if answer == "hang":
            await asyncio.sleep(60)
        if answer == "drop":
            request.transport.close()
        status, text = answer if isinstance(answer, tuple) else (200, answer)
        return web.Response(status=status, text=text, headers={"Location": "/elsewhere"})

    async def run():
        app = web.Application()
        app.router.add_post("/{path}", handle)
        async with Server(app, host="127.0.0.1") as server:
            config = RewardConfig(function="remote", url=str(server.make_url("/score")), **options)
            async with Grader(config) as grader:
                await grader.score(samples)

    asyncio.run(run())
    return samples, requests


def test_the_grader_gets_the_sample_and_the_token():
    [sample], requests = grade('{"reward": 0.5, "style": 1}', token="key")
    body = {"prompt": "q", "response": "five", "label": 5, "metadata": {"id": 1}, "status": "pending"}
    assert requests == [("/score", "Bearer key", body)]
    assert (sample.reward, sample.reward_parts) == (0.5, {"style": 1})


def test_passing_faults_are_retried():
    [sample], _ = grade((503, ""), "drop", (429, ""), "1")
    assert sample.reward == 1


@pytest.mark.parametrize(
    ("answer", "attempts", "message"),
    [
        ((401, "who?"), 1, "HTTP 401: who?"),
        ((307, ""), 1, "HTTP 307"),
        ("<html>", 1, "not JSON"),
        ("null", 1, "returned None"),
        ("1" + " " * 2**21, 1, "over 1 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_lasting_fault_fails_the_sample_after_bounded_attempts(answer, attempts, message):
    [sample], requests = grade(answer)
    assert sample.reward is None and message in sample.error
    assert [path for path, _, _ in requests] == ["/score"] * attempts


@pytest.mark.parametrize("status", [500, 503])
def test_an_outage_is_waited_out_and_shown_once(status, miles_log):
    samples, _ = grade("1", *[(status, "down")] * 20, "1", count=4)
    assert [sample.reward for sample in samples] == [1] * 4
    assert miles_log.text.count("Waiting for reward.url") == 1


def test_an_outage_that_outlasts_the_deadline_fails_the_sample():
    [sample], _ = grade((503, "down"), timeout_s=0.5)
    assert sample.reward is None and "in 0.5 s. The last error: HTTP 503: down" in sample.error


def test_a_sample_that_crashes_the_grader_does_not_hold_the_step_until_the_deadline():
    samples, _ = grade(lambda body: (500, "bug") if body["metadata"]["id"] == 2 else "1", count=3, timeout_s=3600)
    assert [sample.reward for sample in samples] == [1, 0, 1] and "this sample alone" in samples[1].error


@pytest.mark.parametrize("answer", ["hang", (422, "unreadable")], ids=str)
def test_a_reply_that_the_grader_alone_cannot_take_is_penalized(answer):
    samples, _ = grade(lambda body: answer if body["metadata"]["id"] == 2 else "1", count=3, timeout_s=0.5)
    assert [(sample.reward, sample.penalized) for sample in samples] == [(1, False), (0, True), (1, False)]


def test_an_outage_is_not_scored_even_with_on_timeout():
    [sample], _ = grade("hang", timeout_s=0.2, on_timeout=0)
    assert sample.reward is None and "no score from reward.url" in sample.error


def test_more_samples_than_connections_are_all_scored():
    samples, _ = grade("1", count=600)
    assert [sample.reward for sample in samples] == [1] * 600
