"""What a run tells whoever listens."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from miles.errors import ConfigError
from miles.plugins import load_plugin
from miles.sample import Group


class RolloutHooks:
    """A listener to a run's steps.

    Subclass this and name the class in `rollout.hooks`. Methods run on the driver's event loop, so keep them quick.
    `target_weight_version` is the version that the batch will be trained on: the step less one.
    With LoRA, `adapter_id` is the name of the run's folder, which tells the adapters of a sweep apart.
    """

    adapter_id: str | None = None  # Set before the first call.

    def begin_progress_batch(self, target_weight_version: int, step_target_groups: int, initial_completed: int) -> None:
        """Once, before waiting for a step's groups."""

    def bump_completed(self, *, target_weight_version: int) -> None:
        """Once for each further group that the batch accepts. Stale, filtered and failed groups do not count."""

    def end_progress_batch(self) -> None:
        """When the batch is full, and on every error or cancellation."""

    def report_preempt(self, engine_index: int, worker_url: str) -> None:
        """When an engine's devices are taken for the trainer, or for another job of a pool."""

    def before_training(self, step: int, groups: Sequence[Group]) -> None:
        """Before the bracket opens."""

    def after_training(self, step: int, metrics: Mapping[str, float]) -> None:
        """After the bracket has closed, on an error too. `metrics` holds what the step has measured so far."""

    def extra_metrics(self, step: int, metrics: Mapping[str, float]) -> Mapping[str, float]:
        """Numbers to log beside `metrics`, once the step and its evaluation are over. Step 0 has only an evaluation."""
        return {}


class AllHooks(RolloutHooks):
    """Calls several hooks. Each one that saw a begin gets its end, whatever the others or the rollout function do."""

    def __init__(self, hooks: Sequence[RolloutHooks], adapter_id: str | None = None) -> None:
        for hook in hooks if adapter_id else ():
            hook.adapter_id = adapter_id
        self._hooks = hooks
        self._ends = ExitStack()

    def begin_progress_batch(self, target_weight_version: int, step_target_groups: int, initial_completed: int) -> None:
        self.end_progress_batch()
        for hook in self._hooks:
            self._ends.callback(hook.end_progress_batch)
            hook.begin_progress_batch(target_weight_version, step_target_groups, initial_completed)

    def bump_completed(self, *, target_weight_version: int) -> None:
        for hook in self._hooks:
            hook.bump_completed(target_weight_version=target_weight_version)

    def end_progress_batch(self) -> None:
        self._ends.close()

    def report_preempt(self, engine_index: int, worker_url: str) -> None:
        for hook in self._hooks:
            hook.report_preempt(engine_index, worker_url)

    def after_training(self, step: int, metrics: Mapping[str, float]) -> None:
        with ExitStack() as ends:
            for hook in self._hooks:
                ends.callback(hook.after_training, step, metrics)

    def extra_metrics(self, step: int, metrics: Mapping[str, float]) -> Mapping[str, float]:
        """They never replace what is there, which on a resume includes the ones that were added before."""
        found = {name: value for hook in self._hooks for name, value in hook.extra_metrics(step, metrics).items()}
        return {name: float(value) for name, value in found.items() if name not in metrics and value is not None}

    @contextmanager
    def training(self, step: int, groups: Sequence[Group], metrics: Mapping[str, float]) -> Iterator[None]:
        with ExitStack() as ends:
            for hook in self._hooks:
                ends.callback(hook.after_training, step, metrics)
                hook.before_training(step, groups)
            yield


def load_hooks(name: str) -> RolloutHooks:
    plugin = load_plugin("rollout.hooks", name)
    if not (isinstance(plugin, type) and issubclass(plugin, RolloutHooks)):
        raise ConfigError(f"rollout.hooks={name} must be a subclass of miles.RolloutHooks.")
    if waiting := [
        method for method in vars(RolloutHooks) if inspect.iscoroutinefunction(getattr(plugin, method, None))
    ]:
        raise ConfigError(f"rollout.hooks={name}: {waiting[0]} is never awaited. Declare it with a plain `def`.")
    try:
        return plugin()
    except Exception as error:
        raise ConfigError(
            f"rollout.hooks={name} cannot be made without arguments: {error!r}. Fix its __init__."
        ) from None
