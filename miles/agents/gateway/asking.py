"""A call as the gateway holds it, and what the three APIs share in reading one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from miles.agents.gateway import fields
from miles.agents.gateway.fields import Given, Needed, Table
from miles.chat.codec import Question, Refusal
from miles.chat.turn import ToolCall

_FORMATS: dict[str, Table] = {"text": {}, "grammar": {"syntax": str, "definition": str, "grammar": dict}}
CUSTOM_TOOL: Table = {"name": Needed(str), "description": str, "format": dict}
SCHEMA: Table = {"schema": dict, "name": str, "description": str, "strict": fields.STRICT}


class Tool(NamedTuple):
    """A tool that the agent offers. The model is shown `schema`, always that of a function."""

    name: str
    schema: dict[str, Any]
    is_custom: bool = False  # It takes one text, and no arguments.
    namespace: str | None = None


@dataclass(frozen=True)
class Asked(Question):
    """A question, and the form in which its client wants the answer."""

    offered: Mapping[str, Tool] = field(default_factory=dict)  # By the name that the model sees.
    wants_logprobs: bool = False


class Choice(NamedTuple):
    """A `tool_choice`. `names` are the tools that it leaves, if not all."""

    is_forced: bool = False
    names: list[str] | None = None


def function(name: str, description: str | None, parameters: Any, namespace: str | None = None) -> Tool:
    shown = {"name": shown_name(name, namespace), "description": description, "parameters": parameters}
    present = {key: value for key, value in shown.items() if value is not None}
    return Tool(name, {"type": "function", "function": present}, namespace=namespace)


def custom(given: Given, where: str, namespace: str | None = None) -> Tool:
    """No template has a form for a tool that takes free text, so the text is a function's one argument."""
    form = fields.read_kind(_FORMATS, given["format"] or {}, f"{where}.format", "text")
    about = "The tool's whole input, as plain text."
    if form["type"] == "grammar":
        grammar = form["grammar"] or form
        about += f" It must follow this {grammar.get('syntax')} grammar:\n{grammar.get('definition')}"
    properties = {"input": {"type": "string", "description": about}}
    parameters = {"type": "object", "properties": properties, "required": ["input"]}
    return function(given["name"], given["description"], parameters, namespace)._replace(is_custom=True)


def shown_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def earlier_call(call_id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    """A call in a client's history. Templates want an object, so any other arguments are put inside one."""
    decoded = arguments or {}
    try:
        while isinstance(decoded, str):  # Some clients encode twice.
            decoded = json.loads(decoded)
    except ValueError:
        pass
    called = {"name": name, "arguments": decoded if isinstance(decoded, dict) else {"arguments": arguments}}
    return ({"id": call_id} if call_id else {}) | {"type": "function", "function": called}


def payload(call: ToolCall, tool: Tool) -> dict[str, str]:
    """What an OpenAI client runs. A custom tool gets arguments that miss its schema as they are, to reject."""
    written = json.dumps(call.arguments, ensure_ascii=False)
    if not tool.is_custom:
        return {"arguments": written}
    is_one_text = list(call.arguments) == ["input"] and isinstance(call.arguments["input"], str)
    return {"input": call.arguments["input"] if is_one_text else written}


def terms(tools: list[Tool], choice: Choice, *, one_call: bool, reply_format: Given | None) -> dict[str, Any]:
    """The fields of `Asked` that say what the reply may be. What sampling cannot enforce, the model is told."""
    offered = {tool.schema["function"]["name"]: tool for tool in tools}
    if len(offered) < len(tools):
        names = [tool.schema["function"]["name"] for tool in tools]
        raise Refusal(f"tools has two that are named {max(names, key=names.count)!r:.60}. Rename one.", param="tools")
    if unknown := [name for name in choice.names or () if name not in offered]:
        raise Refusal(f"tool_choice names {unknown[0]!r:.60}, which is not among the tools.", param="tool_choice")
    offered = {name: tool for name, tool in offered.items() if choice.names is None or name in choice.names}
    demands = []
    if offered and choice.is_forced:
        demands.append(f"You must call {next(iter(offered)) if len(offered) == 1 else 'a tool'} in your next reply.")
    if offered and one_call:
        demands.append("Make at most one tool call in a reply.")
    if reply_format is not None:
        demands.append(_format_demand(reply_format))
    return {
        "tools": [tool.schema for tool in offered.values()],
        "offered": offered,
        "one_call": one_call,
        "demands": "\n".join(demands),
        "constrained": choice.is_forced or reply_format is not None,
    }


def _format_demand(given: Given) -> str:
    lines = ["Give your answer as JSON, with no other text and no code fence."]
    lines += [f"Its {key}: {given[key]}" for key in ("name", "description") if given.get(key)]
    if given.get("schema"):
        lines.append(f"It must follow this JSON schema:\n{json.dumps(given['schema'], ensure_ascii=False)}")
    return "\n".join(lines)
