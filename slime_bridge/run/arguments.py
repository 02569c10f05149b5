"""The `args` that plug-ins get, from the run's config."""

import functools
import hashlib
import json
import sys
from types import SimpleNamespace
from typing import Any

import miles
from slime_bridge.dialect.imports import source_file
from slime_bridge.flags.parse import namespace, read_custom_config
from slime_bridge.flags.table import AREAS
from slime_bridge.flags.upstream import all_flags

# What reaches plug-ins through no other key, and changes what they do.
_DECISIVE = [
    *(
        flag.dest
        for flag in AREAS["Reward"] + AREAS["Plug-ins"]
        if not flag.dest.startswith(("eval", "rm_url", "custom_config"))
    ),
    *("rollout_stop", "rollout_stop_token_ids", "rollout_max_context_len", "rollout_skip_special_tokens"),
    *("tis_clip", "tis_clip_low", "disable_grpo_std_normalization", "custom_config"),
]


def current_args() -> SimpleNamespace:
    """One object for a run, so that plug-ins can leave things on it."""
    config = miles.run_config()
    # `data.epochs` becomes `run.steps` only after the plug-ins are first loaded.
    steps, config["run"]["steps"], config["data"]["epochs"] = config["run"]["steps"], None, None
    args = _args(json.dumps(config))
    args.num_rollout = steps
    return args


@functools.lru_cache(maxsize=1)
def _args(config_json: str) -> SimpleNamespace:
    config = json.loads(config_json)
    given = config["run"]["plugin_args"].get("slime", {})
    values = {flag.dest: value for flag in all_flags().values() if (value := _at(config, flag.key)) is not None}
    custom = read_custom_config(given["custom_config_path"]) if given.get("custom_config_path") else {}
    sys.path += [folder for folder in given.pop("python_path", []) if folder not in sys.path]
    args = namespace(values | given)
    # A key that names a flag has become that flag's value, unless the file was missing when the recipe was made.
    args.custom_config = {name: value for name, value in custom.items() if name not in values | given}
    args.rollout_max_prompt_len = config["data"]["max_prompt_tokens"]
    args.eval_datasets = [SimpleNamespace(**each) for each in given.get("eval_datasets", [])]
    args.rollout_num_gpus = config["placement"]["rollout_devices"]
    args.rollout_max_response_len = config["rollout"]["max_new_tokens"]
    args.eval_interval = args.eval_interval if config["eval"]["path"] else None
    args.eps_clip_high = args.eps_clip_high or args.eps_clip
    args.over_sampling_batch_size = args.over_sampling_batch_size or args.rollout_batch_size
    args.global_batch_size = args.rollout_batch_size * args.n_samples_per_prompt // config["algorithm"]["minibatches"]
    args.grpo_std_normalization, args.rollout_global_dataset = not args.disable_grpo_std_normalization, True
    args.rewards_normalization = not args.disable_rewards_normalization
    args.eval_max_context_len = args.eval_max_context_len or args.rollout_max_context_len
    vars(args).update(args.custom_config)
    return args


def digest(args: Any, path: str | None) -> str:
    """For a resume: the user's plug-in at `path`, which has been loaded, and the flags that steer it."""
    file = source_file(path) if path else None
    settings = json.dumps([getattr(args, name) for name in _DECISIVE], default=str)
    return hashlib.sha256(settings.encode() + (file.read_bytes() if file else b"")).hexdigest()


def _at(config: dict[str, Any], key: str | None) -> Any:
    return functools.reduce(dict.get, key.split("."), config) if key else None  # type: ignore[arg-type]
