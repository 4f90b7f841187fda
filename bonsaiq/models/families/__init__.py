"""The supported families. A module of this package adds one by defining a subclass of `Family`."""

import importlib
import pkgutil

from bonsaiq.models.families.base import FAMILIES as FAMILIES
from bonsaiq.models.families.base import Family
from bonsaiq.models.fields import shown
from bonsaiq.protocol.errors import ModelError

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

MODEL_TYPES = {model_type: family for family in FAMILIES.values() for model_type in family.model_types}


def find_family(name: str, among: dict[str, Family]) -> Family:
    if name not in among:
        raise ModelError(f"the architecture {shown(name)} is not supported; supported are {', '.join(among)}")
    return among[name]
