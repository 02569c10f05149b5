"""The plug-ins that a converted recipe names. Each is made when miles asks for it, from `run.plugin_args.slime`.

Never rename one: saved recipes name them.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from miles import ConfigError, run_config
from slime_bridge.dialect.generation import takes_one_object
from slime_bridge.dialect.imports import load_plugin
from slime_bridge.run import adapters, functions
from slime_bridge.run.arguments import current_args, digest
from slime_bridge.run.hooks import BridgeHooks, PostProcessingHooks
from slime_bridge.run.route import HOST, ROUTE

_GENERATE = "async def f(args, sample, sampling_params)"
_ROLLOUT = "def f(args, rollout_id, data_source, evaluation=)"
_POST_PROCESS = "--custom-reward-post-process-path"
_TIS = ["args", "pg_loss", "train_log_probs", "rollout_log_probs", "loss_masks", "total_lengths", "response_lengths"]


class _Adapter(NamedTuple):
    """How one of miles' plug-ins is made from the user's function.

    `form` is how the user's function is called, with `=` after each keyword.
    """

    make: Callable[[Any, Any], Any]
    flags: tuple[str, ...] = ()  # The first that is set names the user's function.
    form: str = ""
    generates: bool = False


def _hooks(args: Any, post_process: Any) -> type:
    if args.save_hf and not run_config()["run"]["dir"]:
        raise ConfigError("--save-hf exports the checkpoints of a run whose folder is named. Set run.dir.")
    processes = post_process and args.loss_type != "sft_loss"
    base, given = (PostProcessingHooks, (args, post_process)) if processes else (BridgeHooks, (args,))
    return type("Hooks", (base,), {"__init__": functools.partialmethod(base.__init__, *given)})


_ADAPTERS = {
    "generate": _Adapter(
        adapters.generate_adapter,
        ("--custom-generate-function-path",),
        _GENERATE,
        True,
    ),
    "reward": _Adapter(adapters.reward_adapter, ("--custom-rm-path",), "async def f(args, sample)"),
    "group_reward": _Adapter(adapters.group_reward_adapter, ("--custom-rm-path",), "async def f(args, samples)"),
    "built_in_reward": _Adapter(adapters.built_in_adapter),
    "keep": _Adapter(adapters.filter_adapter, ("--dynamic-sampling-filter-path",), "def f(args, group)"),
    "rollout": _Adapter(functions.rollout_adapter, ("--rollout-function-path",), _ROLLOUT, True),
    "evaluate": _Adapter(
        functions.evaluation_adapter, ("--eval-function-path", "--rollout-function-path"), _ROLLOUT, True
    ),
    "processed_rewards": _Adapter(adapters.processed_rewards_adapter, (_POST_PROCESS,), "def f(args, samples)"),
    "centered": _Adapter(adapters.centered_adapter),
    "importance": _Adapter(adapters.tis_adapter, ("--custom-tis-function-path",), f"def f({'=, '.join(_TIS)}=)"),
    "Hooks": _Adapter(_hooks, (_POST_PROCESS,), "def f(args, samples)"),
}


def __getattr__(name: str) -> Any:
    if name not in _ADAPTERS:
        raise AttributeError(name)
    adapter, args = _ADAPTERS[name], current_args()
    if adapter.generates:
        args.sglang_router_ip, args.sglang_router_port = HOST, ROUTE.port
    given = ((flag, getattr(args, flag[2:].replace("-", "_"))) for flag in adapter.flags)
    flag, path = next((pair for pair in given if pair[1]), ("", None))
    plugin = adapter.make(args, path and _load(flag, path, adapter.form))
    plugin.digest, plugin.wraps = digest(args, path), sys.modules[path.rpartition(".")[0]] if path else None
    return plugin


def _load(flag: str, path: str, form: str) -> Any:
    plugin, where = load_plugin(flag, path), f"{flag} {path}"
    if inspect.isclass(plugin) and form in (_GENERATE, _ROLLOUT):
        _check(where, plugin.__init__, "def __init__(self)" if form == _GENERATE else "def __init__(self, input)")
        call = next((vars(each)["__call__"] for each in plugin.__mro__ if "__call__" in vars(each)), lambda: None)
        is_async = form == _GENERATE or inspect.iscoroutinefunction(call)
        _check(where, call, f"{'async ' * is_async}def __call__(self, input)")
    else:
        _check(where, plugin, "async def f(input)" if form == _GENERATE and takes_one_object(plugin) else form)
    return plugin


def _check(where: str, function: Any, form: str) -> None:
    names = form.rstrip(")").partition("(")[2].split(", ")
    keywords = dict.fromkeys(name[:-1] for name in names if name.endswith("="))
    signature, fix = inspect.signature(function), f"Declare it as `{form.replace('=', '')}`."
    optional = dict.fromkeys({"evaluation", "rlix_hooks"} & signature.parameters.keys())
    try:
        signature.bind(*[None] * (len(names) - len(keywords)), **keywords | optional)
    except TypeError as error:
        raise ConfigError(f"{where}: {error}. {fix}") from None
    calls = (function, inspect.unwrap(function), type(function).__call__)
    if any(map(inspect.iscoroutinefunction, calls)) != form.startswith("async"):
        raise ConfigError(f"{where}: {fix}")
