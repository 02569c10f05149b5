"""Plug-ins that the tests name in their configs."""

import asyncio
import json
import os
import time
from pathlib import Path

import miles


def reward(sample):
    return sum(token == sample.label for token in sample.response_ids) / 2


def scaled(sample):
    return reward(sample) * miles.run_config()["run"]["plugin_args"]["scale"]


def varied(sample):
    """Differs between nearly any two replies, so that every group has a gradient."""
    return sum((i + 1) * token for i, token in enumerate(sample.response_ids)) % 7 / 7


def raises(sample):
    return 1 / 0


async def slow_sometimes(sample):
    """Rows that are multiples of 5 take longer than several steps."""
    await asyncio.sleep(1.0 if sample.row % 5 == 0 else 0)
    return varied(sample)


async def two_turns(sample, context):
    await context.generate(sample)
    sample.append_context([3, 8 + sample.row % 8])
    await context.generate(sample)
    return sample


async def each_call_its_own_way(sample, context):
    """The sample that it returns is built anew from the tokens."""
    await context.generate(sample, temperature=1.6, max_new_tokens=3)
    sample.append_context([3])
    await context.generate(sample, temperature=0, max_new_tokens=2)
    await context.generate(sample, temperature=0.5, top_k=7, max_new_tokens=3)
    await context.generate(sample, max_new_tokens=2)
    columns = {name: getattr(sample, name) for name in ("response_ids", "logprobs", "loss_mask", "weight_versions")}
    return miles.Sample(sample.prompt, prompt_ids=sample.prompt_ids, **columns)


async def two_rows_first(sample, context):
    """Rows 0 and 1 fill the first batch after one token, while the other rows' replies have only begun."""
    if sample.row > 1:
        return await two_turns(sample, context)
    await context.generate(sample, max_new_tokens=1)
    sample.reward = sample.index
    return sample


async def no_hooks(context, step):
    return []


async def swallowed_hooks(context, step, **options):
    return []


class Recorder(miles.RolloutHooks):
    """Appends each call to the file that HOOK_LOG names."""

    def _note(self, *call):
        with open(os.environ["HOOK_LOG"], "a") as file:
            print(json.dumps(call), file=file)

    def begin_progress_batch(self, target_weight_version, step_target_groups, initial_completed):
        self._note("begin", target_weight_version, step_target_groups, initial_completed)

    def bump_completed(self, *, target_weight_version):
        self._note("bump", target_weight_version)

    def end_progress_batch(self):
        self._note("end")

    def report_preempt(self, engine_index, worker_url):
        self._note("preempt", engine_index)

    def before_training(self, step, groups):
        self._note("before", step, len(groups))

    def after_training(self, step, metrics):
        self._note("after", step)


class Gate(miles.RolloutHooks):
    """Holds the run after step GATE_STEP until the file GATE_FILE exists, so that a signal lands at a known place."""

    def after_training(self, step, metrics):
        while str(step) == os.environ.get("GATE_STEP") and not os.path.exists(os.environ["GATE_FILE"]):
            time.sleep(0.02)


class Scripted(miles.RolloutHooks):
    """Follows the files in the folder that SCRIPT names. An adapter's letter is that of its PEFT folder.

    It touches LETTER-STEP as a step's batch begins. Then it raises if LETTER-STEP.fail exists, and blocks while
    LETTER-STEP.hold does.
    """

    def begin_progress_batch(self, target_weight_version, step_target_groups, initial_completed):
        mark = Path(os.environ["SCRIPT"], f"{self.adapter_id.split('-')[1]}-{target_weight_version + 1}")
        mark.touch()
        assert not mark.with_suffix(".fail").exists(), "the script says so"
        while mark.with_suffix(".hold").exists():
            time.sleep(0.002)


async def longest_waits(sample):
    """In the step that HOLD_STEP names, a reply that was cut touches HOLD_FILE, and waits while that exists."""
    if sample.status is miles.Status.TRUNCATED and str(sample.weight_versions[0] + 1) == os.environ.get("HOLD_STEP"):
        if not os.path.exists(f"{os.environ['HOLD_FILE']}.done"):
            Path(os.environ["HOLD_FILE"]).touch()
        while os.path.exists(os.environ["HOLD_FILE"]):
            await asyncio.sleep(0.02)
    return varied(sample)
