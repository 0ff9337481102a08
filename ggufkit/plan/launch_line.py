"""The command that runs a model as it was planned, in a given build of llama.cpp.

llama.cpp fits layers to the GPUs by their free memory, which it knows and we do not. Any -ngl or
--n-cpu-moe turns that off, so they are given only where the plan depends on them.
"""

from ggufkit.llamacpp.programs import Installation
from ggufkit.plan.placement import Placement
from ggufkit.units import GIB, as_argument

_Setting = tuple[object, ...]  # a flag, and its value if it has one


def launch_line(
    placement: Placement,
    model: str,
    paged: bool,
    engine: Installation = Installation(),
    embedded: bool = False,
) -> list[str]:
    """`embedded` says that the model holds this plan, so that `exec` can size the cache by it."""
    model = as_argument(model)
    line = [*engine.server, "-m", model]
    if paged or placement.streamed:
        line = ["ggufkit", "exec", model, *_streaming(placement, embedded), "--", *engine.server]
    line += [*placement.mode, "-c", str(placement.machine.context)]
    settings = _offload(placement, engine)
    if not placement.streamed:  # `exec` adds these
        settings += [*_loading(placement, paged), *placement.server.flags]
    return line + [str(word) for each in settings if engine.takes(str(each[0])) for word in each]


def _streaming(placement: Placement, embedded: bool) -> list[str]:
    if not placement.streamed:
        return ["--stream", "off"] * placement.is_cold("experts")
    if not (size := placement.ram["experts"]):
        return ["--stream", "hints"]
    return ["--stream", "cache"] if embedded else ["--cache-gib", f"{size / GIB:.4g}"]


def _offload(placement: Placement, engine: Installation) -> list[_Setting]:
    offload = placement.offload
    if not offload.layers:  # there may be a GPU that we did not see
        return []
    experts = placement.bytes.get("experts")
    # `pin` must know which experts stay in RAM, and a GPU in that RAM would take the cache's room.
    crowds = placement.machine.unified and placement.is_cold("experts")
    if engine.takes("--fit") and not (experts and placement.pinned) and not crowds:
        return []
    on_cpu = [("--n-cpu-moe", offload.cpu_expert_layers)] * bool(
        experts and offload.cpu_expert_layers
    )
    return [("-ngl", offload.layers), *on_cpu]


def _loading(placement: Placement, paged: bool) -> list[_Setting]:
    """With some GPUs llama.cpp does not map the files unless told to, and repacking would copy the
    experts into private memory. `pin` holds even a model that fits in its files' pages."""
    in_files = placement.pinned or placement.is_cold("experts")
    settings: list[_Setting] = [("--load-mode", "mmap")] * (in_files or placement.is_cold("table"))
    settings += [("--no-repack",)] * in_files
    if "table" in placement.bytes and not paged:
        settings.append(("--lazy-mode", "on" if placement.is_cold("table") else "off"))
    return settings
