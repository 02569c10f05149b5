"""A tiny model that reads any text, with tools and thinking in its template, and a stand-in that follows a script."""

import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from miles.agents import codex
from miles.agents.attempts import Agent
from miles.agents.program import Program
from miles.cluster.base import InProcessCluster, local_node
from miles.cluster.placement import plan_placement
from miles.config.load import load_config
from miles.engine.clock import ServingClock
from miles.engine.request import Sampling
from miles.errors import Problems
from miles.rewards.grader import NoReward
from miles.rollout.sampler import Sampler
from miles.sample import Group, Sample

needs_bubblewrap = pytest.mark.skipif(
    subprocess.run("bwrap --unshare-all --ro-bind / / true", shell=True, capture_output=True).returncode != 0,
    reason="needs bubblewrap, and the right to make user namespaces",
)
needs_claude_code = pytest.mark.skipif(
    not Path(sys.prefix, "bin/claude").exists(), reason="needs scripts/setup.sh --claude-code"
)
needs_codex = pytest.mark.skipif(not codex.HARNESS.path.exists(), reason="needs scripts/setup.sh --codex")
END = 2
# Like Qwen3's, it drops the thinking of turns before the user's last message.
TEMPLATE = """
{%- set ns = namespace(last=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|s|>tools\n' }}{% for t in tools %}{{ t | tojson }}{% endfor %}<|e|>{% endif %}
{%- for m in messages %}{{ '<|s|>' + m.role + '\n' }}
{%- if m.reasoning_content and loop.index0 > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}
{%- for c in m.tool_calls or [] %}
{{- '<tool_call>\n' + {'name': c.function.name, 'arguments': c.function.arguments} | tojson + '\n</tool_call>' }}
{%- endfor %}<|e|>{% endfor %}
{%- if add_generation_prompt %}{{ '<|s|>assistant\n' }}
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

# A client that starts in a millisecond and needs no program: `ask "$(turn user Hi)"` prints the reply.
ASK_IN_BASH = r"""
turn() { printf '{"role": "%s", "content": "%s"}' "$@"; }
ask() {
    IFS=/: read -r _ _ _ host port <<<"$ANTHROPIC_BASE_URL"
    exec 3<>"/dev/tcp/$host/$port"
    body="{\"messages\": [$1]}"
    printf '%s\r\n' 'POST /v1/messages HTTP/1.0' "x-api-key: $ANTHROPIC_API_KEY" "content-length: ${#body}" '' >&3
    printf %s "$body" >&3
    read -r -d '' reply <&3
    [[ $reply =~ \"text\":\ \"([^\"]*) ]] && echo "${BASH_REMATCH[1]}"
}"""


def byte_tokenizer():
    """One token for each byte, and `ab`, which a model can also sample as `a` and `b`."""
    words = ["<pad>", "<|s|>", "<|e|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<|s|>", "eos_token": "<|e|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)


def write_chat_model(folder):
    from tests.support.models import write_model

    write_model(folder, vocab_size=260, max_position_embeddings=8192, noise=0.02)
    byte_tokenizer().save_pretrained(folder)
    return folder


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


class Script:
    """In place of the engines. A reply is text, ids or an error to raise, and the last one repeats."""

    def __init__(self, *replies, chat_format=None):
        self.replies, self.requests = list(replies or ["Hello."]), []
        self.tokenizer = chat_format.tokenizer() if chat_format else byte_tokenizer()
        self.end_ids = chat_format.end_ids() if chat_format else (END,)
        self.clock, self.awake, self.aborted = ServingClock(), asyncio.Event(), 0
        self.awake.set()

    def sampler(self, grader=None, context=20000, max_new_tokens=500):
        sampling = Sampling(max_new_tokens, 0.7, 0.9, 20, self.end_ids)
        return Sampler(self, self.tokenizer, grader or NoReward(), sampling, "salt", context, len(self.tokenizer), 1000)

    def context(self, number):
        return self.tokenizer.decode(self.requests[number].prompt_ids)

    async def generate(self, request):
        self.requests.append(request)
        try:
            await self.awake.wait()
        except asyncio.CancelledError:
            self.aborted += 1
            raise
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if isinstance(reply, Exception):
            raise reply
        ids = self.tokenizer.encode(reply) if isinstance(reply, str) else list(reply)
        ids = (ids if ids and ids[-1] in self.end_ids else [*ids, self.end_ids[0]])[: request.remaining]
        request.ids.extend(ids)
        request.logprobs.extend(-i / 1000 for i in ids)
        request.versions.extend([len(self.requests)] * len(ids))
        request.is_complete()


def agent_config(settings):
    problems = Problems()
    config = load_config({"reward.function": "exact"} | settings, [], problems)
    problems.raise_any()
    return config


@asynccontextmanager
async def playing(folder, script, settings, metadata=None, **sampler_settings):
    """Gives a function that plays one prompt through the real gateway, runner and sandbox, and returns its samples."""
    script.clock.run(1)
    config = agent_config(settings)
    program = Program(config)
    assert program.check_record(None, metadata or {}) is None
    agent = Agent(program, config, script.tokenizer)
    sampler = replace(script.sampler(**sampler_settings), plugin=agent.play)

    async def play(prompt="Go."):
        group = Group(0, [Sample(prompt, metadata=dict(metadata or {}), prompt_ids=[1])])
        await sampler.play(group)
        return group.samples

    play.agent = agent
    cluster = InProcessCluster(plan_placement(config.placement, 1, 1, [local_node("cpu")]))
    async with agent.running(cluster, folder, folder, {}):
        yield play


def play_once(folder, script, settings, metadata=None, prompt="Go.", **sampler_settings):
    async def once():
        async with playing(folder, script, settings, metadata, **sampler_settings) as play:
            return await play(prompt)

    return asyncio.run(once())


def trace_of(folder, sample):
    return json.loads((folder / sample.metadata["agent"]["trace"]).read_text())


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not (found := condition()):
            await asyncio.sleep(0.01)
    return found


def write_task(
    folder, test, instruction="Fix it.", settings="", dockerfile="FROM ubuntu:24.04\nWORKDIR /app\n", **files
):
    contents = {"task.toml": settings, "instruction.md": instruction, "tests/test.sh": f"#!/bin/bash\n{test}\n"}
    contents |= {f"environment/{name}": text for name, text in (files | {"Dockerfile": dockerfile}).items() if text}
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return {"harbor_task": str(folder)}
