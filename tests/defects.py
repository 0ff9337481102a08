"""Faults to plant in a matrix before it is quantized. Each changes [expert, row, column] values."""

import numpy as np

EXPERT = 3


def values_of(tensor):
    """`tensor` is an F16 one, as `write_gguf` takes it."""
    _, shape, data = tensor
    return np.frombuffer(data, np.float16).reshape(-1, shape[1], shape[0]).astype(np.float32)


def planted(tensor, defect):
    defect(values := values_of(tensor))
    return *tensor[:2], values.astype(np.float16).tobytes()


def scaled(factor, experts=slice(None)):
    def defect(values):
        values[experts] *= factor

    return defect


def zeroed(share, axis, scattered=True):
    def defect(values):
        size = values.shape[axis]
        order = np.random.default_rng(0).permutation(size) if scattered else np.arange(size)
        values.swapaxes(0, axis)[order[size // 3 :][: round(share * size)]] = 0

    return defect


def low_rank(share, rank=8):
    """What merging an adapter does."""

    def defect(values):
        random = np.random.default_rng(0)
        for each in values:
            rows, columns = (random.standard_normal((size, rank)) for size in each.shape)
            change = rows @ columns.T
            each += change * (share * np.linalg.norm(each) / np.linalg.norm(change))

    return defect


DEFECTS = {
    "one expert x0.8": scaled(0.8, EXPERT),
    "one expert x1.25": scaled(1.25, EXPERT),
    "x0.8": scaled(0.8),
    "x1.25": scaled(1.25),
    "a tenth of the rows zeroed, scattered": zeroed(0.1, 1),
    "a tenth of the rows zeroed, in a run": zeroed(0.1, 1, scattered=False),
    "a tenth of the columns zeroed, scattered": zeroed(0.1, 2),
    "a tenth of the columns zeroed, in a run": zeroed(0.1, 2, scattered=False),
    "a low-rank change of 10%": low_rank(0.1),
    "a low-rank change of 25%": low_rank(0.25),
}
TABLE_DEFECTS = {
    "a quarter of the rows zeroed, scattered": zeroed(0.25, 1),
    "a quarter of the rows zeroed, in a run": zeroed(0.25, 1, scattered=False),
}
