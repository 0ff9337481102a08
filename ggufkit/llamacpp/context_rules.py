"""What llama.cpp keeps of a conversation, for each architecture that departs from the usual.

The usual is a key and a value for every token in every block. It is also the most that attention
takes, so it stands for an architecture that is not listed, beside any state that its keys describe.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from ggufkit.container.metadata import Keys


class Recurrence(Enum):
    """Which blocks have a recurrent state. It takes the place of attention, except in `BESIDE`."""

    BESIDE = auto()  # all of them
    HEADLESS = auto()  # those with no heads of keys and values
    PURE = auto()  # all of them, and there is no attention
    SPACED = auto()  # all but one in `full_attention_interval`
    UNMIXED = auto()  # as HEADLESS, but a block with a feed-forward part has nothing else


@dataclass(frozen=True)
class Sliding:
    """Blocks that attend to a window, or to a chunk, which is kept in the same way.

    Unless the header lists them, they are all but one in each `period`, or all if that is 0.
    """

    period: int = 1
    full_first: bool = False  # whether the block that sees everything opens its period
    default: int = 0  # tokens, where the header names no window
    fixed: int = 0  # tokens, whatever window the header names
    only_with: int = 0  # the one number of layers at which the model slides


@dataclass(frozen=True)
class Indexer:
    """Sparse attention keeps a small key for each token, by which it picks those to attend to."""

    vectors: int = 1  # of that size, for each token
    with_value: bool = False  # llama.cpp allocates one head of values too
    listed: bool = True  # whether the header may list the blocks that have one
    in_block: Callable[[Keys, int], bool] = lambda keys, block: True  # where it does not


@dataclass(frozen=True)
class Rules:
    forgets: Callable[[Keys], bool] = lambda keys: False  # then there is no context at all
    sliding: Sliding | None = None
    latent: bool = False  # values are read out of the keys, if the header has latent head sizes
    indexer: Indexer | None = None
    pooled: bool = False  # blocks keep pools of tokens beside a window, apart for each sequence
    recurrence: Recurrence = Recurrence.BESIDE
    interval: int = 4  # for `Recurrence.SPACED`, where the header names none
    owners: int | None = None  # the first blocks, whose caches the others read
    caches_mtp: bool = False  # even when nothing is drafted
    router: bool = False  # one more cache of a single head, which picks an adapter


def _glm_indexes(keys: Keys, block: int) -> bool:
    """From GLM-5.2, known by its long context, four blocks share an indexer."""
    return keys.integer("context_length", 0) < 1 << 20 or block < 2 or block % 4 == 2


def _past_dense(keys: Keys, block: int) -> bool:
    return block >= keys.integer("leading_dense_block_count", 0)


def _decides(keys: Keys) -> bool:
    return keys.integer("decision.block_count", 0) > 0


def _bidirectional(keys: Keys) -> bool:
    return not keys.flag("attention.causal", True)


_LISTED = Rules(sliding=Sliding())
_HEADLESS = Rules(recurrence=Recurrence.HEADLESS)
_SPACED = Rules(recurrence=Recurrence.SPACED)
_KDA = replace(_HEADLESS, latent=True)
_SPARSE = Rules(latent=True, indexer=Indexer())
_ROWS = {
    "bert clef dream eurobert gemma-embedding gemma-embedding2 jina-bert-v2 jina-bert-v3 kokoro "
    "llada llada-moe modern-bert neo-bert nomic-bert nomic-bert-moe rnd1 tiny-voca "
    "wavtokenizer-dec": Rules(forgets=lambda keys: True),
    # Windows
    "beam domynedge flint gemma4 granite_swa inkling2 inkling2_loop kolibri1 maion-coder maple "
    "mimo2 muse-spark spark2_5 step35": _LISTED,
    "afmoe cohere2 exaone-moe limite mellum muse-glimmer olmo2": Rules(sliding=Sliding(4)),
    "cohere2moe laguna": Rules(sliding=Sliding(4, full_first=True)),
    "exaone4": Rules(sliding=Sliding(4, default=4096, only_with=64)),
    "gemma2": Rules(sliding=Sliding(2, default=4096)),
    "gemma3": Rules(sliding=Sliding(6)),
    "gemma3n": Rules(sliding=Sliding(5), owners=20),
    "gpt-oss": Rules(sliding=Sliding(2)),
    "llama4": Rules(sliding=Sliding(4, default=8192, fixed=8192)),
    "plamo3": Rules(sliding=Sliding(8)),
    "ricursive": Rules(sliding=Sliding(5)),
    "smallthinker": Rules(sliding=Sliding(4, full_first=True, fixed=4096)),
    # Latent and sparse attention
    "deepseek2 mistral4 xing4_0": Rules(latent=True),
    "deepseek32": Rules(latent=True, indexer=Indexer(listed=False)),
    "hy_v4 mistral-large4": _SPARSE,
    "dots3note": replace(_SPARSE, sliding=Sliding()),
    "glm-dsa": Rules(latent=True, indexer=Indexer(in_block=_glm_indexes)),
    "minimax-m3": Rules(indexer=Indexer(with_value=True, in_block=_past_dense)),
    "deepseek4 deepseek41": Rules(sliding=Sliding(0), pooled=True, caches_mtp=True),
    # Recurrent states
    "arwkv7 mamba mamba2 rwkv6 rwkv6qwen2 rwkv7": Rules(recurrence=Recurrence.PURE),
    "granitehybrid jamba lfm2moe metis16 plamo2": _HEADLESS,
    "lfm2": replace(_HEADLESS, sliding=Sliding(0), forgets=_decides),
    "lfm3": replace(_HEADLESS, sliding=Sliding(), forgets=_bidirectional),
    "nemotron_h nemotron_h_moe": Rules(recurrence=Recurrence.UNMIXED),
    "clover_moe qwen35 qwen35moe qwen3next zonos3": _SPACED,
    "minimax-01": replace(_SPACED, interval=8),
    "qwen4exp": replace(_SPACED, indexer=Indexer(vectors=2, listed=False)),
    "kimi-k3 kimi-linear": _KDA,
    "bailingmoe3": replace(_KDA, caches_mtp=True),
    "kimi-k31": replace(_KDA, indexer=Indexer()),
    "glm5-next": replace(_KDA, indexer=Indexer(vectors=3)),
    "falcon-h1 zaya1": Rules(recurrence=Recurrence.BESIDE),
    "graniteswitch": Rules(router=True),
}
RULES = {name: rules for names, rules in _ROWS.items() for name in names.split()}
_UNLISTED = Rules(indexer=Indexer(vectors=3, listed=False))  # the widest that there is


def rules_of(architecture: str) -> Rules:
    return RULES.get(architecture, _UNLISTED)
