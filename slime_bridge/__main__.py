"""usage: python -m slime_bridge COMMAND FLAGS

  train          stands in for slime's train.py
  train_async    stands in for train_async.py
  convert        prints the recipe for train.py's FLAGS, and on standard error what differs from slime
  convert_async  the same for train_async.py's

Among the flags, `--explain` prints what became of each, and `--set KEY=VALUE ...` sets any key of miles.
docs/slime.md lists the others.
"""

import os
import sys
import threading
import traceback
from collections.abc import Sequence

from omegaconf import OmegaConf

from miles import ConfigError, MilesError
from slime_bridge.flags.parse import Account, parse
from slime_bridge.flags.recipe import make_recipe
from slime_bridge.launch import launch

_COMMANDS = ("train", "train_async", "convert", "convert_async")
_EXIT_S = 10.0


def main(words: Sequence[str]) -> int:
    if {"-h", "--help"} & set(words):
        print(__doc__, end="")
        return 0
    try:
        if not words or words[0] not in _COMMANDS:
            raise ConfigError(str(__doc__).rstrip())
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        account, at_launch = parse(words[1:]), words[0].startswith("train")
        recipe = make_recipe(account, words[0].endswith("_async"), at_launch)
        _print_verdicts(account)
        if not at_launch:
            print(OmegaConf.to_yaml(recipe), end="")
        else:
            launch(account, recipe)
    except MilesError as error:
        text = "\n".join([str(error), *getattr(error, "__notes__", [])])
        # A model's control characters must not drive the terminal.
        print("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text), file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _print_verdicts(account: Account) -> None:
    """Errors come first, so with any of them the report is their note."""
    try:
        account.raise_any()
    except ConfigError as error:
        error.add_note(account.report().rstrip())
        raise
    print(account.report(), end="", file=sys.stderr, flush=True)


if __name__ == "__main__":
    status = main(sys.argv[1:])
    # Python would wait for ever for a thread that a plug-in has left running.
    watchdog = threading.Timer(_EXIT_S, os._exit, [status])
    watchdog.daemon = True
    watchdog.start()
    sys.exit(status)
