"""Memory of the gateway and the runners over waves of attempts, each with a long trace.

The engine is scripted. It answers only once every attempt of a wave has called it, so they all run at once.

python -m benchmarks.agent_memory
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.chat import ASK_IN_BASH, Script, playing, until

AGENT = f"""{ASK_IN_BASH}
read -r question
first=$(ask "$(turn user "$question")")
ask "$(turn user "$question"),$(turn assistant "$first"),$(turn user "Go on.")"
"""


async def measure(folder: Path, at_once: int, waves: int, tokens: int) -> None:
    (folder / "agent.sh").write_text(AGENT)
    script, process = Script("y" * 400), psutil.Process()
    settings = {"agent.command": f"bash {folder / 'agent.sh'}", "agent.max_concurrent": at_once, "agent.retries": 0}
    print("| Attempts | RSS with all running, MiB | RSS after, MiB | Descriptors after | Attempts per second |")
    print("|--:" * 5 + "|")
    async with playing(folder, script, settings) as play:
        for wave in range(1, waves + 1):
            began = time.perf_counter()
            script.awake.clear()
            playing_all = asyncio.gather(*(play("x" * tokens) for _ in range(at_once)))
            await until(lambda: len(script.requests) == at_once, seconds=300)
            full = process.memory_info().rss >> 20
            script.awake.set()
            for [sample] in await playing_all:
                assert sample.metadata["agent"]["calls"] == 2 and not sample.error, sample.error
            script.requests.clear()
            del playing_all
            after, rate = process.memory_info().rss >> 20, at_once / (time.perf_counter() - began)
            print(f"| {wave * at_once:,} | {full} | {after} | {process.num_fds()} | {rate:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--at-once", type=int, default=256)
    parser.add_argument("--waves", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8000, help="in each prompt")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(measure(Path(scratch), arguments.at_once, arguments.waves, arguments.tokens))
