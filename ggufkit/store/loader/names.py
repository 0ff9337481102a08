"""What can be said of an architecture's tensors without a table of their shapes.

The `gguf` package lists the names that each architecture may have. It trails llama.cpp, so an
architecture that it lacks is held only to what is true of all.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator

from ggufkit.container.model import Outline
from ggufkit.container.roles import block_of
from ggufkit.store.finding import Finding
from ggufkit.store.loader.sizes import Sizes
from ggufkit.store.loader.tensors import absent, is_of_a_projector, misshapen, stray

# llama.cpp takes these in more architectures than the package lists them for.
_LISTED_TOO_RARELY = re.compile(
    r"rope_\w+|cls(\.\w+)?|dense_\d|output|token_types"
    r"|blk\.N\.(nextn\.\w+|attn_([qkv]|qkv)|exp_probs_b|post_attention_norm|layer_output_norm"
    r"|ffn\.act|ffn_(gate_inp|norm_ada_\w+|latent_\w+|(gate|up|gate_up|down)(_exps|_shexp)?))"
)
_MAY_HAVE_EMPTY_BLOCKS = ("deci",)
_MAY_LACK_EMBEDDINGS = ("codeshell",)
_EMBEDS_AT_ANOTHER_WIDTH = ("wavtokenizer-dec",)


@functools.cache
def _listed(architecture: str) -> frozenset[str]:
    import gguf

    kinds = (k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    tensors = (tensor for kind in kinds for tensor in gguf.MODEL_TENSORS.get(kind, ()))
    return frozenset(re.sub(r"\{\w+\}", "N", gguf.TENSOR_NAMES[tensor]) for tensor in tensors)


def is_listed(architecture: str) -> bool:
    return bool(_listed(architecture))


def may_have(architecture: str, name: str) -> bool:
    if not (listed := _listed(architecture)):
        return not is_of_a_projector(name)
    pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "N", name)
    stems = (pattern, pattern.rpartition(".")[0])
    return any(stem in listed or _LISTED_TOO_RARELY.fullmatch(stem) for stem in stems)


def check_names(model: Outline) -> Iterator[Finding]:
    architecture, sizes = model.architecture, Sizes(model)
    yield from (stray(model, name) for name in model.tensors if not may_have(architecture, name))
    if not is_listed(architecture):
        return
    if embeddings := model.tensors.get("token_embd.weight"):
        shape = (sizes.hidden, *embeddings.shape[1:])
        if embeddings.shape != shape and architecture not in _EMBEDS_AT_ANOTHER_WIDTH:
            yield misshapen(model, embeddings, shape)
    elif architecture not in _MAY_LACK_EMBEDDINGS:
        yield absent(model, "token_embd.weight")
    if architecture not in _MAY_HAVE_EMPTY_BLOCKS:
        yield from _gaps(model, sizes.trunk)


def _gaps(model: Outline, trunk: int) -> Iterator[Finding]:
    """Empty blocks, and one that differs from all the others only by what it lacks."""
    parts: list[set[str]] = [set() for _ in range(trunk)]
    for name in model.tensors:
        if (block := block_of(name)) is not None and block < trunk and not name.endswith("scale"):
            parts[block].add(name.split(".", 2)[2])
    holders = Counter(part for each in parts for part in each)
    for block, own in enumerate(parts):
        if holders and not own:
            cause = f"{model.path} has no tensor of block {block}, and counts {trunk} blocks"
            yield Finding("tensor.missing", f"{cause}. Convert or download it again")
        elif 0 < block < trunk - 1 and all(holders[part] > 1 for part in own):
            for part in sorted(holders.keys() - own):
                if holders[part] == trunk - 1:
                    yield absent(model, f"blk.{block}.{part}, which other blocks have", "warning")
