"""slime's small helpers for plug-ins: the tokenizer, the sampling parameters and the event loop."""

import contextlib
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, ClassVar

import miles
from slime_bridge.run.loops import plugin_loop


class SingletonMeta(type):
    """slime's metaclass for a class that has one instance."""

    _instances: ClassVar[dict[type, Any]] = {}

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls not in cls._instances:
            cls._instances[cls] = super().__call__(*args, **kwargs)
        return cls._instances[cls]


def concurrency(args: Any) -> int:
    return int(
        args.sglang_server_concurrency * max(1, (args.rollout_num_gpus or 1) // args.rollout_num_gpus_per_engine)
    )


def set_settings(args: Any, source: str | None) -> dict[str, Any]:
    """What `--eval-config` gives the set of this name. A sample for training has no source."""
    return next((vars(each) for each in getattr(args, "eval_datasets", ()) if each.name == source), {})


def metadata_of(args: Any, sample: miles.Sample) -> dict[str, Any]:
    """With what its evaluation set adds."""
    own = set_settings(args, sample.source)
    reward = {"rm_type": own["rm_type"]} if "rm_type" in own else {}
    return {**sample.metadata, **reward, **own.get("metadata_overrides", {})}


def sampling_params(args: Any, evaluation: bool, source: str | None = None) -> dict[str, Any]:
    def setting(name: str) -> Any:
        own = set_settings(args, source).get(name, getattr(args, f"eval_{name}")) if evaluation else None
        return getattr(args, f"rollout_{name}") if own is None else own

    return {name: setting(name) for name in ("temperature", "top_p", "top_k")} | {
        "max_new_tokens": setting("max_response_len"),
        "stop": args.rollout_stop,
        "stop_token_ids": args.rollout_stop_token_ids,
        "skip_special_tokens": args.rollout_skip_special_tokens,
        "no_stop_trim": True,
        "spaces_between_special_tokens": False,
    }


def model_source(path: str) -> Path:
    """For the run's model, the folder that the run reads."""
    with contextlib.suppress(miles.MilesError):  # A plug-in's own tests call this outside a run.
        if path == (model := miles.run_config()["model"])["path"]:
            return miles.model_folder(path, model["revision"])
    return Path(path).expanduser()


def load_tokenizer(path: str, **kwargs: Any) -> Any:
    from transformers import AutoTokenizer

    source = model_source(path)
    if source.is_dir():
        return miles.load_tokenizer(source, **kwargs)
    return AutoTokenizer.from_pretrained(source, **{"trust_remote_code": False} | kwargs)


def run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Runs it on the plug-ins' event loop, and waits."""
    return plugin_loop().wait_for(coroutine)


def whole_sequence(values: Any, *_: Any, **__: Any) -> Any:
    """Stands for the functions that gather and slice over context parallelism. A TIS function gets whole ones."""
    return values


all_gather_with_cp = slice_log_prob_with_cp = whole_sequence
