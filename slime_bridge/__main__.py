"""usage: python -m slime_bridge COMMAND FLAGS

  train          stands in for slime's train.py
  train_async    stands in for train_async.py
  convert        prints the recipe for train.py's FLAGS, and on standard error what became of each flag
  convert_async  the same for train_async.py's

`--set KEY=VALUE ...` among the flags sets any key of miles. docs/slime.md lists the others.
"""

import os
import sys
import threading
import traceback
from collections.abc import Sequence

from omegaconf import OmegaConf

from miles import ConfigError, MilesError
from slime_bridge.flags.parse import parse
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
        account = parse(words[1:])
        recipe = make_recipe(account, asynchronous=words[0].endswith("_async"))
        print(account.report(), end="", file=sys.stderr, flush=True)
        account.raise_any()
        if words[0].startswith("convert"):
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


if __name__ == "__main__":
    status = main(sys.argv[1:])
    # Python would wait for ever for a thread that a plug-in has left running.
    watchdog = threading.Timer(_EXIT_S, os._exit, [status])
    watchdog.daemon = True
    watchdog.start()
    sys.exit(status)
