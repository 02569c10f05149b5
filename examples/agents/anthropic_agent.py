"""Two turns through Anthropic's client, streamed."""

import sys

from anthropic import Anthropic

client = Anthropic()
messages = [{"role": "user", "content": sys.stdin.read()}]


def ask() -> str:
    with client.messages.stream(model="policy", max_tokens=1024, messages=messages) as stream:
        reply = stream.get_final_text()
    messages.append({"role": "assistant", "content": reply})
    return reply


ask()
messages.append({"role": "user", "content": "Now give only the number."})
print(ask())
