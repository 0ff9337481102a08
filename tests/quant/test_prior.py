import pytest

from ggufkit.quant.prior import with_measurements


def test_what_was_not_measured_or_did_nothing_keeps_some_share_of_the_measured_whole():
    found = with_measurements(
        {"a": 1, "b": 1, "idle": 2, "mtp": 4}, {"a": 0.3, "b": 0.1, "idle": 0}
    )
    assert found == pytest.approx({"a": 0.3, "b": 0.1, "idle": 0.002, "mtp": 0.4})
    assert with_measurements({"a": 1}, {}) == {"a": 1}
