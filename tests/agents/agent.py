"""An agent that does what its input says, line by line, in Python. `ask` calls the model."""

import json
import os
import sys
import urllib.error
import urllib.request

history = []


def ask(text="Hi"):
    history.append({"role": "user", "content": text})
    request = urllib.request.Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps({"messages": history}).encode(),
        {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"},
    )
    history.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
    return history[-1]["content"]


exec(sys.stdin.read())
