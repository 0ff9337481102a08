"""The charts, each as SVG. No text from a model is drawn in them."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter
from numpy.typing import NDArray

from ggufkit.experts.usage import HitRates
from ggufkit.units import GIB, MIB, format_size

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
_BLUE, _ORANGE, _GREEN, _GREY = "#0072b2", "#e69f00", "#009e73", "#8a8f98"
_GROUP_COLOURS = {"dense": _BLUE, "experts": _ORANGE, "table": _GREEN}
_TIERS = {"gpu": ("GPU", _GREEN), "ram": ("RAM", _BLUE), "storage": ("storage", "#c4c9d1")}
_STYLE = {
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.hashsalt": "ggufkit",  # or else the same chart would differ from run to run
}
Curve = tuple[Sequence[float], Sequence[float]]


def _svg(height: float, draw: Callable[[Axes], None]) -> bytes:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type, unused-ignore]
        figure = Figure((5.2, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(data := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return data.getvalue()


def _unit(largest: float) -> tuple[int, str]:
    return (GIB, "GiB") if largest >= GIB else (MIB, "MiB")


def _legend_above(axes: Axes) -> None:
    axes.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, columnspacing=1)


def bytes_by_group(sizes: Mapping[str, int]) -> bytes:
    def draw(axes: Axes) -> None:
        bars = axes.barh(
            list(sizes), list(sizes.values()), color=[_GROUP_COLOURS[g] for g in sizes]
        )
        axes.bar_label(bars, list(map(format_size, sizes.values())), padding=4)
        axes.invert_yaxis()
        axes.margins(x=0.25)
        axes.xaxis.set_visible(False)
        axes.spines["bottom"].set_visible(False)

    return _svg(0.4 + 0.5 * len(sizes), draw)


def reads_against_ram(stock: Curve, paged: Curve | None, label: str, hot: int | None) -> bytes:
    """A curve is resident bytes, and reads per token. `hot` marks this model's hot file."""
    scale, unit = _unit(max(stock[0]))

    def draw(axes: Axes) -> None:
        axes.plot(np.divide(stock[0], scale), stock[1], color=_GREY, linewidth=2, label="stock")
        if paged:
            axes.plot(np.divide(paged[0], scale), paged[1], color=_BLUE, linewidth=2, label=label)
        if paged and hot is not None:
            reads = np.interp(hot, *paged)
            axes.plot(hot / scale, reads, "o", color=_ORANGE, label="its hot file", clip_on=False)
        axes.set(xlabel=f"RAM for the table ({unit})", ylabel="reads per token")
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.legend()

    return _svg(3.3, draw)


def expert_heat_map(counts: NDArray[np.int64]) -> bytes:
    def draw(axes: Axes) -> None:
        with np.errstate(invalid="ignore"):  # a layer that was not observed stays blank
            relative = np.clip(counts / counts.mean(axis=1, keepdims=True), 1 / 8, 8)
        norm = LogNorm(1 / 8, 8)
        image = axes.imshow(relative, "RdBu_r", norm, aspect="auto", interpolation="none")
        bar = axes.figure.colorbar(image, ticks=[1 / 8, 1 / 2, 1, 2, 8], label="against even use")
        bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.2g}x"))
        bar.ax.yaxis.set_minor_formatter(NullFormatter())
        axes.set(xlabel="expert", ylabel="layer")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator("auto", integer=True))

    return _svg(3.3, draw)


def hit_rates(rates: HitRates) -> bytes:
    def draw(axes: Axes) -> None:
        axes.plot(rates.shares, rates.fill_order, color=_BLUE, linewidth=2, label="fill order")
        axes.plot(rates.shares, rates.lru, color=_ORANGE, linewidth=2, label="LRU")
        axes.plot([0, 1], [0, 1], "--", color=_GREY, label="chance")
        axes.set(xlabel="experts resident", ylabel="hit rate", xlim=(0, 1), ylim=(0, 1))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        axes.legend(loc="lower right")

    return _svg(3.3, draw)


def placement(sizes: Mapping[str, Mapping[str, int]]) -> bytes:
    scale, unit = _unit(max(sum(tiers.values()) for tiers in sizes.values()))

    def draw(axes: Axes) -> None:
        left = np.zeros(len(sizes))
        for tier, (label, colour) in _TIERS.items():
            widths = np.array([tiers[tier] / scale for tiers in sizes.values()])
            if widths.any():
                axes.barh(list(sizes), widths, left=left, color=colour, label=label)
            left += widths
        axes.invert_yaxis()
        axes.set(xlabel=unit)
        _legend_above(axes)

    return _svg(1.1 + 0.5 * len(sizes), draw)


def error_by_tensor(tensors: Sequence[Mapping[str, Any]]) -> bytes:
    def draw(axes: Axes) -> None:
        for group, colour in _GROUP_COLOURS.items():
            if own := [(i, t["error"]) for i, t in enumerate(tensors) if t["group"] == group]:
                axes.plot(*zip(*own, strict=True), "o", markersize=4, color=colour, label=group)
        axes.set(xlabel="changed tensors, in file order", ylabel="RMS error")
        axes.set(ylim=(0, 1.1 * max(tensor["error"] for tensor in tensors) or 1))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        _legend_above(axes)

    return _svg(3.3, draw)
