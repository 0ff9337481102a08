"""`quantize --size` against llama-quantize's mixes of that size: KL divergence, time and chats.

    python -m benchmarks.budgets [--against COMMIT] [smollm2] [granite] [smollm2-1.7b] [gpt2]

All four take about five hours on two cores. `--against` adds that commit's `--calibrate`. Granite's
figures redraw docs/sizes.svg.

Each model also gives greedy answers to 24 short questions in llama-server. Counts of equal answers
move by one or two between runs.
"""

import argparse
import contextlib
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks import peers
from benchmarks.against import ggufkit
from benchmarks.common import WORK, verdict
from benchmarks.forecasts import tokens_per_second
from benchmarks.perplexity import divergences, mean_of
from ggufkit.units import MIB
from oracles import REPOSITORY, llama_cpp, models, samples
from scripts.same_bytes import unpack
from tests.interop import answers

ROTATE, ENGINE = ("--rotate",), ("--engine", llama_cpp.BIN)
CALIBRATIONS = {
    "smollm2": {"calibrate": (), "rotate": ROTATE},
    "smollm2-1.7b": {"calibrate": (), "rotate": ROTATE},
    "granite": {"calibrate": (), "engine": ENGINE},
    "gpt2": {"engine": ENGINE},
}
FEWER_MIXES = {("granite", "engine"): ("Q3_K_M",)}
# The highest ratio that is aimed at, by way and by what it is compared with.
MARKS = {
    ("imatrix", "peer"): 0.7,
    ("calibrate", "peer"): 0.5,
    ("calibrate", "against"): 0.8,
    ("rotate", "against"): 0.65,
    ("engine", "calibrate"): 1.15,
    ("engine", "peer"): 0.4,
}
CHATS_AT = {"smollm2": ("IQ4_XS", "Q4_K_M"), "granite": ("IQ2_M", "Q3_K_M")}
LABELS = {
    "peer": "llama-quantize's mixes",
    "imatrix": "ggufkit --size --imatrix",
    "calibrate": "ggufkit --size --calibrate",
}


def show(label, found):
    kinds = ", ".join(f"{kind} {mean:.4f} ± {error:.4f}" for kind, (mean, error) in found.items())
    print(f"  {label}: {mean_of(found):.4f} ({kinds})", flush=True)


def measured(name):
    """A profile with the runner's measurement, which is the same with and without --rotate."""
    path = WORK / f"{name}-calibrate" / "measured.profile"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        text = "--calibrate", samples.calibration()
        took = ggufkit(REPOSITORY, "profile", models.gguf(name), *text, "-o", path)
        print(f"{name}, measuring: {took}\n{took.output}", flush=True)
    return path


def curve(name, way, tree=REPOSITORY):
    """Quantize in one way, unless a stopped run has left the files. Return each size and loss, by
    the mix whose size it is."""
    source, mixes = models.gguf(name), FEWER_MIXES.get((name, way), peers.MIXES[name])
    sizes = {mix: peers.figures(name, mix)["size"] for mix in mixes}
    paths = [output_for(name, way, size) for size in sizes.values()]
    if not all(path.exists() for path in paths):
        words = [word for size in sizes.values() for word in ("--size", size)]
        if way == "imatrix":
            words += "--imatrix", peers.imatrix(name)[0]
        else:
            words += "--calibrate", samples.calibration(), *CALIBRATIONS[name].get(way, ())
        if way in ("calibrate", "rotate"):
            words += "--profile", measured(name)
        paths[0].parent.mkdir(exist_ok=True)
        output = paths[0].parent if paths[1:] else paths[0]
        took = ggufkit(tree, "quantize", source, *words, "-o", output, "--force")
        print(f"{name}, {len(paths)} sizes by {way}: {took}\n{took.output}", flush=True)
    points = {}
    for (mix, size), path in zip(sizes.items(), paths, strict=True):
        assert path.stat().st_size <= size
        show(f"{way} at {size / MIB:.0f} MiB", found := divergences(source, path))
        points[mix] = path.stat().st_size, mean_of(found)
    return points


