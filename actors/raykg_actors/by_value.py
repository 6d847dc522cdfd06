"""Pickling a user's code as this process has it now.

cloudpickle copies what a script or a notebook defines, but only names what a module does. The receiver might not find
that module, and would not see what has happened to its variables since it was imported.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

_OURS = ("raykg", "raykg_actors")
_INSTALLED = {"site-packages", "dist-packages"}
_CACHED_FUNCTION = type(functools.lru_cache(len))


def dump(value: Any, file: IO[bytes], cloudpickle: Any, persistent_id: Callable[[Any], Any] | None = None) -> None:
    """Pickles `value` for `Unpickler.load_all`, with copies of the functions and classes of the user's modules.

    Those are the modules that are not installed, and the ones beside `value`'s own if it is callable. Of such a module
    only the variables that the copied code names are copied. `cloudpickle` is that library, or Ray's copy of it.
    """
    pickler = _pickler_class(cloudpickle)(file, protocol=5)
    pickler.start(cloudpickle, _module_defining(value), persistent_id)
    pickler.dump(value)
    while variables := pickler.take_named_variables():  # which may be functions that name further ones
        pickler.dump(variables)
    pickler.dump([])
    pickler.dump(sorted(pickler.folders))


class Unpickler(pickle.Unpickler):
    """Makes a new class for each one that was copied.

    Left to itself, cloudpickle finds the original by an id, and gives it the copy's attributes and methods. The user's
    own class would then go on seeing the global variables as they were when it was pickled.
    """

    def load_all(self) -> Any:
        """The value that `dump` was given."""
        value = self.load()
        while variables := self.load():
            for module, name, variable in variables:
                setattr(module, name, variable)
        sys.path.extend(folder for folder in self.load() if folder not in sys.path)  # for imports inside functions
        return value

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if "cloudpickle" in module and name in ("_make_skeleton_class", "_make_skeleton_enum"):
            return lambda *arguments: found(*arguments[:-2], None, arguments[-1])  # the last but one is that id
        return found


class _ModuleCopy(ModuleType):
    """Has the variables that were copied, and looks up any other in the real module."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)


class _Copying:
    """Goes before a `CloudPickler` among a class's bases."""

    def start(self, cloudpickle: Any, home: str | None, persistent_id: Callable[[Any], Any] | None) -> None:
        self._cloudpickle, self._home, self._persistent_id = cloudpickle, home, persistent_id
        self._is_users: dict[str, bool] = {}
        self._names: set[str] = set()
        self._names_sent: dict[ModuleType, set[str]] = {}
        self.folders: set[str] = set()

    def persistent_id(self, part: Any) -> Any:
        return self._persistent_id(part) if self._persistent_id else None

    def reducer_override(self, part: Any) -> Any:
        reduced = self._reduce(part)
        if isinstance(part, FunctionType) and reduced is not NotImplemented:  # which would mean by name
            self._names.update(_names_in(part.__code__))
        return reduced

    def _reduce(self, part: Any) -> Any:
        usual = super().reducer_override  # type: ignore[misc]
        if isinstance(part, ModuleType) and self._copies(part.__name__):
            self._names_sent[part] = {"__builtins__"}  # every receiver has its own
            return _ModuleCopy, (part.__name__,)
        if not isinstance(part, (FunctionType, type, _CACHED_FUNCTION)) or not self._copies(part.__module__):
            return usual(part)
        if isinstance(part, _CACHED_FUNCTION):
            return _cached, (part.__wrapped__, part.cache_info().maxsize)
        if part.__module__ in self._cloudpickle.cloudpickle.list_registry_pickle_by_value():
            return usual(part)
        self._cloudpickle.register_pickle_by_value(sys.modules[part.__module__])
        try:
            return usual(part)
        finally:
            self._cloudpickle.unregister_pickle_by_value(sys.modules[part.__module__])

    def take_named_variables(self) -> list[tuple[ModuleType, str, Any]]:
        """The variables of copied modules that the code so far names, and that have not been taken yet."""
        found = []
        for module, sent in self._names_sent.items():
            names = sorted((vars(module).keys() & self._names) - sent)
            found += [(module, name, vars(module)[name]) for name in names]
            sent.update(names)
        return found

    def _copies(self, module: Any) -> bool:
        if not isinstance(module, str) or module not in sys.modules:
            return False
        package = module.partition(".")[0]
        if package not in self._is_users:
            self._is_users[package] = self._look_at(package)
        return self._is_users[package] or module == self._home

    def _look_at(self, package: str) -> bool:
        """Whether it is the user's. One with compiled parts counts as a library wherever it lies."""
        is_home = self._home is not None and self._home.partition(".")[0] == package
        path = _path_of(package)
        if _is_built_in(package) or (path and not is_home and _INSTALLED.intersection(path.parts)):
            return False
        if path and package != "__main__" and not _INSTALLED.intersection(path.parts):
            self.folders.add(str(path.parent))
        parts = (_path_of(name) for name in list(sys.modules) if f"{name}.".startswith(f"{package}."))
        return not any(str(part).endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)) for part in parts)


@functools.lru_cache(maxsize=None)
def _pickler_class(cloudpickle: Any) -> Any:
    return type("Pickler", (_Copying, cloudpickle.CloudPickler), {})


def _cached(function: Callable[..., Any], size: int | None) -> Any:
    return functools.lru_cache(size)(function)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # as for getattr
            yield constant


def _module_defining(value: Any) -> str | None:
    while isinstance(value, functools.partial):
        value = value.func
    module = getattr(value, "__module__", None) if callable(value) else None
    return module if isinstance(module, str) and not _is_built_in(module.partition(".")[0]) else None


def _path_of(module: str) -> Path | None:
    """A package's folder, or a module's file."""
    variables = getattr(sys.modules.get(module), "__dict__", {})
    path = next(iter(variables.get("__path__", ())), variables.get("__file__"))
    return Path(path) if isinstance(path, str) else None


def _is_built_in(package: str) -> bool:
    """Whether it is part of Python or of raykg, which every receiver has."""
    if package in _OURS or package in sys.builtin_module_names:
        return True
    path = _path_of(package)
    if path is None:  # frozen into Python if it was imported, and otherwise made at run time
        return package != "__main__" and getattr(sys.modules.get(package), "__spec__", None) is not None
    return Path(sysconfig.get_path("stdlib")) in path.parents and not _INSTALLED.intersection(path.parts)
