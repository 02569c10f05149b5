"""A real depot, on a thread of this process."""

import functools
from array import array
from contextlib import asynccontextmanager

from miles.cluster.in_process import InProcessHandle
from miles.engine.depot_client import DepotClient
from miles.engine.pieces import Receipt
from miles.rundir.sample_file import SampleWriter
from miles.sample import COLUMNS


@asynccontextmanager
async def running_depot():
    depot = DepotClient(
        lambda key: InProcessHandle("depot", 60, functools.partial(SampleWriter, "127.0.0.1", key)), "127.0.0.1"
    )
    await depot.start()
    depot.shelf = depot.handle._worker.result().shelf
    try:
        yield depot
    finally:
        await depot.stop()


def store(depot, sample, name):
    """Moves the tokens of a reply that is all sampled, at one version."""
    ids, logprobs = array("i", sample.response_ids), array("d", sample.logprobs)
    depot.shelf[name] = ids.tobytes(), logprobs.tobytes()
    receipt = Receipt(len(ids), -sum(logprobs), ids[:2].tobytes(), ids[-1])
    vars(sample).update(dict.fromkeys(COLUMNS, depot.stored(name, sample.weight_versions[0], receipt)))
    return sample
