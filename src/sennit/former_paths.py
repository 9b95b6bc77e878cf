"""The modules of earlier releases, which their pickles name, as views of today's code."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from sennit.core.names import named

_FORMER_MODULES = {
    "core": "placement staging",
    "layers": "tables",
    "io": "arrays checkpoints container models",
    "training": "solve",
    "unsup.solvers": "pursuit",
    "unsup": "autoencoders backtracking clustering coding contrast convergence estimators lista online patches "
    "pipeline problem psd stacking whitening",
}
_PATHS = {"sennit.io"} | {
    f"sennit.{folder}.{module}" for folder, modules in _FORMER_MODULES.items() for module in modules.split()
}
_TODAY = ("sennit", "sennit.unsup", "sennit.data")


def _find_today(name: str) -> Any:
    for path in _TODAY:
        found = getattr(importlib.import_module(path), name, None)
        if found is not None and not isinstance(found, ModuleType):
            return found
    try:
        return named(f"sennit.{name}")
    except KeyError:
        raise AttributeError(f"Sennit has no public name {name!r}.") from None


class _FormerModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname not in _PATHS:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, is_package=fullname == "sennit.io")

    def exec_module(self, module: ModuleType) -> None:
        def find(name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            return _find_today(name)

        vars(module)["__getattr__"] = find


def install() -> None:
    """Let the former paths be imported."""
    sys.meta_path.append(_FormerModules())
