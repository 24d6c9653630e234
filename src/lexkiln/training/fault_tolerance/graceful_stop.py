"""Decides when a run should save a checkpoint and stop early: on SIGINT, on SIGTERM, or before the job's deadline."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

from lexkiln.errors import INTERRUPTED_EXIT_CODE, Stopped, UserError

DEADLINE_VARIABLE = "LEXKILN_DEADLINE"  # A Unix timestamp, in seconds.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DEADLINE_SAFETY_FACTOR = 2


class GracefulStopHandler:
    """Tracks the stop conditions of one rank.

    A signal may reach only some ranks, and a rank that stopped alone would leave the others blocked in a collective.
    The trainer therefore all-reduces `should_stop`, and all ranks stop after the same step.
    """

    def __init__(self) -> None:
        raw_deadline = os.environ.get(DEADLINE_VARIABLE)
        try:
            self._deadline = float(raw_deadline or math.inf)
        except ValueError:
            raise UserError(
                f"{DEADLINE_VARIABLE}={raw_deadline!r} is not a number; set it to a Unix timestamp (seconds since 1970)"
            ) from None
        self._received_signals: list[int] = []
        self._last_check_time: float | None = None
        self._max_step_seconds = 0.0

    @property
    def has_deadline(self) -> bool:
        return math.isfinite(self._deadline)

    def should_stop(self, checkpoint_seconds: float, is_last_step: bool) -> bool:
        """Return True if this rank received a stop signal or is too close to the deadline.

        Call once per step. The required margin is twice the sum of the longest step and `checkpoint_seconds`, because
        CUDA results are read one step late, a previous checkpoint may still be in progress, and the next one may be
        the slowest yet. The deadline is ignored if `is_last_step`.
        """
        now = time.time()
        if self._last_check_time is not None:
            self._max_step_seconds = max(self._max_step_seconds, now - self._last_check_time)
        self._last_check_time = now
        margin_seconds = _DEADLINE_SAFETY_FACTOR * (self._max_step_seconds + checkpoint_seconds)
        is_near_deadline = now + margin_seconds > self._deadline
        return bool(self._received_signals) or (is_near_deadline and not is_last_step)

    def create_stop_exception(self, message: str) -> Stopped:
        """Return a `Stopped` with the exit code of an interrupt after SIGINT, and with its default code otherwise."""
        was_interrupted = signal.SIGINT in self._received_signals
        return Stopped(message, INTERRUPTED_EXIT_CODE if was_interrupted else Stopped.exit_code)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Record stop signals in the `with` block, instead of running their handlers.

        If the block exits normally, then a recorded signal came too late for `should_stop`, and it is raised again.
        """
        with install_signal_handler(self._record_signal):
            yield
        if self._received_signals:
            signal.raise_signal(self._received_signals[0])

    def _record_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        if is_repeated_sigint(signal_number, self._received_signals):
            raise KeyboardInterrupt
        self._received_signals.append(signal_number)


def is_repeated_sigint(signal_number: int, previous_signals: Sequence[int]) -> bool:
    """Return True for a second Ctrl-C, which requests an immediate exit without a checkpoint.

    A second SIGTERM does not count, because that signal is often delivered twice.
    """
    return signal_number == signal.SIGINT and signal_number in previous_signals


@contextlib.contextmanager
def install_signal_handler(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle `STOP_SIGNALS` with `handler` in the `with` block. Python allows this only in the main thread."""
    signal_numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {signal_number: signal.signal(signal_number, handler) for signal_number in signal_numbers}
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)
