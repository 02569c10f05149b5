"""The mark of the tests that need fla-core."""

import importlib.machinery
import sys

import pytest

from benchmarks.fla_without_gpu import ASIDE

needs_fla = pytest.mark.skipif(
    not importlib.machinery.PathFinder.find_spec("fla", [*sys.path, ASIDE]), reason="run scripts/setup.sh --dev"
)
