"""One file for each family, named for its `model_type`. Each defines `FAMILY` from mixers and feed-forwards."""

import importlib
import pkgutil

from miles.models.family import Family

FAMILIES: dict[str, Family] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
}
