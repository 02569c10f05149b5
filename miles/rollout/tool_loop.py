"""The episode of a run that has tools and no episode of its own."""

from miles.chat.codec import OTHER_TEMPLATE, Chat, Refusal
from miles.config.schema import RolloutConfig
from miles.data.forms import function_of
from miles.data.offer import Offer
from miles.errors import ConfigError, Problems
from miles.rollout.context import RolloutContext
from miles.rollout.conversation import count
from miles.rollout.tools import KEY, Tool
from miles.sample import Sample, Status


async def use_tools(sample: Sample, context: RolloutContext, max_turns: int) -> Sample:
    """Runs the model's calls, in order, until it answers without one."""
    for turns_left in reversed(range(max_turns)):
        try:
            turn = await context.turn(sample)
        except Refusal:
            if not sample.transcript:
                raise
            return _cut(sample, "template_refusal")  # Of a tool's result, which the reply asked for.
        if sample.status is Status.TRUNCATED or not (turn.tool_calls or turn.has_bad_call):
            break
        if not turns_left:
            return _cut(sample, "max_turns")
        for call in turn.tool_calls:
            await context.run_tool(sample, call)
            if sample.status is Status.FAILED:
                return sample
        if turn.has_bad_call:  # Templates take a tool's message only after a call.
            names = ", ".join(str(function_of(schema).get("name")) for schema in sample.tool_schemas)
            context.add_user_message(sample, f"Error: the call is malformed, or its tool is not one of: {names}.")
            count(sample, tool_errors=1)
    return sample


def _cut(sample: Sample, ending: str) -> Sample:
    sample.status, sample.ending = Status.TRUNCATED, ending
    return sample


def load_tools(config: RolloutConfig, problems: Problems) -> dict[str, Tool]:
    """By the name that the model calls each."""
    tools: dict[str, Tool] = {}
    for plugin in config.tools:
        with problems.collect():
            tool = Tool(plugin, config.tool_timeout_s)
            if tools.setdefault(tool.name, tool) is not tool:
                raise ConfigError(f'{KEY} has two tools called "{tool.name}". Rename one.')
    if config.max_turns != RolloutConfig().max_turns and (config.generate or not config.tools):
        reason = "rollout.generate counts its own turns" if config.generate else f"{KEY} is not set"
        problems.add(f"rollout.max_turns has no effect, because {reason}. Remove it.")
    if config.tool_timeout_s != RolloutConfig().tool_timeout_s and not config.tools:
        problems.add(f"rollout.tool_timeout_s has no effect, because {KEY} is not set. Remove it.")
    return tools


def offer_of(tools: dict[str, Tool], chat: Chat | None) -> Offer:
    """For the run's prompts. Raises unless the model can be told of the tools, call them and read their results."""
    if chat is None:
        raise ConfigError(f"{KEY} needs the model's chat template. Remove data.apply_chat_template=false.")
    if not (chat.offers_tools and chat.shows_results):
        lacking = "a tool's result" if chat.offers_tools else "tools and their calls"
        raise ConfigError(f"{KEY}: the model's chat template has no known form for {lacking}. {OTHER_TEMPLATE}")
    return Offer([tool.schema for tool in tools.values()], chat.introduction)
