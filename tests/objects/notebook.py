"""Runs cells as IPython does, and prints what miles makes of `rewards`: each one's name and digest."""

import json
import sys

from IPython.core.interactiveshell import InteractiveShell

from miles.objects.naming import with_names
from miles.plugins import plugin_digest

shell = InteractiveShell.instance()
for cell in sys.stdin.read().split("# %%"):
    shell.run_cell(cell, store_history=True).raise_error()
with with_names({"reward.function": shell.user_ns["rewards"]}, []) as (recipe, _):
    names = recipe["reward.function"]
    print(json.dumps({key: [name, plugin_digest("reward", name, None)] for key, name in names.items()}))
