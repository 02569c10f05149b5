"""Runs launch scripts and plug-ins that were written for slime."""

import importlib.util
from pathlib import Path

# radixark/miles has a package of the same name, and its scripts start in the folder that holds it.
if (_found := importlib.util.find_spec("miles")) and not Path(_found.origin or "-").with_name("sample.py").exists():
    raise ImportError(
        f"{_found.origin or 'A folder named miles'} hides the miles that is installed. "
        "Start from another folder, and take that one out of PYTHONPATH."
    )
