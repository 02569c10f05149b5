"""The driver's time and memory for one step of a large job, against SIMULATED workers.

    python -m benchmarks.scale [DEVICES ...] [--mode async]

The plan, loop, dispatcher, engine pool, reward workers, packer, publisher and run folder are the real ones. Each
device stands for an H200 with 16 samples of 8,192 tokens a step, of a dense model of 32 billion parameters.
Checksums are off, as they are in most steps. What the workers themselves do, such as building tries, is not measured.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import multiprocessing
import resource
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
from transformers import AutoTokenizer

from benchmarks import workloads
from benchmarks.simulated_workers import Everyone, SimulatedCluster
from miles import loop
from miles.cluster.base import local_node
from miles.cluster.connect import hold_devices
from miles.cluster.placement import Device, Node, Placement
from miles.cluster.signals import Stop
from miles.config.schema import ClusterConfig
from miles.devices.engine_options import engine_options
from miles.devices.host import Host, collect_garbage_rarely
from miles.engine import client
from miles.job import packer
from miles.job.wiring import Job
from miles.job.workers import OwnWorkers
from miles.launch.request import read_request
from miles.models import find_model
from miles.plan.plan import make_plan
from miles.rundir.directory import RunDirectory
from miles.rundir.reporters import Reporters

ROOT = Path(__file__).resolve().parent.parent
GIB = 1 << 30
SAMPLES_PER_DEVICE, GROUP, PROMPT, REPLY = 16, 8, 512, 7680
MODEL = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "eos_token_id": 2,
}
# Assumed, not measured: 25 ms for each token of a reply, and training at 400 TFLOP/s a device.
GENERATION_S = 0.025 * REPLY
TRAINING_S = 6 * 32.8e9 * SAMPLES_PER_DEVICE * (REPLY + PROMPT / GROUP) / 400e12
# The driver's work, in order, and whether the devices always wait for it. They wait for replies' texts and rewards
# only as far as replies end together, and for the later part's packing and the samples' file only if those
# take longer than training does. So it is with the prompts, which are prepared while the step before trains.
STAGES = {
    "Prompts": False,
    "Requests": True,
    "Replies, rewards": False,
    "Packing": True,
    "While training": False,
    "Sync, switch": True,
}


class Meter:
    """Gives the process's CPU time to one stage after another. Waiting for the simulated workers does not count."""

    def __init__(self):
        self.seconds = Counter()
        self._since = time.process_time()

    def ends_at(self, stage, owner, name, when=lambda *_: True):
        """The stage lasts until the last call of this function."""
        original = getattr(owner, name)

        def marked(*args):
            if when(*args):
                now = time.process_time()
                self.seconds[stage] += now - self._since
                self._since = now
            return original(*args)

        return mock.patch.object(owner, name, marked)


class Counted:
    """A function that counts its calls, and unlike a mock keeps none of their arguments."""

    def __init__(self, function):
        self.calls, self._function = 0, function

    def __call__(self, *args):
        self.calls += 1
        return self._function(*args)


def write_inputs(folder, prompts):
    """The model's folder, without weights, and a prompt file. Gives the ids of some English."""
    tokenizer = AutoTokenizer.from_pretrained(find_model(workloads.MODEL)[0].folder)
    tokenizer.model_max_length = 1 << 30
    tokenizer.save_pretrained(folder / "model")
    (folder / "model" / "config.json").write_text(json.dumps(MODEL))
    text = tokenizer.encode("".join(path.read_text("utf-8") for path in sorted(ROOT.glob("docs/*.md"))))
    rows = ({"prompt": tokenizer.decode(text[7 * n :][:PROMPT]), "label": ""} for n in range(prompts))
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return text


