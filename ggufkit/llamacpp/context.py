"""The memory that llama.cpp's context takes: an F16 cache of keys and values, and F32 states."""

from collections.abc import Callable
from dataclasses import dataclass

from ggufkit.container.metadata import Keys, Kind
from ggufkit.container.model import Structure, block_counts
from ggufkit.llamacpp.context_rules import Recurrence, Rules, Sliding, rules_of
from ggufkit.units import round_up

# How many numbers a recurrent block carries from one token to the next, for one sequence.
#
# Each kind has a short history of its inputs, and most have a matrix for each head as well.


@dataclass(frozen=True)
class Widths:
    hidden: int
    heads: int
    kv_heads: int  # the most in any block
    key: int  # of one head
    value: int


def _history(keys: Keys, usual_kernel: int = 1) -> int:
    return (keys.integer("ssm.conv_kernel", 0) or usual_kernel) - 1


def _mamba(keys: Keys, _: Widths) -> int:
    """Delta nets have the same keys."""
    inner, state = keys.integer("ssm.inner_size", 0), keys.integer("ssm.state_size", 0)
    channels = inner + 2 * keys.integer("ssm.group_count", 0) * state
    return _history(keys) * channels + inner * state


def _rwkv(keys: Keys, widths: Widths) -> int:
    return widths.hidden * (keys.integer("token_shift_count", 2) + keys.integer("wkv.head_size"))


def _kda(keys: Keys, widths: Widths) -> int:
    """Queries, keys and values are each convolved."""
    head = keys.integer("kda.head_dim")
    return widths.heads * head * (3 * _history(keys, 4) + head)


def _short_convolution(keys: Keys, widths: Widths) -> int:
    return (keys.integer("shortconv.l_cache") - 1) * widths.hidden


def _four_convolutions(keys: Keys, widths: Widths) -> int:
    """Of keys, of values, and of what attention and the feed-forward part give."""
    channels = 2 * (widths.kv_heads * widths.key + widths.hidden)
    return (keys.integer("shortconv.l_cache", 1) - 1) * channels


def _lightning(_: Keys, widths: Widths) -> int:
    return widths.heads * widths.key**2


def _convolved_attention(keys: Keys, widths: Widths) -> int:
    """Queries and keys are convolved twice, and half of the values come a token late."""
    channels = (widths.heads + widths.kv_heads) * widths.key
    return 2 * _history(keys) * channels + widths.kv_heads * widths.value // 2


_Size = Callable[[Keys, Widths], int]
_BY_ARCHITECTURE: dict[str, _Size] = {
    "inkling2": _four_convolutions,
    "inkling2_loop": _four_convolutions,
    "minimax-01": _lightning,
    "zaya1": _convolved_attention,
}
_BY_KEY: dict[str, _Size] = {
    "wkv.head_size": _rwkv,
    "shortconv.l_cache": _short_convolution,
    "kda.head_dim": _kda,
}


def state_size(architecture: str, keys: Keys, widths: Widths) -> int:
    """0 if the keys describe no state."""
    described = (size for key, size in _BY_KEY.items() if keys.integer(key, 0))
    return (_BY_ARCHITECTURE.get(architecture) or next(described, _mamba))(keys, widths)


def table_history(keys: Keys, widths: Widths) -> int:
    """What a block that reads the n-gram table keeps besides: the input of a convolution over all
    residual streams, whose taps are one n-gram apart."""
    tokens = max(keys.integer("ple.conv_kernel", 0) - 1, 0) * keys.integer("ple.ngram_size", 0)
    return tokens * keys.integer("hyper_connection.count", 0) * widths.hidden


# What each block of a model keeps of a conversation, going by its header.


_OVERLAPPING = 4  # DeepSeek-V4's pools of this many tokens overlap, and have an indexer


@dataclass(frozen=True)
class Kept:
    """Counts of numbers, not of bytes."""

    cell: int = 0  # for each token that the block can attend to
    window: int = 0  # how many tokens those are, or 0 for all
    index: int = 0  # for each token
    pool: int = 0  # for each `ratio` tokens
    ratio: int = 1
    state: int = 0  # for each sequence
    copies: int = 1  # of all the above: one for each time that a token passes through
    apart: bool = False  # whether each sequence has room of its own for all the tokens


