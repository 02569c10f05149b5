"""Keeps the sinks' packages out of processes that have no use for them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def sinks_hidden() -> Iterator[None]:
    """megatron-core 0.16.1 imports both if it can, which would slow the start of every trainer rank."""
    hidden = [name for name in ("tensorboard", "wandb") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # Importing one then raises ImportError.
    try:
        yield
    finally:
        for name in hidden:  # The trainer may be in the driver's process, whose plug-ins may want them.
            del sys.modules[name]
