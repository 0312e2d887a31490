"""Each Python under `python -m umpool run` starts with this. It installs umpool when PyTorch or CuPy is imported."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any


def _import_umpool() -> None:
    """A console script or a child may belong to another environment, which does not have the package."""
    home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    spec = "umpool" not in sys.modules and importlib.machinery.PathFinder.find_spec("umpool", [home])
    if spec and spec.loader:
        sys.modules["umpool"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["umpool"])


class _Loader:
    """A module's own loader, followed by `install`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        _import_umpool()
        importlib.import_module(f"umpool.{module.__name__}")._install_around(lambda: self._loader.exec_module(module))


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("torch", "cupy"):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)
        return spec


sys.meta_path.insert(0, _Finder())

# This file hides any other of its name, so it runs that one too.
_hidden = importlib.machinery.PathFinder.find_spec(
    __name__, [path for path in sys.path if path != os.path.dirname(__file__)]
)
if _hidden and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
