"""The charts, each as SVG. No text from a model is drawn in them, save plain names of files.

In every chart a colour is one part of the model. Black is the whole, and grey is a baseline.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from ggufkit.experts.usage import HitRates
from ggufkit.units import GIB, MIB, format_size

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
COLOURS = {"dense": "#0072b2", "experts": "#e69f00", "table": "#009e73"}
_WHOLE, _BASELINE = "#1c2026", "#8a8f98"
_HEAT = LinearSegmentedColormap.from_list("experts", ["#fffaf0", COLOURS["experts"], "#452f00"])
_TIERS = {"gpu": "GPU", "ram": "RAM", "storage": "storage"}
LEAST_KLD = 1e-4  # the axis is linear below this, so that it can show 0
_STYLE = {
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.hashsalt": "ggufkit",  # or else the same chart would differ from run to run
}
_AWAY = 5, 4  # points from a dot to its label
_BESIDE = (1, 1), (-1, -1), (-1, 1), (1, -1)
Curve = tuple[Sequence[float], Sequence[float]]


class Rung(NamedTuple):
    label: str
    size: int
    kld: float
    error: float  # the standard error of `kld`


def _svg(height: float, draw: Callable[[Axes], None]) -> bytes:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type, unused-ignore]
        figure = Figure((5.2, height), dpi=72, layout="constrained")
        draw(figure.subplots())
        figure.savefig(data := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return data.getvalue()


def _unit(largest: float) -> tuple[int, str]:
    return (GIB, "GiB") if largest >= GIB else (MIB, "MiB")


def _legend_above(axes: Axes) -> None:
    axes.legend(
        ncols=3, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, columnspacing=1,
        markerscale=2, handletextpad=0.4,
    )  # fmt: skip


def bytes_by_group(sizes: Mapping[str, int]) -> bytes:
    def draw(axes: Axes) -> None:
        bars = axes.barh(list(sizes), list(sizes.values()), color=[COLOURS[g] for g in sizes])
        axes.bar_label(bars, list(map(format_size, sizes.values())), padding=4)
        axes.invert_yaxis()
        axes.margins(x=0.25)
        axes.xaxis.set_visible(False)
        axes.spines["bottom"].set_visible(False)

    return _svg(0.4 + 0.5 * len(sizes), draw)


def reads_against_ram(stock: Curve, paged: Curve | None, label: str, hot: int | None) -> bytes:
    """A curve is resident bytes, and reads per token. `hot` marks this model's hot file."""
    (scale, unit), colour = _unit(max(stock[0])), COLOURS["table"]

    def draw(axes: Axes) -> None:
        axes.plot(np.divide(stock[0], scale), stock[1], color=_BASELINE, linewidth=2, label="stock")
        if paged:
            axes.plot(np.divide(paged[0], scale), paged[1], color=colour, linewidth=2, label=label)
        if paged and hot is not None:
            reads = np.interp(hot, *paged)
            axes.plot(hot / scale, reads, "o", color=colour, label="its hot file", clip_on=False)
        axes.set(xlabel=f"RAM for the table ({unit})", ylabel="reads per token")
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.legend()

    return _svg(3.3, draw)


def expert_heat_map(counts: NDArray[np.int64]) -> bytes:
    def draw(axes: Axes) -> None:
        with np.errstate(invalid="ignore"):  # a layer that was not observed stays blank
            relative = np.clip(counts / counts.mean(axis=1, keepdims=True), 1 / 8, 8)
        norm = LogNorm(1 / 8, 8)
        image = axes.imshow(relative, _HEAT, norm, aspect="auto", interpolation="none")
        bar = axes.figure.colorbar(image, ticks=[1 / 8, 1 / 2, 1, 2, 8], label="against even use")
        bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.2g}x"))
        bar.ax.yaxis.set_minor_formatter(NullFormatter())
        axes.set(xlabel="expert", ylabel="layer")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator("auto", integer=True))

    return _svg(3.3, draw)


def hit_rates(rates: HitRates) -> bytes:
    def draw(axes: Axes) -> None:
        colour = COLOURS["experts"]
        axes.plot(rates.shares, rates.fill_order, color=colour, linewidth=2, label="fill order")
        axes.plot(rates.shares, rates.lru, "--", color=colour, linewidth=2, label="LRU")
        axes.plot([0, 1], [0, 1], color=_BASELINE, linewidth=1, label="chance")
        axes.set(xlabel="experts resident", ylabel="hit rate", xlim=(0, 1), ylim=(0, 1))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        axes.legend(loc="lower right")

    return _svg(3.3, draw)


