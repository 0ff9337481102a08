"""Expert counts and the fill order, as arrays in a model's metadata. See docs/format.md."""

import numpy as np

from ggufkit.container.model import Outline
from ggufkit.container.roles import EXPERTS_PREFIX
from ggufkit.container.values import Kind, Value, u32, u64
from ggufkit.errors import InputError
from ggufkit.experts.order import fill_order
from ggufkit.experts.shape import Experts, experts_of
from ggufkit.experts.usage import HitRates, Usage, rounded

VERSION = 1
_CURVES = ("shares", "fill_order", "lru")


def usage_keys(experts: Experts, usage: Usage) -> dict[str, Value]:
    keys = {
        "version": u32(VERSION),
        "counts": Value.array(Kind.U64, usage.counts.ravel().tolist()),
        "fill_order": Value.array(Kind.U32, fill_order(experts, usage).tolist()),
    }
    if rates := usage.hit_rates:
        keys["held_out.tokens"] = u64(rates.tokens)
        keys |= {f"held_out.{n}": Value.array(Kind.F32, getattr(rates, n)) for n in _CURVES}
    return {f"{EXPERTS_PREFIX}.{name}": value for name, value in keys.items()}


def embedded_usage(model: Outline) -> Usage | None:
    keys = model.keys.under(EXPERTS_PREFIX)
    if "counts" not in keys:
        return None
    origin = f"the expert profile embedded in {model.path}"
    if (version := keys.integer("version")) != VERSION:
        raise InputError(f"{origin} is in version {version}. Upgrade ggufkit")
    try:
        if not (experts := experts_of(model)):
            raise ValueError("the model has no experts")
        counts = np.array(keys.integers("counts"), np.int64).reshape(experts.layers, experts.count)
        rates, held_out = None, keys.under("held_out")
        if "tokens" in held_out:
            curves = (rounded(held_out.numbers(name)) for name in _CURVES)
            rates = HitRates(held_out.integer("tokens"), *curves)
        return Usage(experts.binding, counts, rates)
    except (ValueError, OverflowError) as error:
        message = f"{origin} is damaged ({error}). Replace it with `ggufkit repack --profile`"
        raise InputError(message) from None
