"""Episodes against the real package's server, whose install takes over a minute."""

import asyncio
from pathlib import Path

import pytest

from miles import MilesError, Sample, Status
from miles.cli import main
from miles.config.inputs import RewardConfig
from miles.environments.openenv_client import Server
from miles.errors import ConfigError
from miles.rewards import Grader
from miles.sample import broke_reward
from tests.support.chat import END, Script, until, write_chat_model
from tests.support.openenv import FUNCTIONS, Episodes, serving
from tests.support.runs import Run, words

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples/openenv"


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    with serving(Path(__file__).with_name("openenv_server.py"), tmp_path_factory.mktemp("home"), urls=2) as found:
        yield found


@pytest.fixture
def url(urls):
    return urls[0]


@pytest.fixture
def narrow(urls):
    """It has one session, and drops a socket that leaves a ping for two seconds."""
    return urls[1]


async def by_steps(sample):
    return len(sample.metadata["openenv"]["rewards"])


@pytest.mark.parametrize(("rule", "reward"), [("sum", 5), ("last", 3)])
def test_an_episode_goes_on_in_one_session_and_only_its_replies_are_trained(url, rule, reward):
    script = Script("2", "3", "stop")
    [sample] = Episodes(url, script, reward=rule).once()
    assert [each["content"] for each in sample.messages] == [
        "Start 7",
        "2",
        "Total 2<|e|>",
        "3",
        "Total 5<|e|>",
        "stop",
    ]
    assert (sample.reward, sample.ending, sample.status) == (reward, "finished", Status.COMPLETED)
    assert sample.prompt == sample.messages[:1] and sample.metadata["openenv"]["rewards"] == [2, 3, None]
    trained = [token for token, kept in zip(sample.response_ids, sample.loss_mask, strict=True) if kept]
    assert script.tokenizer.decode(trained) == "2<|e|>3<|e|>stop<|e|>"
    assert script.requests[-1].prompt_ids.count(END) == 5  # The server's text stayed text.


def test_a_reward_function_decides_in_the_servers_place(url):
    async def play():
        async with Grader(RewardConfig(function=f"{__file__}:by_steps")) as grader:
            return await Episodes(url, Script("20", "stop"), grader).play()

    assert asyncio.run(play())[0].reward == 2


def test_a_rows_prompt_and_reset_are_used_and_rows_without_a_seed_differ(url):
    episodes = Episodes(f"{url.replace('http', 'ws')}/ws/", Script("stop"), reset={"name": "!"})
    assert episodes.once(1, "Add.", {"seed": "3", "reset": {"name": "?"}})[0].prompt[0]["content"] == "Add.\n\nStart 3?"
    starts = [episodes.once(1, prompt, {})[0].prompt[0]["content"][3:] for prompt in "aab"]
    assert starts[0] == starts[1] != starts[2] and starts[0].endswith("!")


def test_an_episode_that_is_cut_keeps_its_rewards_so_far(url):
    [long] = Episodes(url, Script("-1"), max_turns=3).once()
    assert (long.reward, long.ending, long.status) == (-3, "max_turns", Status.TRUNCATED)
    [wide] = Episodes(url, Script("-1"), context=50).once()
    assert (wide.reward, wide.ending, wide.status) == (-1, "context_overflow", Status.TRUNCATED)
    assert "does not fit" in Episodes(url, Script("-1"), context=10).once()[0].error


# No action; act raises; no JSON; the schema refuses it, in three ways; the environment raises, or hangs.
@pytest.mark.parametrize("reply", ["Hm", "{", '{"word": NaN}', "{}", '{"word": 1}', "rude", "many", "hang"])
def test_a_reply_that_makes_no_action_gets_its_groups_worst_reward(narrow, url, reply):
    async def play():
        episodes = Episodes(url if reply == "hang" else narrow, script := Script("-4", "stop", reply), timeout_s=2)
        play_one, turn = episodes.sampler.plugin, asyncio.Lock()

        async def in_order(*arguments):
            async with turn:
                return await play_one(*arguments)

        object.__setattr__(episodes.sampler, "plugin", in_order)
        return await episodes.play(2), script

    (good, bad), script = asyncio.run(play())
    assert (good.reward, bad.reward, bad.ending) == (-4, -4, "invalid_action"), bad.error
    assert bad.status is Status.COMPLETED and not broke_reward(bad) and len(script.requests) == 3


