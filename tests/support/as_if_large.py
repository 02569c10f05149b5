"""Hooks whose import gives every rank a relay. It also imports Ray before miles does, as a user's code may."""

import ray  # noqa: F401

import miles
from miles.job import parts

parts.FAN_OUT = 1


class Hooks(miles.RolloutHooks):
    pass
