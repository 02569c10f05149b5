"""An unmodified SGLang server: `python -m miles.engine.server [--check] SGLANG_OPTIONS`.

Its keys come from the environment, because a command line shows in `ps`. `--check` only parses the options.
"""

import os
import pkgutil
import sys

from miles.devices.host import collect_garbage_rarely
from miles.engine.sglang_hooks import served_model
from miles.models.families import FAMILIES

KEY_VARIABLES = {"--api-key": "MILES_ENGINE_KEY", "--admin-api-key": "MILES_ENGINE_ADMIN_KEY"}


def main(argv: list[str]) -> None:
    collect_garbage_rarely()
    sys.modules["megatron"] = None  # type: ignore[assignment]  # A debugging aid of SGLang's would import all of it.
    from sglang.srt.plugins import load_plugins
    from sglang.srt.plugins.hook_registry import HookRegistry

    load_plugins()
    # SGLang 0.5.23 only logs a hook that fails to apply.
    if not HookRegistry._hooks:
        sys.exit("SGLang did not find miles' entry points. Install miles with pip: a path to it is not enough.")
    if failed := sorted(set(HookRegistry._hooks) - HookRegistry._patched):
        sys.exit(f"These hooks do not fit the installed SGLang: {', '.join(failed)}")

    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    if argv[0] == "--check":
        prepare_server_args(argv[1:])
        return
    _skip_other_models()
    keys = [f"{flag}={os.environ.pop(variable)}" for flag, variable in KEY_VARIABLES.items()]
    run_server(prepare_server_args([*argv, *keys]))


def _skip_other_models() -> None:
    """SGLang imports each of its hundreds of model files, unless told not to."""
    import sglang.srt.models

    ours = FAMILIES[served_model().family].sglang_module
    others = {module.name for module in pkgutil.iter_modules(sglang.srt.models.__path__)} - {ours}
    os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", ",".join(sorted(others)))


if __name__ == "__main__":
    main(sys.argv[1:])
