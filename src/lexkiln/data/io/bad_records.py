"""The `bad_records` policy: whether an invalid input record stops the command, or is dropped and counted."""

from collections import Counter
from collections.abc import Callable
from types import TracebackType
from typing import Literal

from lexkiln.errors import UserError

BadRecordPolicy = Literal["fail", "skip"]
BAD_RECORD_DROP_REASON = "bad_record"


class BadRecordHandler:
    """Applies `policy` to invalid records, and counts the dropped ones by reason in `drop_counts`, if it is given.

    Call `handle` for a record that is known to be invalid. Alternatively, process each record in a `with handler:`
    block, which passes a UserError to `handle`. Other exceptions, such as I/O errors, always propagate.
    """

    def __init__(self, policy: BadRecordPolicy, drop_counts: Counter[str] | None = None) -> None:
        self._policy = policy
        self._drop_counts = Counter[str]() if drop_counts is None else drop_counts

    def handle(
        self, error: UserError | Callable[[], UserError], reason: str = BAD_RECORD_DROP_REASON, count: int = 1
    ) -> None:
        """Raise `error` if the policy is `fail`. Otherwise, add `count` to the drop count of `reason`.

        An error that is expensive to build can be passed as a function, which is called only if it is to be raised.
        """
        if self._policy == "fail":
            raise (error if isinstance(error, UserError) else error()) from None
        self._drop_counts[reason] += count

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, UserError):
            return False
        self.handle(error)
        return True
