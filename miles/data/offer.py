"""The tools that a run offers in every prompt."""

from collections.abc import Callable
from dataclasses import dataclass

from miles.data.forms import Tools, function_of
from miles.data.problems import BadRecord
from miles.sample import Messages


@dataclass(frozen=True)
class Offer:
    """The schemas of a run's tools. `introduce` words them for the system message, if the template lists none."""

    tools: Tools
    introduce: Callable[[Tools], str | None]

    def chosen(self, own: Tools | None) -> Tools:
        """A record's own schemas take the place of the run's, so each must be of a tool that the run has."""
        names = [function_of(tool)["name"] for tool in self.tools]
        for tool in own or ():
            if (name := function_of(tool).get("name")) not in names:
                raise BadRecord(
                    f"the record offers the tool {name!r:.60}, which rollout.tools lacks ({', '.join(names)}). "
                    "Add it there, or set data.tools_key=null."
                )
        return own or self.tools

    def shown(self, messages: Messages, own: Tools | None) -> tuple[Messages, Tools | None]:
        """What the template gets."""
        text = self.introduce(tools := self.chosen(own))
        return (with_system_text(messages, text), None) if text else (messages, tools)


def with_system_text(messages: Messages, text: str) -> Messages:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]