def placement(sizes: Mapping[str, Mapping[str, int]]) -> bytes:
    """`sizes` is by group, and then by tier."""
    tiers = {name: {g: own[tier] for g, own in sizes.items()} for tier, name in _TIERS.items()}
    return stacked_bytes({name: own for name, own in tiers.items() if any(own.values())})


def stacked_bytes(bars: Mapping[str, Mapping[str, int]]) -> bytes:
    """Each bar has a size for each group."""
    scale, unit = _unit(max((sum(own.values()) for own in bars.values()), default=0))

    def draw(axes: Axes) -> None:
        left = np.zeros(len(bars))
        for group, colour in COLOURS.items():
            widths = np.array([own.get(group, 0) / scale for own in bars.values()])
            if widths.any():
                axes.barh(list(bars), widths, left=left, color=colour, label=group)
            left += widths
        axes.invert_yaxis()
        axes.set(xlabel=unit)
        if left.any():
            _legend_above(axes)

    return _svg(1.0 + min(0.5 * len(bars), 0.8 + 0.25 * len(bars)), draw)


def quality_against_size(rungs: Sequence[Rung], measured: bool) -> bytes:
    """From the smallest on. The line joins those that are better than every smaller one."""
    scale, unit = _unit(rungs[-1].size)
    sizes = np.array([rung.size / scale for rung in rungs])
    klds = np.array([max(rung.kld, 0) for rung in rungs])
    best = klds == np.minimum.accumulate(klds)

    def draw(axes: Axes) -> None:
        axes.plot(sizes[best], klds[best], "-" if measured else ":", color=_WHOLE, linewidth=1)
        errors = [abs(rung.error) for rung in rungs] if measured else None
        face = _WHOLE if measured else "white"
        axes.errorbar(sizes, klds, errors, fmt="o", color=_WHOLE, markerfacecolor=face)
        if klds.min() >= LEAST_KLD:
            axes.set_yscale("log")
        else:
            axes.set_yscale("symlog", linthresh=LEAST_KLD)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        narrow = klds.max() < 10 * klds.min()  # then there may be no power of ten to go by
        axes.yaxis.set_minor_formatter(FuncFormatter(lambda v, _: f"{v:g}" if narrow else ""))
        axes.margins(x=0.15, y=0.15)
        axes.set(xlabel=f"size ({unit})", ylabel="estimated " * (not measured) + "KL divergence")
        _label(axes, [rung.label for rung in rungs], np.column_stack([sizes, klds]))

    return _svg(3.3, draw)


def _label(axes: Axes, labels: Sequence[str], points: NDArray[np.float64]) -> None:
    """Each takes the first free place beside its point, or is left out."""
    cast(Figure, axes.figure).draw_without_rendering()  # which settles where everything is
    dots = axes.transData.transform(points)
    taken = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in dots]
    for label, (x, y), dot in zip(labels, points, dots, strict=True):
        for across, up in _BESIDE:
            distances = np.linalg.norm(dots - dot - np.multiply(_AWAY, (across, up)), axis=1)
            if distances.min() < np.linalg.norm(_AWAY) - 0.5:  # it would seem to name another
                continue
            text = axes.annotate(
                label, (x, y), (_AWAY[0] * across, _AWAY[1] * up), textcoords="offset points",
                fontsize=10,
                ha="left" if across > 0 else "right", va="bottom" if up > 0 else "top",
            )  # fmt: skip
            if not (box := text.get_window_extent()).count_overlaps(taken):
                taken.append(box)
                break
            text.remove()


def error_by_tensor(tensors: Sequence[Mapping[str, Any]]) -> bytes:
    def draw(axes: Axes) -> None:
        for group, colour in COLOURS.items():
            if own := [(i, t["error"]) for i, t in enumerate(tensors) if t["group"] == group]:
                axes.plot(*zip(*own, strict=True), "o", markersize=4, color=colour, label=group)
        axes.set(xlabel="changed tensors, in file order", ylabel="RMS error")
        axes.set(ylim=(0, 1.1 * max(tensor["error"] for tensor in tensors) or 1))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        _legend_above(axes)

    return _svg(3.3, draw)
