"""Two turns through OpenAI's client. Nothing here knows about miles: the client reads its address and key."""

import sys

from openai import OpenAI

client = OpenAI()
messages = [{"role": "user", "content": sys.stdin.read()}]


def ask() -> str:
    reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content
    messages.append({"role": "assistant", "content": reply})
    return reply


ask()
messages.append({"role": "user", "content": "Now give only the number."})
print(ask())
