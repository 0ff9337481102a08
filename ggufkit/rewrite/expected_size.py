"""About how large an output will be, for a check that has to come before its types are chosen."""

import math

from ggufkit.container.model import Model
from ggufkit.quant.policy import TypeRequest
from ggufkit.rewrite.options import Options
from ggufkit.units import GIB, several

_LEAST_BITS = 2  # for each weight, at `--size least`


def expected_size(source: Model, options: Options) -> int:
    weights = sum(math.prod(tensor.shape) for tensor in source.tensors.values())
    size = float(present := sum(tensor.nbytes for tensor in source.tensors.values()))
    if options.type:
        return int(TypeRequest(options.type).base().bits * weights / 8)
    if isinstance(options.size, int):
        size = options.size
    elif options.size or options.bpw:
        size = (options.bpw or _LEAST_BITS) * weights / 8
    elif options.fit:
        size = sum(several(options.vram_gib or ()), options.ram_gib or 0) * GIB
    return int(min(size, present))
