"""What every engine adds to SGLang, through its plug-in entry point. Inert in servers that miles did not start."""

import functools
import gc
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from miles.models import ModelSpec

MODEL_VARIABLE = "MILES_ENGINE_MODEL"  # The model's own folder.
ADAPTER_VARIABLE = "MILES_ENGINE_ADAPTER"  # Its scale and modules, as JSON, or nothing.
PIXELS_VARIABLE = "MILES_ENGINE_PIXELS"  # The most in an image, if it is to see. Otherwise 0.
SLOTS_VARIABLE = "MILES_ENGINE_SLOTS"  # For how many adapters, if jobs share the engine. Otherwise 0.
DELTA_GAPS = "delta.gaps"  # The last name in a bucket that is a delta.
_MOST_BATCHED = 1 << 16  # Tokens in a pass, beside those of one longest request.
_WATCH_S = 0.05
_RUNNER = "sglang.srt.model_executor.model_runner_components"


@functools.cache
def served_model() -> "ModelSpec":
    from miles.models.adapter import Adapter
    from miles.models.folder import read_config
    from miles.models.vision.reading import with_tower

    model = read_config(Path(os.environ[MODEL_VARIABLE]), os.environ[MODEL_VARIABLE])
    if pixels := int(os.environ.get(PIXELS_VARIABLE, 0)):
        model = with_tower(model, "frozen", pixels)
    if not (described := os.environ.get(ADAPTER_VARIABLE)):
        return model
    rank, alpha, rslora, modules = json.loads(described)
    return replace(model, adapter=Adapter(rank, alpha, rslora, tuple(map(frozenset, modules))))


def register() -> None:
    if not os.environ.get(MODEL_VARIABLE):
        return
    slots = int(os.environ.get(SLOTS_VARIABLE, 0))
    _register_model(slots)
    _register_requests()
    _register_updates(has_slots=bool(slots))
    _register_proof()
    _register_process()


def _register_model(slots: int) -> None:
    from sglang.srt.plugins.hook_registry import HookType, plugin_hook

    from miles.engine import adapt
    from miles.engine.adapter import Gates

    @plugin_hook("sglang.srt.model_loader.loader._initialize_model", HookType.AFTER)
    def fit_to_the_spec(module: Any, model_config: Any, *_: Any, **__: Any) -> None:
        if not model_config.is_draft_model:
            module.adapter_gates = Gates(slots, model_config.context_len + _MOST_BATCHED) if slots else None
            adapt.adapt(module, served_model(), model_config.dtype, module.adapter_gates)

    def choose_adapters(made: Any, _: Any, batch: Any, runner: Any, **__: Any) -> None:
        tokens = made.extend_seq_lens_cpu or [1] * len(batch.reqs)
        assert sum(tokens) == len(made.input_ids), "a pass has other tokens than those of its requests"
        runner.model.adapter_gates.open([request.extra_key for request in batch.reqs], tokens)

    if slots:
        plugin_hook("sglang.srt.model_executor.forward_batch_info.ForwardBatch.init_new", HookType.AFTER)(
            choose_adapters
        )

    @plugin_hook(f"{_RUNNER}.load_model_utils.resolve_sliding_window_size", HookType.AROUND)
    def window_of_backend(original: Any, module: Any, model_config: Any) -> int | None:
        from sglang.srt.runtime_context import attention_backends

        if model_config.is_draft_model:
            return original(module, model_config)
        return adapt.backend_window(served_model(), attention_backends())


