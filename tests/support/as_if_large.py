"""Hooks whose import gives each rank a relay and each device a depot, and makes a batch of eight a large one.

It imports Ray first, as a user's code may.
"""

import ray  # noqa: F401

import miles
from miles.cluster import relay
from miles.job import packer
from miles.sample import stored_reply

relay.FAN_OUT = 1
packer._MANY_SAMPLES, packer._HEAD_SHARE = 8, 4


class Hooks(miles.RolloutHooks):
    pass


def noting_depots(group):
    """A filter that keeps all. It marks the samples whose tokens have not reached the driver."""
    for sample in group.samples:
        sample.metadata["stored"] = stored_reply(sample) is not None
    return True
