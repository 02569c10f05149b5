"""An unmodified SGLang server: `python -m miles.engine.server [--check] SGLANG_OPTIONS`.

Its keys come from the environment, because a command line shows in `ps`. `--check` only parses the options.
Otherwise this process is a fork server, and the SGLang server is its child.
"""

import functools
import gc
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from miles.cluster.fork_server import fork_each_run
from miles.devices.host import collect_garbage_rarely
from miles.devices.sglang_cpu import forks
from miles.engine.sglang_hooks import served_model
from miles.models.families import FAMILIES

KEY_VARIABLES = {"--api-key": "MILES_ENGINE_KEY", "--admin-api-key": "MILES_ENGINE_ADMIN_KEY"}


def main(argv: list[str]) -> None:
    collect_garbage_rarely()
    if argv[0] == "--check":
        _import_sglang()(argv[1:])
        return
    keys = [f"{flag}={os.environ.pop(variable)}" for flag, variable in KEY_VARIABLES.items()]
    if forks():
        _import_server()
    fork_each_run()
    _import_server()([*argv, *keys])


@functools.cache
def _import_server() -> Callable[[list[str]], None]:
    """Gives the function that serves with a command line."""
    gc.disable()  # Nearly all that imports make lasts.
    parse = _import_sglang()
    _skip_other_models()
    from sglang.launch_server import run_server

    gc.freeze()
    gc.enable()
    return lambda argv: run_server(parse(argv))


def _import_sglang() -> Any:
    """With our hooks. Gives its parser of command lines."""
    sys.modules["megatron"] = None  # type: ignore[assignment]  # A debugging aid of SGLang's would import all of it.
    from sglang.srt.plugins import load_plugins
    from sglang.srt.plugins.hook_registry import HookRegistry

    load_plugins()
    # SGLang 0.5.23 only logs a hook that fails to apply.
    if not HookRegistry._hooks:
        sys.exit("SGLang did not find miles' entry points. Install miles with pip: a path to it is not enough.")
    if failed := sorted(set(HookRegistry._hooks) - HookRegistry._patched):
        sys.exit(f"These hooks do not fit the installed SGLang: {', '.join(failed)}")

    from sglang.srt.server_args import prepare_server_args

    return prepare_server_args


def _skip_other_models() -> None:
    """SGLang imports each of its hundreds of model files, unless told not to."""
    import sglang.srt.models

    ours = FAMILIES[served_model().family].sglang_module
    others = {module.name for module in pkgutil.iter_modules(sglang.srt.models.__path__)} - {ours}
    os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", ",".join(sorted(others)))


if __name__ == "__main__":
    main(sys.argv[1:])
