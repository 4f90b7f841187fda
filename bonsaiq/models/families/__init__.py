"""The supported families. A module of this package adds one by defining a subclass of `base.Family`."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
