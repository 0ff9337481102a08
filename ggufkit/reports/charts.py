"""Draw the HTML report's charts as SVG. Labels use no string from a model but simple file names.

In every chart a colour stands for one part of the model: dense weights, experts or the n-gram
table. Black is the whole model, and grey is a baseline.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from ggufkit.experts.usage import HitRates
from ggufkit.units import GIB, MIB, format_size

# These are Okabe and Ito's colours, which stay distinct for colour-blind readers.
COLOURS = {"dense": "#0072b2", "experts": "#e69f00", "table": "#009e73"}
_WHOLE, _BASELINE = "#1c2026", "#8a8f98"
_HEAT = LinearSegmentedColormap.from_list("experts", ["#fffaf0", COLOURS["experts"], "#452f00"])
MIN_LOG_KLD = 1e-4  # The logarithmic KL divergence axis turns linear below this, to include 0.
_STYLE: Any = {
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.hashsalt": "ggufkit",  # Without it, the same chart would differ from run to run.
}
_styled = matplotlib.rc_context(_STYLE)  # Used as a decorator.
_LABEL_OFFSET = 5, 4  # In points, from a dot to its label.
Curve = tuple[Sequence[float], Sequence[float]]  # x values and y values


class QualityPoint(NamedTuple):
    label: str
    size: int  # In bytes.
    kld: float
    error: float  # The standard error of `kld`.


def _new_axes(height: float = 3.3) -> Axes:
    return Figure((5.2, height), dpi=72, layout="constrained").subplots()


def _svg(axes: Axes) -> bytes:
    figure, data = cast(Figure, axes.figure), io.BytesIO()
    figure.savefig(data, format="svg", metadata={"Date": None, "Creator": None})
    return data.getvalue()


def _unit(largest: float) -> tuple[int, str]:
    return (GIB, "GiB") if largest >= GIB else (MIB, "MiB")


def _legend_above(axes: Axes) -> None:
    spacing = {"borderaxespad": 0, "columnspacing": 1, "handletextpad": 0.4}
    axes.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1), markerscale=2, **spacing)


@_styled
def bytes_by_group(sizes: Mapping[str, int]) -> bytes:
    axes = _new_axes(0.4 + 0.5 * len(sizes))
    bars = axes.barh(list(sizes), list(sizes.values()), color=[COLOURS[group] for group in sizes])
    axes.bar_label(bars, list(map(format_size, sizes.values())), padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.xaxis.set_visible(False)
    axes.spines["bottom"].set_visible(False)
    return _svg(axes)


@_styled
def stacked_bytes(bars: Mapping[str, Mapping[str, int]]) -> bytes:
    """Draw a labelled bar for each item, split into bytes of dense weights, experts and table."""
    scale, unit = _unit(max((sum(sizes.values()) for sizes in bars.values()), default=0))
    axes = _new_axes(1.0 + min(0.5 * len(bars), 0.8 + 0.25 * len(bars)))
    left = np.zeros(len(bars))
    for group, colour in COLOURS.items():
        widths = np.array([sizes.get(group, 0) / scale for sizes in bars.values()])
        if widths.any():
            axes.barh(list(bars), widths, left=left, color=colour, label=group)
        left += widths
    axes.invert_yaxis()
    axes.set(xlabel=unit)
    if left.any():
        _legend_above(axes)
    return _svg(axes)


@_styled
def reads_against_ram(stock: Curve, paged: Curve, label: str, hot: int | None) -> bytes:
    """Plot the n-gram table's page reads per token against its bytes in RAM, for the stock and the
    paged layout. `hot` is the size of the hot file in bytes, which is marked with a dot."""
    axes, (scale, unit), colour = _new_axes(), _unit(max(stock[0])), COLOURS["table"]
    axes.plot(np.divide(stock[0], scale), stock[1], color=_BASELINE, linewidth=2, label="stock")
    axes.plot(np.divide(paged[0], scale), paged[1], color=colour, linewidth=2, label=label)
    if hot is not None:
        reads = np.interp(hot, *paged)
        axes.plot(hot / scale, reads, "o", color=colour, label="its hot file", clip_on=False)
    axes.set(xlabel=f"RAM for the table ({unit})", ylabel="reads per token")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()
    return _svg(axes)


@_styled
def expert_heat_map(counts: NDArray[np.int64]) -> bytes:
    with np.errstate(invalid="ignore"):  # A layer that was not observed stays blank.
        relative = np.clip(counts / counts.mean(axis=1, keepdims=True), 1 / 8, 8)
    axes = _new_axes()
    image = axes.imshow(relative, _HEAT, LogNorm(1 / 8, 8), aspect="auto", interpolation="none")
    bar = axes.figure.colorbar(image, ticks=[1 / 8, 1 / 2, 1, 2, 8], label="against even use")
    bar.ax.yaxis.set_major_formatter(lambda value, _: f"{value:.2g}x")
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="expert", ylabel="layer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True))
    return _svg(axes)


@_styled
def hit_rates(rates: HitRates) -> bytes:
    axes, colour = _new_axes(), COLOURS["experts"]
    axes.plot(rates.shares, rates.fill_order, color=colour, linewidth=2, label="fill order")
    axes.plot(rates.shares, rates.lru, "--", color=colour, linewidth=2, label="LRU")
    axes.plot([0, 1], [0, 1], color=_BASELINE, linewidth=1, label="chance")
    axes.set(xlabel="experts resident", ylabel="hit rate", xlim=(0, 1), ylim=(0, 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower right")
    return _svg(axes)


@_styled
def error_by_tensor(tensors: Sequence[Mapping[str, Any]]) -> bytes:
    axes = _new_axes()
    for group, colour in COLOURS.items():
        if points := [(i, t["error"]) for i, t in enumerate(tensors) if t["group"] == group]:
            axes.plot(*zip(*points, strict=True), "o", markersize=4, color=colour, label=group)
    axes.set(xlabel="changed tensors, in file order", ylabel="RMS error")
    axes.set(ylim=(0, 1.1 * max(tensor["error"] for tensor in tensors) or 1))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend_above(axes)
    return _svg(axes)


@_styled
def quality_against_size(points: Sequence[QualityPoint], measured: bool) -> bytes | None:
    """Plot KL divergence against file size, with a line through the Pareto-optimal points.

    `points` must be sorted by size. Return None if fewer than two of them are finite."""
    points = [point for point in points if np.isfinite(point.kld + point.error)]
    if len(points) < 2:
        return None
    axes, (scale, unit) = _new_axes(), _unit(points[-1].size)
    sizes = np.array([point.size / scale for point in points])
    klds = np.array([max(point.kld, 0) for point in points])
    best = klds == np.minimum.accumulate(klds)
    axes.plot(sizes[best], klds[best], "-" if measured else ":", color=_WHOLE, linewidth=1)
    errors = [abs(point.error) for point in points] if measured else None
    face = _WHOLE if measured else "white"
    axes.errorbar(sizes, klds, errors, fmt="o", color=_WHOLE, markerfacecolor=face)
    if klds.min() >= MIN_LOG_KLD:
        axes.set_yscale("log")
    else:
        axes.set_yscale("symlog", linthresh=MIN_LOG_KLD)
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
    narrow = klds.max() < 10 * klds.min()  # Then the axis may hold no power of ten.
    axes.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if narrow else "")
    axes.margins(x=0.15, y=0.15)
    axes.set_xlabel(f"size ({unit})")
    axes.set_ylabel("KL divergence" if measured else "estimated KL divergence")
    _add_labels(axes, [point.label for point in points], np.column_stack([sizes, klds]))
    return _svg(axes)


def _add_labels(axes: Axes, labels: Sequence[str], points: NDArray[np.float64]) -> None:
    """Label each point on the first diagonal side that is free, or not at all if none is."""
    cast(Figure, axes.figure).draw_without_rendering()  # This fixes the layout.
    dots = axes.transData.transform(points)
    taken = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in dots]
    for label, (x, y), dot in zip(labels, points, dots, strict=True):
        for across, up in ((1, 1), (-1, -1), (-1, 1), (1, -1)):
            offset = _LABEL_OFFSET[0] * across, _LABEL_OFFSET[1] * up
            if np.linalg.norm(dots - dot - offset, axis=1).min() < np.linalg.norm(offset) - 0.5:
                continue  # The label would be nearer to another point.
            text = axes.annotate(label, (x, y), offset, textcoords="offset points", fontsize=10)
            text.set(ha="left" if across > 0 else "right", va="bottom" if up > 0 else "top")
            if not (box := text.get_window_extent()).count_overlaps(taken):
                taken.append(box)
                break
            text.remove()