def test_an_invalid_action_loses_what_was_earned_or_gets_the_score_that_is_set(url):
    assert Episodes(url, Script("4", "Hm")).once()[0].reward == 0
    assert Episodes(url, Script("4", "{}"), invalid_reward=-2).once()[0].reward == -2


@pytest.mark.parametrize("reply", ["outage", "garble"])
def test_a_servers_own_error_is_no_reward(url, reply):
    [sample] = Episodes(url, Script("1", reply), reset={"name": reply}).once()
    assert sample.status is Status.FAILED and sample.reward is None and "_ERROR" in sample.error


def test_a_dropped_socket_is_a_failed_attempt_and_the_next_begins_afresh(url):
    [again] = Episodes(url, Script("5", "drop", "1", "stop")).once()
    assert again.reward == 1 and len(again.messages) == 4
    [failed] = Episodes(url, Script("5", "drop")).once()
    assert failed.status is Status.FAILED and failed.reward is None and "dropped the socket" in failed.error


def test_a_group_takes_turns_on_one_session_for_longer_than_the_wait(narrow):
    async def play():
        episodes = Episodes(narrow, script := Script("1"), max_turns=2, wait_s=1)
        script.awake.clear()
        playing = asyncio.create_task(episodes.play(24))
        await until(lambda: script.requests)
        await asyncio.sleep(4)  # Past the deadline of a ping, too.
        script.awake.set()
        return await playing, script

    samples, script = asyncio.run(play())
    assert [sample.reward for sample in samples] == [2] * 24 and len(script.requests) == 48


def test_a_server_that_others_fill_is_waited_for_until_the_deadline(narrow):
    async def play():
        patient, hasty = (Episodes(narrow, Script("3", "stop"), wait_s=seconds) for seconds in (60, 1))
        patient.script.clock.run(1)
        async with Server(patient.openenv._config).session({}, patient.script.clock):
            assert await patient.openenv.try_server(Sample("Go.")) is None
            waiting = asyncio.create_task(patient.play())
            [failed] = await hasty.play()
        return failed, *await waiting

    failed, scored = asyncio.run(play())
    assert failed.reward is None and "openenv.wait_s=1" in failed.error and "full" in failed.error
    assert scored.reward == 3


def test_a_cancelled_episode_frees_its_session(narrow):
    async def play():
        episodes = Episodes(narrow, script := Script("stop"), wait_s=20)
        script.awake.clear()
        playing = asyncio.create_task(episodes.play(3))
        await until(lambda: script.requests)
        playing.cancel()
        await asyncio.wait([playing])
        script.awake.set()
        return await episodes.play()

    assert asyncio.run(play())[0].ending == "finished"


def test_an_environment_that_ignores_its_seed_is_refused_unless_that_is_meant(url):
    with pytest.raises(MilesError, match="began differently"):
        Episodes(url, Script("stop"), reset={"unseeded": True}).once(2)
    with pytest.raises(ConfigError, match="began differently"):
        asyncio.run(Episodes(url, Script(), reset={"unseeded": True}).openenv.try_server(Sample("Go.")))
    assert all(
        each.reward == 0 for each in Episodes(url, Script("stop"), reset={"unseeded": True}, seeded=False).once(2)
    )


def test_the_plan_shows_the_first_episode(url, tmp_path, capsys):
    settings = FUNCTIONS | {"model.path": write_chat_model(tmp_path / "model"), "openenv.url": url, "run.device": "cpu"}
    assert main(["plan", *words(settings), "data.system_prompt=Add."]) == 0
    assert "system: Add.\n  user: Start 0\n" in capsys.readouterr().out
    assert main(["plan", *words(settings), "openenv.reset.over=true"]) == 2
    assert "over as soon as it is reset" in capsys.readouterr().err


def test_the_example_teaches_a_real_model_to_use_what_an_earlier_turn_returned(tmp_path):
    class Example(Run):
        arguments = ("train", EXAMPLE / "recipe.yaml")

    with (
        serving(EXAMPLE / "server.py", tmp_path, "0") as [url],
        Example(tmp_path / "run", {"openenv.url": url, "run.device": "cpu"}) as run,
    ):
        print(run.finish().output)
    before, after = (run.metrics[number]["eval/eval/reward"] for number in (0, -1))
    assert after - before >= 0.2, (before, after)
    assert all(
        step["rollout/failed"] == 0 and step.get("train/on_policy_logprob_abs_diff", 0) < 1e-4 for step in run.steps
    )
