"""Replacements for the few functions of SGLang 0.5.23 that need a GPU or a compiled kernel, or are slow without."""

import gc
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from miles.devices.sglang_cpu import ATTENTION_BACKEND, forks
from miles.devices.sglang_cpu.memory import CpuMemorySaver

_memory_saver = CpuMemorySaver()


@register_attention_backend(ATTENTION_BACKEND)
def create_attention_backend(runner: Any) -> Any:
    from miles.devices.sglang_cpu.attention import BatchedBackend, always_absorb

    if runner.use_mla_backend:
        always_absorb()
    return BatchedBackend(runner)


@plugin_hook("sglang.srt.entrypoints.engine._set_envs_and_config", HookType.AFTER)
def fork_subprocesses(*_: Any) -> None:
    """CUDA needs `spawn`. A fork spares each subprocess the imports: most of an engine's start-up and memory."""
    if forks():
        multiprocessing.set_start_method("fork", force=True)
        gc.freeze()  # A collection in a child would otherwise copy every page that it shares.


@plugin_hook("sglang.srt.utils.torch_memory_saver_adapter.TorchMemorySaverAdapter.create", HookType.AROUND)
def create_memory_saver(original: Callable[[bool], Any], enable: bool) -> Any:
    return _memory_saver if enable else original(False)


@plugin_hook("sglang.srt.model_loader.weight_utils.initialize_dummy_weights", HookType.REPLACE)
def start_with_zeros(model: Any, *_: Any, **__: Any) -> None:
    """A sync replaces them before anything is served, and one thread would draw the random ones."""
    for parameter in model.parameters():
        parameter.data.zero_()


@plugin_hook("sglang.srt.utils.numa_utils.init_threads_binding", HookType.REPLACE)
def skip_thread_binding(**_: Any) -> None:
    """Only the AMX and Arm kernels use the binding, and it allows one rank per NUMA node."""


@plugin_hook("sglang.srt.managers.scheduler.Scheduler._record_scheduler_state_for_paused_engine")
def sleep_while_paused(_: None, scheduler: Any) -> None:
    """A paused scheduler polls without sleeping, even with --sleep-on-idle, and would take a core from the trainer."""
    if scheduler.idle_sleeper is None:
        time.sleep(0.002)
    else:
        scheduler.idle_sleeper.maybe_sleep()


@plugin_hook("sglang.srt.mem_cache.pool_host.common._cuda_host_register", HookType.REPLACE)
def skip_pinning(*_: Any, **__: Any) -> None:
    """--enable-return-routed-experts pins its host buffer through the CUDA runtime."""


@plugin_hook("torch.get_device_module", HookType.AROUND)
def default_to_cpu(original: Callable[[Any], Any], device: Any = None) -> Any:
    """A CUDA build of torch answers torch.cuda even on a machine without a GPU."""
    return original("cpu" if device is None else device)


@plugin_hook("sglang.srt.configs.update_config.adjust_config_with_unaligned_cpu_tp", HookType.REPLACE)
def keep_sizes(model_config: Any, *_: Any) -> Any:
    """It rounds widths up for the AMX kernels, and only SGLang's own CPU platform then pads the weights."""
    return model_config


@plugin_hook("sglang.srt.layers.rotary_embedding.factory.get_rope_wrapper", HookType.AROUND)
def allow_unscaled_rope(original: Callable[..., Any], *args: Any, device: str, **options: Any) -> Any:
    """Its branch for a CPU has only YaRN."""
    return original(*args, device=device if options["rope_scaling"] else None, **options)
