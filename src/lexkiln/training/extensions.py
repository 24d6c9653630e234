"""Turns the `custom.*` settings into users' objects. Only a command that was given those settings runs this code."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from lexkiln import storage
from lexkiln.errors import UserError
from lexkiln.references import resolve_reference
from lexkiln.training.config import CustomConfig

if TYPE_CHECKING:
    from lexkiln.training.callbacks import Callback


class CustomFactory:
    """The class or function that `custom.NAME` refers to, with the arguments in `custom.NAME_args`."""

    def __init__(self, custom: CustomConfig, name: str) -> None:
        reference = getattr(custom, name)
        self.description = f"custom.{name}={reference}"
        self.function: Callable[..., Any] = resolve_reference(f"custom.{name}", reference)
        if not (inspect.isclass(self.function) or inspect.isroutine(self.function)):
            raise UserError(f"{self.description} should be a class or a function, not an instance")
        self._arguments_key = f"custom.{name}_args"
        self._arguments = getattr(custom, f"{name}_args")

    def create(self, *arguments: Any, **optional_arguments: Any) -> Any:
        """Call the factory with `arguments`, the user's arguments, and those `optional_arguments` that it declares."""
        signature = inspect.signature(self.function)
        keywords = {name: value for name, value in optional_arguments.items() if name in signature.parameters}
        keywords |= self._arguments
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise UserError(f"{self.description} cannot be called: {error}; check {self._arguments_key}") from None
        return self.function(*arguments, **keywords)


def build_callbacks(custom: CustomConfig) -> list[Callback]:
    """Return an instance for each of `custom.callbacks`."""
    from lexkiln.training.callbacks import Callback

    callbacks = []
    for reference in custom.callbacks:
        target = resolve_reference("custom.callbacks", reference)
        callback = target() if callable(target) and not isinstance(target, Callback) else target
        if not isinstance(callback, Callback):
            raise UserError(f"custom.callbacks={reference} should be a subclass of lexkiln.extend.Callback")
        callbacks.append(callback)
    return callbacks


def validate_extensions(custom: CustomConfig) -> None:
    """Raise UserError if a reference cannot be resolved, or if the optimizer cannot work on sharded parameters."""
    for name in custom.get_factory_names():
        CustomFactory(custom, name)
    for reference in custom.callbacks:
        resolve_reference("custom.callbacks", reference)
    if custom.optimizer:
        from lexkiln.training.optim.custom_optimizer import probe_optimizer_state

        probe_optimizer_state(CustomFactory(custom, "optimizer"))


def compute_source_fingerprints(custom: CustomConfig) -> Mapping[str, str]:
    """Return a fingerprint of the source of each class or function that affects training, by config key."""
    fingerprints = {}
    for name in custom.get_factory_names():
        function = CustomFactory(custom, name).function
        source = function.__qualname__
        # torch's own source is left out, since upgrading torch must not prevent a resume. There is no source for code
        # from an interactive session or a compiled extension.
        if not function.__module__.startswith("torch."):
            with contextlib.suppress(OSError, TypeError):
                source = inspect.getsource(function)
        fingerprints[f"custom.{name}"] = storage.compute_fingerprint(source)
    return fingerprints
