"""Options of a pool of devices that jobs share."""

from dataclasses import dataclass

from miles.config.option import option


@dataclass(frozen=True)
class PoolConfig:
    """The job that starts a pool decides its settings."""

    name: str | None = option(
        None, "Share devices with the other jobs of this name. The first one starts the pool.", may_change=True
    )
    devices: int | None = option(
        None,
        "The pool's devices. By default every GPU, or on a CPU what its first job takes.",
        at_least=1,
        may_change=True,
    )
    jobs_per_device: int = option(
        4,
        "Jobs whose workers may live on one device. Each keeps some memory there. Further jobs wait for a place.",
        at_least=1,
        may_change=True,
    )
    adapters: int = option(
        8,
        "Jobs of a LoRA sweep that share one base at a time, if so many fit. With 1, each has workers of its own.",
        at_least=1,
        may_change=True,
    )
    patience_s: float = option(
        240.0, "A job that has waited this long for devices goes before all others.", above=0, may_change=True
    )
    timeout_s: float = option(
        300.0,
        "Seconds that an engine may take to sleep or wake, and that a job may be silent.",
        at_least=1,
        may_change=True,
    )

    @property
    def is_used(self) -> bool:
        return self.name is not None or self.devices is not None
