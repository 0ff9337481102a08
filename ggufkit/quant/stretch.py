"""Making up for the shrinkage of coarse types.

The rounding with the least error is shorter than its source, by about its own squared error. That
bias has one sign in every layer, so it adds up where noise would cancel, and costs more. Columns
that matter most are rounded closely and do not shrink, so the rest are stretched before encoding.
"""

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.kernels import Array
from ggufkit.quant.prior import TYPICAL_ERRORS

# On SmolLM2 this takes 5 to 8% off the KL divergence of these types, and none off that of others.
# With feedback it takes off 12 to 14%, and 3% at IQ3_S.
WITH_AN_IMATRIX = frozenset(("IQ2_XXS", "IQ2_XS", "IQ2_S"))
_OF_THE_ERROR = 0.8
_HEAVY = 3.0  # times the median importance: a column that gets half the stretch


def stretch_of(kind: TensorType, importance: Array) -> Array:
    """A factor for each column."""
    heavy = _HEAVY * np.median(importance)
    return np.asarray(
        1 + _OF_THE_ERROR * TYPICAL_ERRORS[kind.name] / (1 + importance / heavy), np.float32
    )
