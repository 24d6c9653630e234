"""Postpones cyclic garbage collection while a command starts.

Importing torch and DeepSpeed creates a million objects and almost no garbage, and repeated collections over them take
a second.
"""

import gc

_STARTUP_THRESHOLD = 200_000  # net allocations between collections
_DEFAULT_THRESHOLDS = gc.get_threshold()


def postpone_collection() -> None:
    """Collect rarely from now on. Only the command line calls this, because it owns its process."""
    gc.set_threshold(_STARTUP_THRESHOLD)


def resume_collection() -> None:
    """Undo any `postpone_collection` before training, in which a cycle may hold device memory."""
    if gc.get_threshold()[0] == _STARTUP_THRESHOLD:
        gc.freeze()  # Later collections skip the imported objects.
        gc.set_threshold(*_DEFAULT_THRESHOLDS)