def kept_by_block(model: Structure) -> list[Kept]:
    keys, rules = model.parameters, rules_of(model.architecture)
    blocks, layers = block_counts(model)
    if not blocks or rules.forgets(keys):
        return [Kept()] * blocks
    # MTP blocks get a context of their own, and only for drafting, unless there are no others.
    running = blocks if rules.caches_mtp or not layers else layers
    heads = keys.per_layer("attention.head_count", blocks, 0)
    kv_heads = heads
    if "attention.head_count_kv" in keys:
        kv_heads = keys.per_layer("attention.head_count_kv", blocks)
    widths = _widths(keys, heads, kv_heads)
    attends, recurs = _mixers(keys, rules, kv_heads)
    windows = _windows(keys, rules.sliding, blocks, layers)
    owns, indexes = _owners(keys, rules, blocks), _indexes(keys, rules, widths, blocks)
    pools = _pools(keys, widths, blocks) if rules.pooled else {}
    state, history = state_size(model.architecture, keys, widths), table_history(keys, widths)
    readers = keys.integers("ple.layers", []) if history else []

    def of_block(block: int) -> Kept:
        cached = kv_heads[block] * attends[block] * owns[block] + (rules.router and block == 0)
        pool, ratio, unpooled = pools.get(block, (0, 1, 0))
        return Kept(
            cell=cached * _head_width(keys, rules, widths, bool(windows[block])),
            window=windows[block],
            index=indexes[block] * attends[block],
            pool=pool,
            ratio=ratio,
            state=recurs[block] * (state + history * (block in readers)) + unpooled,
            copies=_passes(keys, block),
            apart=rules.pooled,
        )

    return [of_block(block) if block < running else Kept() for block in range(blocks)]


def _widths(keys: Keys, heads: list[int], kv_heads: list[int]) -> Widths:
    hidden, first = keys.integer("embedding_length", 0), next(filter(None, heads), 0)
    usual = hidden // first if first else 0
    key, value = (keys.integer(f"attention.{part}_length", usual) for part in ("key", "value"))
    return Widths(hidden, first, max(kv_heads), key, value)


def _head_width(keys: Keys, rules: Rules, widths: Widths, slides: bool) -> int:
    key, value = widths.key, widths.value
    if slides:
        key = keys.integer("attention.key_length_swa", key)
        value = keys.integer("attention.value_length_swa", value)
    latent = rules.latent and keys.integer("attention.key_length_mla", 0)
    return key if latent or rules.pooled else key + value


def _mixers(keys: Keys, rules: Rules, kv_heads: list[int]) -> tuple[list[bool], list[bool]]:
    """Whether each block attends, and whether it has a recurrent state."""
    blocks, headless = len(kv_heads), [not heads for heads in kv_heads]
    match rules.recurrence:
        case Recurrence.BESIDE:
            return [True] * blocks, [True] * blocks
        case Recurrence.UNMIXED:
            mixes = [not width for width in keys.per_layer("feed_forward_length", blocks, 0)]
            pairs = list(zip(mixes, headless, strict=True))
            return [m and not h for m, h in pairs], [m and h for m, h in pairs]
        case Recurrence.PURE:
            recurs = [True] * blocks
        case Recurrence.HEADLESS:
            recurs = headless
        case Recurrence.SPACED:
            interval = max(keys.integer("full_attention_interval", rules.interval), 1)
            spaced = [(block + 1) % interval != 0 for block in range(blocks)]
            recurs = _flags(keys, "attention.recurrent_layers", spaced)
    return [not each for each in recurs], recurs


