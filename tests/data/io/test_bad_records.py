"""Tests of the bad_records policy."""

from collections import Counter

import pytest

from lexkiln.data.io.bad_records import BadRecordHandler
from lexkiln.errors import UserError


@pytest.mark.parametrize("error", [UserError("invalid row"), lambda: UserError("invalid row")])
def test_fail_policy_raises_without_counting(error):
    drop_counts = Counter()
    with pytest.raises(UserError, match="invalid row"):
        BadRecordHandler("fail", drop_counts).handle(error)
    assert not drop_counts


def test_skip_policy_counts_by_reason_without_building_error():
    drop_counts = Counter()
    handler = BadRecordHandler("skip", drop_counts)
    handler.handle(lambda: pytest.fail("the error must not be built"))
    handler.handle(UserError("no transcript"), "no_transcript", 3)
    assert drop_counts == {"bad_record": 1, "no_transcript": 3}


def test_context_manager_drops_only_invalid_records():
    drop_counts = Counter()
    handler = BadRecordHandler("skip", drop_counts)
    retained = []
    for record in ["a", "", "b"]:
        with handler:
            if not record:
                raise UserError("the record is empty")
            retained.append(record)
    assert retained == ["a", "b"]
    assert drop_counts == {"bad_record": 1}


@pytest.mark.parametrize(("policy", "error_type"), [("fail", UserError), ("skip", OSError)])
def test_context_manager_propagates_errors_that_are_not_skipped(policy, error_type):
    with pytest.raises(error_type, match="cannot read"), BadRecordHandler(policy):
        raise error_type("cannot read")
