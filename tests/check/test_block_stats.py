"""The test of a calibrated block tells damage from the errors that GPTQ places on purpose."""

import numpy as np
import pytest

from ggufkit.check.block_stats import calibrated_shares
from ggufkit.check.rounding import round_trip
from ggufkit.container.types import TYPES

Q4_0 = TYPES["Q4_0"]


@pytest.fixture
def rounded():
    """Weights and their rounding, with two blocks as GPTQ leaves them.

    In row 0, one weight has taken an error that is larger than its whole block. In row 1, a huge
    weight has the block's largest error, and its scale rounds all its neighbours to zero."""
    old = np.random.default_rng(0).normal(0, 0.1, (4, 256)).astype(np.float32)
    old[1, 40] = 5
    new = round_trip(Q4_0, old)
    new[0, 3] += 2
    new[1, 32:64], new[1, 40] = 0, 5.5
    return old, new


def test_sound_blocks_of_both_kinds_pass_in_one_piece(rounded):
    assert calibrated_shares(*rounded, Q4_0).max() <= 1


@pytest.mark.parametrize("factor", [0, -1, 10, np.nan])
@pytest.mark.parametrize("start", [256 + 32, 2 * 256 + 64], ids=["a huge weight's", "ordinary"])
def test_a_damaged_block_among_them_is_the_one_that_is_named(rounded, start, factor):
    old, new = rounded
    new.ravel()[start : start + 32] = factor * old.ravel()[start : start + 32]
    assert list(np.flatnonzero(calibrated_shares(old, new, Q4_0) > 1)) == [start // 32]