def _windows(keys: Keys, sliding: Sliding | None, blocks: int, layers: int) -> list[int]:
    if not sliding or sliding.only_with not in (0, layers):
        return [0] * blocks
    named = max(keys.integer("attention.sliding_window", sliding.default), 0)
    window = named and (sliding.fixed or named)
    key = "attention.sliding_window_pattern"
    if key in keys and keys.metadata[keys.prefix + key].kind is Kind.ARRAY and sliding.period:
        return [window if slides else 0 for slides in keys.per_layer(key, blocks)]
    if not (period := sliding.period and keys.integer(key, sliding.period)):
        return [window] * blocks
    full = 0 if sliding.full_first else period - 1
    return [0 if block % period == full else window for block in range(blocks)]


def _owners(keys: Keys, rules: Rules, blocks: int) -> list[bool]:
    """Whether each block has a cache of its own, and does not read an earlier block's."""
    if rules.indexer and rules.latent and "attention.kv_source_map" in keys:
        sources = keys.per_layer("attention.kv_source_map", blocks)
        return [source == block for block, source in enumerate(sources)]
    shared = keys.integer("attention.shared_kv_layers", 0) if rules.sliding else 0
    return [block < (rules.owners or blocks - shared) for block in range(blocks)]


def _indexes(keys: Keys, rules: Rules, widths: Widths, blocks: int) -> list[int]:
    indexer = rules.indexer
    if not indexer or not (key := keys.integer("attention.indexer.key_length", 0)):
        return [0] * blocks
    width = indexer.vectors * key + indexer.with_value * widths.value
    owns = [indexer.in_block(keys, block) for block in range(blocks)]
    if indexer.listed:
        owns = _flags(keys, "attention.indexer.types", owns)
    return [width * own for own in owns]


def _pools(keys: Keys, widths: Widths, blocks: int) -> dict[int, tuple[int, int, int]]:
    """By block: a pool's width, its tokens, and the state that holds the tokens not yet pooled,
    each with its score. DeepSeek-V4.1 names the few blocks that make pools for the others."""
    ratios = keys.per_layer("attention.compress_ratios", blocks, 0)
    sources = keys.integers("attention.kv_source_layers", [])
    indexed = widths.key + keys.integer("attention.indexer.key_length", 0)

    def of_ratio(ratio: int) -> tuple[int, int, int]:
        if ratio == _OVERLAPPING:  # twice the tokens, each twice as wide
            return indexed, ratio, 2 * (2 * ratio) * (2 * indexed)
        return indexed if sources else widths.key, ratio, 2 * ratio * widths.key

    makers = set(sources or range(blocks))
    return {b: of_ratio(ratio) for b, ratio in enumerate(ratios) if ratio > 0 and b in makers}


def _passes(keys: Keys, block: int) -> int:
    looped = keys.integer("loop.start", 0) <= block < keys.integer("loop.end", 0)
    return max(keys.integer("loop.count" if looped else "num_loops", 1), 1)


def _flags(keys: Keys, key: str, usual: list[bool]) -> list[bool]:
    return list(map(bool, keys.per_layer(key, len(usual)))) if key in keys else usual


_PADDING = 256  # cells
_BATCH = 512  # tokens that are computed at once, for which a window has room besides
_F16, _F32 = 2, 4


def context_bytes(model: Structure, tokens: int, sequences: int = 1) -> list[int]:
    """For each block. Sequences share the tokens, and each has its own windows and states."""
    cells = round_up(tokens, _PADDING)
    return [
        max(sequences * _size(kept, cells, 1) if kept.apart else _size(kept, cells, sequences), 0)
        for kept in kept_by_block(model)
    ]


def _size(kept: Kept, cells: int, sequences: int) -> int:
    visible = cells
    if kept.window:
        visible = min(round_up(sequences * kept.window + _BATCH, _PADDING), cells)
    pools = round_up(-(-cells // kept.ratio), _PADDING)
    cache = visible * kept.cell + cells * kept.index + pools * kept.pool
    return kept.copies * (_F16 * cache + _F32 * sequences * kept.state)


def checkpoint_bytes(model: Structure) -> int:
    """What llama-server saves of a sequence to go back to: its states and its sliding windows."""
    return sum(
        max(kept.copies * (_F16 * kept.window * kept.cell + _F32 * kept.state), 0)
        for kept in kept_by_block(model)
    )
