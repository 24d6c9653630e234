"""References to users' Python objects, written `FILE.py:Name` or `package.module:Name`."""

import functools
import importlib
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from lexkiln import storage
from lexkiln.errors import UserError

# Objects that were passed to `lexkiln.api` and that no other process could import, by their references.
_local_objects: dict[str, Any] = {}


def make_reference(value: Any) -> str:
    """Return a reference that `resolve_reference` turns back into `value`: a class, a function or an instance."""
    definition = value if inspect.isclass(value) or inspect.isroutine(value) else type(value)
    module = sys.modules[definition.__module__]
    if module.__name__ != "__main__" and getattr(module, definition.__qualname__, None) is value:
        # A top-level module may not be on another process's import path, so it is referenced by its file.
        location = module.__name__ if module.__package__ else module.__file__
        return f"{location}:{definition.__qualname__}"
    reference = f"<object-{id(value):x}>:{definition.__name__}"
    _local_objects[reference] = value
    return reference


def is_process_local(reference: str) -> bool:
    """Return True if only this process can resolve `reference`, so that it cannot be passed to ranks or to a job."""
    return reference in _local_objects


def resolve_reference(key: str, reference: str) -> Any:
    """Return the object that `reference`, the value of the config key `key`, names. This executes its module."""
    if reference in _local_objects:
        return _local_objects[reference]
    location, _, name = reference.strip().rpartition(":")
    if not location or not name.isidentifier():
        raise UserError(f"{key}={reference} should be FILE.py:Name or package.module:Name")
    if location.endswith(".py") and not Path(location).expanduser().is_file():
        raise UserError(f"{key}={reference}: no such file: {location}")
    try:
        module = _import_module(location)
    except Exception as error:  # The user's module can raise anything.
        raise UserError(f"{key}={reference}: cannot import {location}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise UserError(f"{key}={reference}: {location} does not define {name}")
    return getattr(module, name)


def _import_module(location: str) -> ModuleType:
    """Return the module at `location`, which is a dotted module name or the path of a .py file."""
    if not location.endswith(".py"):
        return importlib.import_module(location)
    path = Path(location).expanduser().resolve()
    loaded_module = sys.modules.get(path.stem)
    # If the calling program has imported the file, executing it again would define its classes a second time.
    if loaded_module and getattr(loaded_module, "__file__", None) == str(path):
        return loaded_module
    return _execute_file(path, path.read_bytes())


@functools.cache
def _execute_file(path: Path, source: bytes) -> ModuleType:
    """Return a new module that has executed `source`. The cache runs each version of the file at `path` once."""
    module = ModuleType(f"lexkiln_user_{storage.compute_fingerprint([str(path), source.hex()])}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and inspect look up a class's module by name.
    exec(compile(source, path, "exec"), vars(module))
    return module