def plan_for(devices, mode, folder):
    settings = {
        "run": {"dir": str(folder / "run"), "steps": 1, "device": "cuda"},
        "cluster": {"address": "simulated:6379"},
        "model": {"path": "simulated/dense-32b"},
        "data": {"path": str(folder / "prompts.jsonl"), "apply_chat_template": False, "max_prompt_tokens": 2 * PROMPT},
        "rollout": {
            "prompts_per_step": devices * SAMPLES_PER_DEVICE // GROUP,
            "samples_per_prompt": GROUP,
            "mode": mode,
            "max_new_tokens": REPLY,
        },
        "reward": {"function": f"{workloads.__file__}:alternating", "workers": 1},
        "trainer": {"tp": 8, "recompute": True},
        "engine": {"tp": 4},
        "weights": {"verify_every": 0},
    }
    request, host = read_request(settings, []), Host("simulated", 128, 2000 * GIB, 1000 * GIB, 8, 139 * GIB)
    with mock.patch("miles.models.folder.download", return_value=folder / "model"):
        return make_plan(request.config, [Node(f"{n}", f"{n}", host, 8) for n in range(devices // 8)], request.problems)


async def one_step(devices, mode, folder):
    """The CPU seconds of each stage, and how far the driver's memory rose. A first step pays for all of its pages."""
    samples = devices * SAMPLES_PER_DEVICE
    text = write_inputs(folder, samples // GROUP)
    plan, directory, meter = plan_for(devices, mode, folder), RunDirectory(folder / "run"), Meter()
    interval = engine_options("cuda", 0)["stream_interval"]
    create = functools.partial(Everyone, folder / "model", text, samples, REPLY, interval)
    own = Placement((local_node("cpu"),), (Device(0, 0),), ())
    with directory.owned(), contextlib.ExitStack() as patches:
        directory.prepare(plan.config, {})
        async with plan.grader, hold_devices(ClusterConfig(), own, "cpu", directory.logs) as cluster:
            handle = cluster.spawn("everyone", create, own.devices[0], {}, directory.logs / "everyone.log", 600)
            job = Job(plan, OwnWorkers(plan, directory, SimulatedCluster(plan.placement, handle)), directory, Stop(0))

            def is_first_part(method, *_):
                """Once the ranks have a part, they train while the driver packs the rest."""
                return method in ("train", "call_each") and packed.calls == 1

            packed = patches.enter_context(mock.patch.object(packer, "pack", Counted(packer.pack)))
            for patch in [
                mock.patch.object(Reporters, "start"),  # The report has a process of its own.
                meter.ends_at(None, job, "next_batch"),
                meter.ends_at("Requests", client, "generate_body"),
                meter.ends_at("Replies, rewards", job.source.dispatcher, "oldest_finished"),
                meter.ends_at("Packing", handle, "_invoke", is_first_part),
                meter.ends_at("While training", job.journal, "commit_samples"),
                meter.ends_at("Sync, switch", job.journal, "end_step", lambda: job.trained),
            ]:
                patches.enter_context(patch)
            before = psutil.Process().memory_info().rss
            began = time.process_time()
            await job.source.prepare()
            meter.seconds["Prompts"] = time.process_time() - began
            await loop.run(job)
    assert (
        job.journal.record["rollout/response_tokens"] == samples * REPLY < job.journal.record["train/computed_tokens"]
    )
    return meter.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def measure(devices, mode):
    collect_garbage_rarely()  # As the command does.
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(one_step(devices, mode, Path(folder)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("devices", nargs="*", type=int, default=[8, 128, 1024, 4096], help="multiples of 8")
    parser.add_argument("--mode", choices=["sync", "async"], default="sync", help="in async, tokens reach the driver")
    sizes = (arguments := parser.parse_args()).devices
    if any(size < 8 or size % 8 for size in sizes):
        parser.error("a node has 8 devices: give multiples of 8")
    step = GENERATION_S + TRAINING_S
    print(f"SIMULATED workers. The driver's CPU seconds, and their share of an assumed step of {step:.0f} s.\n")
    names = [
        "Devices",
        "Samples",
        *STAGES,
        "Always waited for",
        "All",
        "All, ms a sample",
        "Memory, GiB",
        "KiB a sample",
    ]
    print(f"| {' | '.join(names)} |\n|{'--:|' * len(names)}")
    for devices in sizes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, memory = fresh.submit(measure, devices, arguments.mode).result()
        samples, total = devices * SAMPLES_PER_DEVICE, sum(seconds[stage] for stage in STAGES)
        waited = sum(seconds[stage] for stage, waits in STAGES.items() if waits)
        cells = [f"{devices:,}", f"{samples:,}", *(f"{seconds[stage]:.2f}" for stage in STAGES)]
        cells += [f"{waited / step:.1%}", f"{total / step:.1%}", f"{1000 * total / samples:.1f}"]
        print(f"| {' | '.join(cells)} | {memory / GIB:.2f} | {memory / 1024 / samples:.0f} |", flush=True)


if __name__ == "__main__":
    main()
