"""Memory of the gateway and the runners over many attempts, each with a long trace. The engine is scripted.

python -m benchmarks.agent_memory
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.chat import ASK_IN_BASH, Script, playing

AGENT = f"""{ASK_IN_BASH}
read -r question
first=$(ask "$(turn user "$question")")
ask "$(turn user "$question"),$(turn assistant "$first"),$(turn user "Go on.")"
"""
AT_ONCE, ROWS = 10, 5


async def measure(folder: Path, attempts: int, tokens: int) -> None:
    (folder / "agent.sh").write_text(AGENT)
    script, process = Script("y" * 400), psutil.Process()
    print("| Attempts | RSS, MiB | Descriptors | Traces on disk, MiB | Attempts per second |\n|--:|--:|--:|--:|--:|")
    async with playing(folder, script, {"agent.command": f"bash {folder / 'agent.sh'}"}) as play:
        began = time.perf_counter()
        for done in range(AT_ONCE, attempts + 1, AT_ONCE):
            played = await asyncio.gather(*(play("x" * tokens) for _ in range(AT_ONCE)))
            assert all(sample.metadata["agent"]["calls"] == 2 for [sample] in played), played[0][0].error
            script.requests.clear()
            if done % (attempts // ROWS) == 0:
                disk = sum(path.stat().st_size for path in folder.glob("traces/*/*")) >> 20
                rate = done / (time.perf_counter() - began)
                print(f"| {done:,} | {process.memory_info().rss >> 20} | {process.num_fds()} | {disk} | {rate:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--attempts", type=int, default=2000)
    parser.add_argument("--tokens", type=int, default=8000, help="in each prompt")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(measure(Path(scratch), arguments.attempts, arguments.tokens))
