import shlex

import pytest
import yaml

from slime_bridge.__main__ import main

BASE = (
    "--hf-checkpoint /nowhere/model --prompt-data /nowhere/data.jsonl --num-rollout 3 --rollout-batch-size 2 "
    "--n-samples-per-prompt 4 --rollout-max-response-len 6 --colocate"
)


@pytest.fixture
def convert(capsys):
    """Gives the recipe, or None if `status` is not 0, and standard error."""

    def convert(flags="", status=0, base=BASE, command="convert"):
        capsys.readouterr()
        found = main([command, *shlex.split(base), *(shlex.split(flags) if isinstance(flags, str) else flags)])
        output = capsys.readouterr()
        assert found == status, output.err
        return yaml.safe_load(output.out), output.err

    return convert
