"""The launch scripts, and the overrides that scale their recipes down to a tiny model."""

import os
import shutil
import sys
from pathlib import Path

from tests.support.tasks import PLUGINS

ROOT = Path(__file__).parents[2]


def copy_scripts(folder):
    """The copy's setup.sh only records that it ran. The real one could install into the tests' own environment."""
    scripts = shutil.copytree(ROOT / "scripts", folder / "my checkout" / "scripts")
    (scripts / "setup.sh").write_text('touch "$(dirname "$0")/setup-ran"\n')
    (programs := scripts.parent / ".venv" / "bin").mkdir(parents=True)
    (programs / "activate").write_text(f"export PATH='{os.path.dirname(sys.executable)}':$PATH\n")
    return scripts


def through(script):
    """A prefix for `Run`, which puts the script in the place of `python -m miles train`."""
    return ["env", "--unset=MILES_VENV", "bash", "-c", 'exec "$0" "${@:5}"', script]


def scaled_down(task):
    return task | {
        "data.prompt_key": "prompt",
        "data.label_key": "label",
        "data.max_prompt_tokens": 32,
        "reward.function": f"{PLUGINS}:varied",
        "rollout.samples_per_prompt": 4,
        "eval.path": "null",
        "eval.holdout": "null",
        "trainer.tp": 1,
        "trainer.ep": 1,
        "engine.tp": 1,
        "run.steps": 1,
    }