def compare(name, other_tree):
    """Return the curve of llama-quantize, and of each way of quantizing."""
    theirs = {mix: peers.figures(name, mix) for mix in peers.MIXES[name]}
    curves = {way: curve(name, way) for way in ("imatrix", *CALIBRATIONS[name])}
    if other_tree and "calibrate" in curves:
        curves["against"] = curve(name, "against", other_tree)
    curves["peer"] = {mix: (each["size"], mean_of(each["kld"])) for mix, each in theirs.items()}
    for (way, rival), mark in MARKS.items():
        if way in curves and rival in curves:
            ratios = [loss / curves[rival][mix][1] for mix, (_, loss) in curves[way].items()]
            label = f"{name}, {way} against {rival}, the mean of {[round(r, 2) for r in ratios]}"
            verdict(label, statistics.mean(ratios), at_most=mark)
    if name in CHATS_AT:
        chats(name, theirs)
    if "rotate" in curves:
        speeds(name, theirs[peers.MIXES[name][0]]["size"])
    for way in curves.keys() - {"peer"}:
        shutil.rmtree(WORK / f"{name}-{way}")
    return curves


def output_for(name, way, size):
    return WORK / f"{name}-{way}" / f"{name}-{size}.gguf"


def chats(name, theirs):
    with contextlib.chdir(WORK):
        original = answers.answers_of(models.gguf(name))
        print(f"{name}: the original ends {answers.compare(original, original)[0]} turns")
        for mix in CHATS_AT[name]:
            own = output_for(name, "calibrate", theirs[mix]["size"])
            for label, path in (
                ("llama-quantize", WORK / f"{name}-peer-{mix}.gguf"),
                ("ours", own),
            ):
                ended, same, share = answers.compare(original, answers.answers_of(path))
                print(f"  {mix}, {label}: ends {ended}, {same} the same, {share:.0%} of the text")


def speeds(name, size):
    """Compare llama.cpp's speed on the rotated and the unrotated file, in five turns of each."""
    phases = {
        "decoding": ("  eval", "-p", "It was", "-n", 64, "-c", 512),
        "a prompt": ("prompt eval", "-p", " the" * 500, "-n", 1, "-c", 512),
    }
    paths = [output_for(name, way, size) for way in ("calibrate", "rotate")]
    for phase, options in phases.items():
        turns = [[tokens_per_second(path, *options) for path in paths] for _ in range(5)]
        plain, rotated = map(statistics.median, zip(*turns, strict=True))
        print(f"{name}, {phase}: {plain:.1f} tokens per second, and {rotated:.1f} rotated")


def draw(curves, path):
    from matplotlib import pyplot, ticker

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ggufkit"}
    figure, axes = pyplot.subplots(figsize=(6.4, 3.8), layout="constrained")
    for way, colour in zip(LABELS, ("#777777", "#e08a1e", "#1f6fb2"), strict=True):
        points = {mix: (size / MIB, loss) for mix, (size, loss) in curves[way].items()}
        axes.plot(*zip(*points.values(), strict=True), "o-", color=colour, label=LABELS[way])
        for mix, point in points.items() if way == "peer" else ():
            offset = (-8, 11) if mix == "IQ3_M" else (4, 5)  # clear of the line, and of Q3_K_M
            axes.annotate(mix, point, offset, textcoords="offset points", color=colour, size=8)
    axes.set(yscale="log", xlabel="file size, MiB", ylabel="KL divergence; lower is better")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.margins(0.12)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--against")
    parser.add_argument("names", nargs="*", default=peers.MIXES)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tree = arguments.against and unpack(arguments.against, Path(folder, "tree"))
        for name in arguments.names:
            curves = compare(name, tree)
            if name == "granite":
                draw(curves, REPOSITORY / "docs" / "sizes.svg")
