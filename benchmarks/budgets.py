"""`quantize --size` against llama-quantize's mixes of that size: KL divergence, time and chats.

    python -m benchmarks.budgets [smollm2] [granite]

It takes about an hour on two cores, and half of that once `benchmarks.peers` has been run.
Granite's figures redraw docs/sizes.svg.

Each model also gives greedy answers to 24 short questions in llama-server. Counts of equal answers
move by one or two between runs.
"""

import contextlib
import shutil
import sys

from benchmarks import peers
from benchmarks.common import GGUFKIT, WORK, timed, verdict
from benchmarks.perplexity import divergences, mean_of
from ggufkit.units import MIB
from oracles import REPOSITORY, models, samples
from tests.interop import answers

MARKS = {("granite", "calibrate"): 0.5, ("granite", "imatrix"): 0.7, ("smollm2", "calibrate"): 0.65}
CHATS_AT = {"smollm2": ("IQ4_XS", "Q4_K_M"), "granite": ("IQ2_M", "Q3_K_M")}
LABELS = {
    "peer": "llama-quantize's mixes",
    "imatrix": "ggufkit --size --imatrix",
    "calibrate": "ggufkit --size --calibrate",
}


def show(label, found):
    kinds = ", ".join(f"{kind} {mean:.4f} ± {error:.4f}" for kind, (mean, error) in found.items())
    print(f"  {label}: {mean_of(found):.4f} ({kinds})", flush=True)


def compare(name):
    """Return each way of quantizing with the points of its curve: size, loss and label."""
    source, theirs = models.gguf(name), {mix: peers.figures(name, mix) for mix in peers.MIXES[name]}
    sizes = [word for each in theirs.values() for word in ("--size", each["size"])]
    ways = {"imatrix": peers.imatrix(name)[0], "calibrate": samples.calibration()}
    for way, path in ways.items():
        folder = WORK / f"{name}-{way}"
        if not folder.exists():
            took = timed(*GGUFKIT, "quantize", source, *sizes, f"--{way}", path, "-o", folder)
            print(f"{name}, {len(theirs)} sizes with --{way}: {took}\n{took.output}", flush=True)
    curves = {way: [] for way in LABELS}
    for mix, peer in theirs.items():
        print(f"{name} at the size of {mix}, {peer['size'] / MIB:.0f} MiB")
        show("llama-quantize", peer["kld"])
        curves["peer"].append((peer["size"], mean_of(peer["kld"]), mix))
        for way in ways:
            path = WORK / f"{name}-{way}" / f"{name}-{peer['size']}.gguf"
            assert path.stat().st_size <= peer["size"]
            show(way, found := divergences(source, path))
            curves[way].append((path.stat().st_size, mean_of(found), ""))
            if mark := MARKS.get((name, way)):
                verdict("    ratio", mean_of(found) / mean_of(peer["kld"]), at_most=mark)
    chats(name, theirs)
    for way in ways:
        shutil.rmtree(WORK / f"{name}-{way}")
    return curves


def chats(name, theirs):
    with contextlib.chdir(WORK):
        original = answers.answers_of(models.gguf(name))
        print(f"{name}: the original ends {answers.compare(original, original)[0]} turns")
        for mix in CHATS_AT[name]:
            own = WORK / f"{name}-calibrate" / f"{name}-{theirs[mix]['size']}.gguf"
            for label, path in (
                ("llama-quantize", WORK / f"{name}-peer-{mix}.gguf"),
                ("ours", own),
            ):
                ended, same, share = answers.compare(original, answers.answers_of(path))
                print(f"  {mix}, {label}: ends {ended}, {same} the same, {share:.0%} of the text")


def draw(curves, path):
    from matplotlib import pyplot, ticker

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ggufkit"}
    figure, axes = pyplot.subplots(figsize=(6.4, 3.8), layout="constrained")
    for (way, points), colour in zip(
        curves.items(), ("#777777", "#e08a1e", "#1f6fb2"), strict=True
    ):
        points = [(size / MIB, loss, mix) for size, loss, mix in points]
        axes.plot(*[*zip(*points, strict=True)][:2], "o-", color=colour, label=LABELS[way])
        for size, loss, mix in points:
            offset = (-8, 11) if mix == "IQ3_M" else (4, 5)  # clear of the line, and of Q3_K_M
            axes.annotate(
                mix, (size, loss), offset, textcoords="offset points", color=colour, size=8
            )
    axes.set(yscale="log", xlabel="file size, MiB", ylabel="KL divergence; lower is better")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.margins(0.12)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    for name in sys.argv[1:] or peers.MIXES:
        curves = compare(name)
        if name == "granite":
            draw(curves, REPOSITORY / "docs" / "sizes.svg")