def _register_requests() -> None:
    from sglang.srt.plugins.hook_registry import HookType, plugin_hook

    from miles.engine import streaming
    from miles.engine.images import take_images

    @plugin_hook("sglang.srt.managers.scheduler.Scheduler.handle_generate_request", HookType.AROUND)
    def with_images(original: Any, scheduler: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        if tower := served_model().tower:
            take_images(request, tower)
        return original(scheduler, request, *arguments, **options)

    @plugin_hook("sglang.srt.entrypoints.http_server.serve_generate_request", HookType.AROUND)
    async def in_pieces(original: Any, batch: Any, request: Any) -> Any:
        return await streaming.serve(original, batch, request, served_model().folder)

    @plugin_hook("sglang.srt.utils.hf_transformers.tokenizer._fix_v5_tokenizer_components", HookType.AFTER)
    def decode_as_the_file_says(_: None, tokenizer: Any, folder: str, *__: Any) -> None:
        """Stop strings are sought in decoded text. SGLang 0.5.23 restores a decoder only with the pre-tokenizer."""
        from tokenizers import Tokenizer

        if os.path.isfile(file := os.path.join(folder, "tokenizer.json")) and hasattr(tokenizer, "backend_tokenizer"):
            tokenizer.backend_tokenizer.decoder = Tokenizer.from_file(file).decoder


def _register_updates(has_slots: bool) -> None:
    from sglang.srt.plugins.hook_registry import HookType, plugin_hook

    from miles.devices.sharing import finish_queued_work
    from miles.engine.copies import Copies
    from miles.engine.patch import patching

    updater = f"{_RUNNER}.weight_updater"
    published_tensors = functools.cache(lambda: served_model().tensors())
    known_copies: dict[tuple[Any, ...], Copies] = {}

    @plugin_hook(f"{updater}._unsupported_derived_weight_cache_error", HookType.AROUND)
    @functools.cache
    def once_for_each_model(original: Any, module: Any) -> Any:
        """It walks all modules twice for each bucket, for an answer that is fixed at the start."""
        return original(module)

    @plugin_hook(f"{updater}.WeightUpdater._update_weights_from_flattened_bucket", HookType.AROUND)
    def copy_bucket(original: Any, self: Any, flattened_tensor_bucket_dict: dict[str, Any]) -> Any:
        """The sender reuses its buffer once the first rank has answered, so every rank must be done with it."""
        flat, metadata = flattened_tensor_bucket_dict["flattened_tensor"], flattened_tensor_bucket_dict["metadata"]
        key = self.get_model(), flat.data_ptr(), *(each.name for each in metadata)
        if copies := known_copies.get(key):
            copies.repeat()
        result = original(self, {"flattened_tensor": flat, "metadata": copies.rest if copies else metadata})
        finish_queued_work()
        if flat.is_cpu and not (has_slots or copies):  # Slots' buffers go with their jobs, and a GPU's with each sync.
            known_copies[key] = Copies(self.get_model(), published_tensors(), flat, metadata)
        return result

    @plugin_hook(f"{updater}.WeightUpdater.load_weights_from_distributed", HookType.AROUND)
    def load_delta(original: Any, self: Any, named_tensors: list[tuple[str, Any]]) -> Any:
        if named_tensors[-1][0] != DELTA_GAPS:
            return original(self, named_tensors)
        with patching(self.get_model(), published_tensors(), named_tensors) as expanded:
            return original(self, expanded)


def _register_proof() -> None:
    from sglang.srt.plugins.hook_registry import HookType, plugin_hook

    from miles.devices.checksum import checksum
    from miles.engine.derived import derived_tensors

    @plugin_hook("sglang.srt.utils.weight_checker.WeightChecker._compute_checksum", HookType.AFTER)
    def check_derived(report: dict[str, Any], checker: Any, *_: Any, **__: Any) -> None:
        """What the engine derives is listed only where it differs from its source. The proof then finds it unsent."""
        for name, held, expected in derived_tensors(checker._get_model()):
            report["checksums"].pop(name, None)
            if not held.equal(expected):
                report["checksums"][name] = additive_checksum(held)

    @plugin_hook("sglang.srt.utils.weight_checker._hash_tensor", HookType.REPLACE)
    def additive_checksum(tensor: Any) -> str:
        """SGLang's own hash depends on the device and the sharding, so the sender could not compute it."""
        return f"{checksum(tensor):016x}"


def _register_process() -> None:
    from sglang.srt.plugins.hook_registry import HookType, plugin_hook

    @plugin_hook("sglang.srt.managers.load_snapshot.shm_path_for", HookType.AFTER)
    def in_scratch_folder(path: str, *_: Any) -> str:
        """A killed server would leave this file in /dev/shm."""
        return os.path.join(tempfile.gettempdir(), os.path.basename(path))

    @plugin_hook("sglang.srt.entrypoints.http_server._freeze_gc_after_server_warmup", HookType.REPLACE)
    def freeze_gc(*_: Any) -> None:
        """Without a warm-up, SGLang 0.5.23 calls its own route before it listens, and logs a long traceback."""
        gc.freeze()
        gc.set_threshold(5000, 10, 10)  # With the imports frozen, a collection is cheap. Requests leave cycles.

    @plugin_hook("sglang.srt.utils.watchdog.SubprocessWatchdog.__init__", HookType.AFTER)
    def watch_closely(_: None, watchdog: Any, *__: Any, **___: Any) -> None:
        """The server would look for a dead scheduler once a second."""
        watchdog._interval = _WATCH_S
