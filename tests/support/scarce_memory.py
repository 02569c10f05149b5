"""A plug-in that, once imported, makes the plan offload the cache and the trainer, as it does where memory is short."""

from miles.plan import memory

memory._CHEAPEST_FIRST["auto"] = [memory.Offload(cache=True, trainer=True)]


def keep(group):
    return True
