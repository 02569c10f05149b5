"""The `judge` reward: a model behind an OpenAI-compatible server grades each reply by a rubric."""

import re
from collections.abc import Iterator
from typing import Any, Self
from urllib.parse import urlsplit

from miles.config.inputs import RewardConfig
from miles.errors import ConfigError, Problems
from miles.rewards.rubric import Rubric, Unreadable, is_copied, judged_reply, read_scale, read_verdict
from miles.rewards.scores import Result, RewardError, RewardFailure, to_results
from miles.rewards.terms import is_http
from miles.sample import Sample
from miles.secrecy import masked

_ATTEMPTS = 3
_RETRY_TEMPERATURE = 0.7
_MAX_TOKENS = 1024
_ROUTE = "/chat/completions"
_OWN_FIELDS = ("model", "messages", "stream", "n")
_FILE_NAME = re.compile(r"\S+\.(?:txt|md|ya?ml|json|jinja2?|j2)", re.IGNORECASE)


class Judge:
    """Asks for verdicts inside `async with`. It checks its settings when it is made, and its server on entry."""

    def __init__(self, config: RewardConfig) -> None:
        problems = Problems()
        problems.add(*_setting_problems(config))
        with problems.collect():
            self._rubric = Rubric((config.rubric or "").strip(), read_scale(config.judge_scale), config.judge_explains)
        problems.raise_any()
        self._config, self._fields = config, _request_fields(config, self._rubric)

    async def __aenter__(self) -> Self:
        from miles.rewards.remote import Endpoint  # Keeps aiohttp out of the workers.

        config, url = self._config, completions_url(str(self._config.judge_url))
        self._server = Endpoint("reward.judge_url", url, config.judge_key, config.timeout_s, config.concurrency)
        await self._server.__aenter__()
        try:
            await self._try_out()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.__aexit__()

    async def call(self, sample: Sample) -> dict[str, Any]:
        """An answer that stays unreadable is no RewardError, because a reply that is blamed gets a score."""
        request = self._fields | {"messages": self._rubric.messages(sample)}
        for _ in range(_ATTEMPTS):
            text, ending = _first_choice(await self._server.ask(request))
            try:
                return self._read(text, ending, judged_reply(sample))
            except Unreadable as problem:
                last = f"The last {problem}: {masked(text)!r:.300}"
            if request.get("temperature") == 0:  # It would give the same answer again.
                request = request | {"temperature": _RETRY_TEMPERATURE}
        raise RewardFailure(f"got no verdict in {_ATTEMPTS} answers. {last}")

    def _read(self, text: str, ending: Any, reply: str) -> dict[str, Any]:
        if ending == "length":  # It may end in the middle of quoting the reply.
            raise Unreadable("was cut short (raise reward.judge_args.max_completion_tokens)")
        if is_copied(verdict := read_verdict(text), reply):
            raise RewardError("got a verdict that the reply itself holds, word for word.")
        return self._rubric.reward(verdict)

    async def _try_out(self) -> None:
        try:
            await self.call(Sample("Say hello.", response="Hello."))
        except RewardFailure as failure:
            raise ConfigError(
                masked(f"The judge was tried on one reply, and {failure}\n")
                + "Check its server, reward.judge_url, reward.judge_model and reward.judge_key. "
                "To leave out a field that the server refuses, set it to null in reward.judge_args."
            ) from None


def score_without_asking(sample: Sample) -> Result | None:
    """For a reply that says nothing, to which judges are known to give credit."""
    if judged_reply(sample):
        return None
    return to_results({"reward": 0, "why": "The reply has no text outside its thinking."}, None)[0]


def completions_url(url: str) -> str:
    """From a base URL, as OpenAI's client takes it, or from the host alone, or from the whole route."""
    parts = urlsplit(url)
    base = parts.path.rstrip("/") or "/v1"
    return parts._replace(path=base.removesuffix(_ROUTE) + _ROUTE).geturl()


def _request_fields(config: RewardConfig, rubric: Rubric) -> dict[str, Any]:
    form = {"type": "json_schema", "json_schema": {"name": "verdict", "strict": True, "schema": rubric.schema()}}
    limit = None if config.judge_args.get("max_tokens") else _MAX_TOKENS  # Ours would win over the older name.
    fields = {"model": config.judge_model, "temperature": 0, "max_completion_tokens": limit, "response_format": form}
    return {name: value for name, value in (fields | config.judge_args).items() if value is not None}


def _first_choice(answer: Any) -> tuple[str, Any]:
    """Its text, and why that ended. A refusal has no text."""
    match answer:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            return text if isinstance(text := message.get("content"), str) else "", choice.get("finish_reason")
    raise RewardFailure(f"got no chat completion from reward.judge_url, but {masked(repr(answer)):.300}")


def _setting_problems(config: RewardConfig) -> Iterator[str]:
    if not is_http(config.judge_url):
        yield "The judge needs reward.judge_url, an OpenAI-compatible server such as http://localhost:30000/v1."
    elif config.judge_key and "@" in urlsplit(config.judge_url or "").netloc:
        yield "reward.judge_url has a user's name, which cannot be sent together with reward.judge_key. Remove one."
    if not config.judge_model:
        yield "The judge needs reward.judge_model, the name by which its server knows the model."
    if not (rubric := (config.rubric or "").strip()):
        yield 'The judge needs reward.rubric, which says what to look for, such as "Is the reply polite and brief?"'
    elif _FILE_NAME.fullmatch(rubric):
        yield f"reward.rubric={rubric} is a file's name. Give the text itself, as after `rubric: |` in a recipe."
    if not re.fullmatch(r"[ -~]*", (config.judge_key or "").strip()):
        yield "reward.judge_key holds a line break or a character that is not ASCII. Copy the key again."
    for name in config.judge_args.keys() & _OWN_FIELDS:
        yield f"reward.judge_args.{name} is set by miles. Remove it."
