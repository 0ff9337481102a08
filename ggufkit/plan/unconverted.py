"""What `plan` can say of a model in safetensors, from its config.json and its files' headers.

Without a GGUF's tensors there is no placement or forecast. There is an estimate of the bits per
weight that the machine has room for, and the command that converts and quantizes the model.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Unpack

from ggufkit.llamacpp.architectures import ARCHITECTURES
from ggufkit.llamacpp.programs import find_installation
from ggufkit.plan.machine import GPU_RESERVE, Machine, MachineKwargs, MachineOptions, detect_machine
from ggufkit.presets import load_layout
from ggufkit.store.locate import AnyPath
from ggufkit.units import as_argument

if TYPE_CHECKING:
    from ggufkit.store.safetensors import Safetensors

_DECENT_BITS = 2.5  # Below this, a quant mostly loses too much.


@dataclass(frozen=True)
class Option:
    """One way to run the model, and the command that makes the file for it."""

    summary: str
    bits: float  # per weight, as an estimate
    command: list[str]


@dataclass(frozen=True)
class Outlook:
    """The result of `ggufkit plan` for a model that is not converted yet."""

    model: str
    weights: int
    size: int  # the bytes of the converted file
    machine: Machine
    options: list[Option]  # the fastest first

    def to_json(self) -> dict[str, Any]:
        return {"version": 1, "format": "safetensors", **asdict(self)} | {
            "machine": self.machine.to_json()
        }


def outlook_for(
    model: "Safetensors",
    *,
    ram_gib: float | None = None,
    layout: AnyPath | None = None,
    **machine_options: Unpack[MachineKwargs],
) -> Outlook:
    """Estimate what fits on a machine. What is not given of the machine is detected."""
    details = MachineOptions(**machine_options)
    machine = detect_machine(load_layout(layout or "nvme"), ram_gib, details, find_installation())
    weights, context = model.weights_outside_table, _context_bytes(model.config, machine.context)
    vram = sum(max(size - GPU_RESERVE, 0) for size in machine.gpus if not machine.unified)
    ram = machine.ram - machine.reserved
    quantize, options = ["ggufkit", "quantize", as_argument(model.origin)], list[Option]()
    calibrate = ["--calibrate", "auto"] if _runner_has(model.config) else []
    places = [
        ("wholly on the GPU", vram, machine.gpu_flags),
        ("in memory", vram + ram, machine.flags),
    ]
    for place, room, flags in places:
        bits = min(8 * (room - context) / max(weights, 1), 16)
        if bits >= _DECENT_BITS and not any(each.bits == bits for each in options):
            options.append(Option(f"It fits {place}", bits, [*quantize, *flags, *calibrate]))
    if not options:
        summary = "It does not fit. If it has experts, `ggufkit exec` can stream them"
        options.append(Option(summary, 4, [*quantize, "--bpw", "4", *calibrate]))
    return Outlook(model.origin, model.weights.total(), model.converted_size, machine, options)


def _runner_has(config: Mapping[str, Any]) -> bool:
    """Tell whether transformers' name for a model is, but for its spelling, one of the runner's."""
    name = str((config.get("text_config") or config).get("model_type")).removesuffix("_text")
    runnable = (each for each, facts in ARCHITECTURES.items() if facts.runner)
    return name.replace("_", "") in (each.replace("-", "") for each in runnable)


def _context_bytes(config: Mapping[str, Any], tokens: int) -> int:
    """Estimate an F16 KV cache from transformers' usual fields. An absent one counts as 0."""
    fields = {**config, **(config.get("text_config") or {})}

    def size(name: str) -> int:
        return value if isinstance(value := fields.get(name), int) else 0

    heads, kinds = size("num_attention_heads"), fields.get("layer_types") or ()
    head = size("head_dim") or size("hidden_size") // max(heads, 1)
    latent = size("kv_lora_rank") and size("kv_lora_rank") + size("qk_rope_head_dim")
    width = latent or 2 * head * (size("num_key_value_heads") or heads)
    small = sum("linear" in str(kind) or "sliding" in str(kind) for kind in kinds)
    return 2 * width * (size("num_hidden_layers") - small) * tokens
