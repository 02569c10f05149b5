"""The user's Python functions as tools: their schemas, and calls whose every failure is text for the model."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import json
import logging
import re
import threading
import traceback
from collections.abc import Callable
from typing import Any

import docstring_parser
import msgspec

from miles.errors import ConfigError, MilesError
from miles.plugins import is_async, load_plugin
from miles.rollout.attachments import attached, has_image
from miles.sample import Sample
from miles.secrecy import masked

log = logging.getLogger(__name__)

KEY = "rollout.tools"
_NAME = re.compile(r"[\w-]{1,64}")
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_JSON_TYPES = {str: "string", int: "integer"}


class ToolFailure(Exception):
    """A call that gave no result. The message is for the model."""


class Tool:
    """A function that the model may call. A parameter of the type `miles.Sample` gets the sample, and is not shown."""

    def __init__(self, plugin: str, timeout_s: float) -> None:
        self._function, self._where, self._timeout_s = load_plugin(KEY, plugin), f"{KEY}={plugin}", timeout_s
        self.plugin, own_name = plugin, getattr(self._function, "__name__", "")
        self.name: str = own_name if _NAME.fullmatch(own_name) else plugin.rpartition(":")[2]
        self._reported: set[type] = set()
        parameters = self._parameters()
        self._for_sample = [each.name for each in parameters if each.annotation is Sample]
        self._shown = {each.name: each for each in parameters if each.annotation is not Sample}
        self._required = [name for name, each in self._shown.items() if each.default is each.empty]
        self.schema = {"type": "function", "function": self._described()}

    async def call(self, arguments: dict[str, Any], sample: Sample) -> str:
        """The result as text. Raises ToolFailure, or the tool's own MilesError."""
        given = self._converted(arguments) | dict.fromkeys(self._for_sample, sample)
        # Not `wait_for`, which would wait for ever on a tool that swallows its cancellation.
        task = asyncio.create_task(self._run(given, sample))
        try:
            if not (await asyncio.wait([task], timeout=self._timeout_s))[0]:
                self._report(ToolFailure, f"took over rollout.tool_timeout_s={self._timeout_s:g}")
                raise ToolFailure(f"{self.name} gave no result in {self._timeout_s:g} seconds.")
        finally:
            task.cancel()
        if isinstance(result := task.result(), str):
            return masked(result)
        if isinstance(result, MilesError):
            raise result
        self._report(type(result), "raised", result)
        raise ToolFailure(masked(f"{type(result).__name__}: {result}"))

    async def _run(self, given: dict[str, Any], sample: Sample) -> str | BaseException:
        try:
            result = self._function(**given) if is_async(self._function) else await _in_a_thread(self._function, given)
            result = await result if inspect.isawaitable(result) else result
            if has_image(result):  # Encoding and decoding it would hold up every other episode.
                return await asyncio.to_thread(attached, sample, result, _as_text)
            return _as_text(result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # Code under test may well call exit().
            return error.args[0] if isinstance(error, _Raised) else error

    def _converted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Models often quote a number, so "2" passes for one."""
        problems = [f'there is no argument "{name}"' for name in arguments if name not in self._shown]
        problems += [f'"{name}" is missing' for name in self._required if name not in arguments]
        converted = {}
        for name in (name for name in self._shown if name in arguments):
            try:
                converted[name] = msgspec.convert(arguments[name], self._shown[name].annotation, strict=False)
            except (msgspec.ValidationError, ValueError, RecursionError) as error:
                problems.append(f'"{name}": {error}')
        if problems:
            raise ToolFailure(f"bad arguments for {self.name}({', '.join(self._shown)}): {'; '.join(problems)}.")
        return converted

    def _report(self, kind: type, what: str, error: BaseException | None = None) -> None:
        """It may be a fault of the tool, which the model alone would otherwise see."""
        if kind not in self._reported:
            self._reported.add(kind)
            trace = f"\n{''.join(traceback.format_exception(error)).rstrip()}" if error else ""
            log.warning("%s %s. The model is told, and rollout/tool_errors counts these.%s", self._where, what, trace)

    def _parameters(self) -> list[inspect.Parameter]:
        try:
            parameters = list(inspect.signature(self._function, eval_str=True).parameters.values())
        except Exception as error:  # An annotation that is a string is code.
            raise ConfigError(f"{self._where}: its signature cannot be read ({error}). Fix its annotations.") from None
        if inspect.isgeneratorfunction(self._function) or inspect.isasyncgenfunction(self._function):
            raise ConfigError(f"{self._where} is a generator. Have it return its result.")
        for each in parameters:
            if each.kind not in _BY_NAME:
                raise ConfigError(
                    f"{self._where}: the model gives arguments by name, so `{each}` cannot be. Change it."
                )
            if each.annotation is each.empty:
                raise ConfigError(f"{self._where}: `{each.name}` has no type. Give it one, as in `{each.name}: str`.")
        return parameters

    def _described(self) -> dict[str, Any]:
        documented = self._function.func if isinstance(self._function, functools.partial) else self._function
        doc = docstring_parser.parse(inspect.getdoc(documented) or "")
        notes = {each.arg_name: " ".join(each.description.split()) for each in doc.params if each.description}
        properties = {}
        for name, each in self._shown.items():
            try:
                properties[name] = _schema_of(each.annotation) | ({"description": notes[name]} if name in notes else {})
            except (TypeError, RecursionError):
                raise ConfigError(
                    f"{self._where}: `{each}` has no JSON schema. Use str, int, float, bool, Literal, a list, a dict "
                    "or a dataclass."
                ) from None
        parameters = {"type": "object", "properties": properties, "required": self._required}
        return {"name": self.name, "description": (doc.description or "").strip(), "parameters": parameters}


class _Raised(Exception):
    """Carries any exception out of a thread. A future refuses some, such as StopIteration."""


def _in_a_thread(function: Callable[..., Any], given: dict[str, Any]) -> asyncio.Future[Any]:
    """A thread of its own, so that a call which never returns holds up neither other calls nor the run's end."""
    result: concurrent.futures.Future[Any] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function(**given))
        except BaseException as error:
            result.set_exception(_Raised(error))

    threading.Thread(target=run, name="tool", daemon=True).start()
    return asyncio.wrap_future(result)


def _schema_of(annotation: Any) -> dict[str, Any]:
    """With no references, which templates do not follow, and with a type beside each list of choices."""
    whole = msgspec.json.schema(annotation)
    definitions = whole.pop("$defs", {})

    def plain(node: Any) -> Any:
        if not isinstance(node, dict):
            return list(map(plain, node)) if isinstance(node, list) else node
        if "$ref" in node:
            return plain(definitions[node["$ref"].rpartition("/")[2]])
        kinds = {_JSON_TYPES.get(type(each)) for each in node["enum"]} if type(node.get("enum")) is list else {None}
        typed = {"type": kinds.pop()} if len(kinds) == 1 and None not in kinds else {}
        return typed | {name: plain(value) for name, value in node.items()}

    return dict(plain(whole))


def _as_text(result: Any) -> str:
    if isinstance(result, dict | list):
        with contextlib.suppress(TypeError):  # A key that JSON has no place for.
            result = json.dumps(result, ensure_ascii=False, default=str)
    return result.decode(errors="replace") if isinstance(result, bytes) else str(result)
