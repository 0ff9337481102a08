"""Random changes to a model's keys, tensors and vocabulary, harmful and harmless.

None of them knows the rules of `validate`. Each changes a `Mutant` in place and returns words for
what it did, or None if it does not apply to this model.
"""

import math
import random
import re
from dataclasses import dataclass

import numpy as np

from ggufkit.container.metadata import INTEGER_KINDS, Kind, Value, text, u32
from ggufkit.container.types import TYPES
from ggufkit.quant import codec
from oracles import llama_cpp

TOKENS, TOKEN_TYPES, MERGES = (f"tokenizer.ggml.{n}" for n in ("tokens", "token_type", "merges"))
_MORE_KEYS = {
    "attention.causal": True, "attention.sliding_window": 16, "attention.key_length": 32,
    "attention.value_length": 16, "expert_count": 4, "expert_used_count": 1, "vocab_size": 2048,
    "expert_group_count": 2, "expert_shared_count": 1, "expert_weights_scale": 1.5,
    "leading_dense_block_count": 1, "nextn_predict_layers": 1, "full_attention_interval": 2,
    "rope.dimension_count": 8, "rope.freq_base": 5e5, "rope.scaling.factor": 2.0,
    "rope.scaling.type": "yarn", "rope.scaling.finetuned": True, "logit_scale": 0.5,
    "final_logit_softcapping": 30.0, "description": "text", "novelty": 3,
}  # fmt: skip
_WORDS = {
    "tokenizer.ggml.pre": ("default", "llama-bpe", "qwen2", "gpt-4o", "", "qwen9", "llama_bpe"),
    "tokenizer.ggml.model": ("gpt2", "llama", "bpe", "sentencepiece"),
    "general.name": ("Renamed", "", "Phi-3 merge"),
    "{}.rope.scaling.type": ("none", "linear", "yarn", "longrope", "dynamic", "llama3"),
}


@dataclass
class Mutant:
    """`tensors` maps names to (type name, shape, bytes). `others` are whole models, likewise."""

    keys: dict
    tensors: dict
    others: list
    chance: random.Random

    @property
    def architecture(self):
        return self.keys["general.architecture"].decode()

    def key(self, test=lambda value: True):
        fitting = [key for key, value in self.keys.items() if test(value)]
        return self.chance.choice(fitting)

    def tensor(self):
        return self.chance.choice(list(self.tensors))

    def fill(self, name, shape, kind="F32"):
        values = np.random.default_rng(0).uniform(0.01, 0.1, math.prod(shape))
        if kind == "I32":
            data = values.astype(np.int32)
        else:
            data = codec.encode(TYPES[kind], values.astype(np.float32).reshape(-1, shape[0]))
        self.tensors[name] = kind, tuple(shape), data.tobytes()

    def edit(self, key, change):
        self.keys[key] = Value.array(self.keys[key].item_kind, change(self.keys[key].decode()))


def _value_of(item):
    kinds = {bool: Kind.BOOL, int: Kind.U32, float: Kind.F32, str: Kind.STRING}
    return Value.of(kinds[type(item)], item)


def _near(chance, number):
    return max(chance.choice((0, 1, number - 1, number + 1, number // 2, number * 2)), 0)


def _is_number(value):
    return value.kind not in (Kind.ARRAY, Kind.STRING)


# Keys


def drop_key(m):
    del m.keys[key := m.key()]
    return f"drop {key}"


def change_number(m):
    old = m.keys[key := m.key(_is_number)]
    if old.kind in INTEGER_KINDS:
        new = min(_near(m.chance, old.decode()), 2**31 - 1)
    else:
        new = (
            not old.decode() if old.kind is Kind.BOOL else old.decode() * m.chance.choice((0.5, 3))
        )
    m.keys[key] = Value.of(old.kind, new)
    return f"{key} from {old.decode()} to {new}"


def change_word(m):
    key, words = m.chance.choice(list(_WORDS.items()))
    m.keys[key := key.format(m.architecture)] = text(word := m.chance.choice(words))
    return f"{key} to {word!r}"


def retype_key(m):
    old = m.keys[key := m.key()]
    kind = m.chance.choice((Kind.U32, Kind.I32, Kind.U64, Kind.F32, Kind.F64, Kind.STRING))
    items = old.decode() if old.kind is Kind.ARRAY else [old.decode()]
    if kind is Kind.STRING:
        items = list(map(str, items))
    elif old.item_kind is Kind.STRING:
        items = [1] * len(items)
    elif kind in INTEGER_KINDS:
        items = [int(item) % 2**31 for item in items]
    m.keys[key] = Value.array(kind, items) if old.kind is Kind.ARRAY else Value.of(kind, items[0])
    return f"{key} as {m.keys[key].type_name}"


def repeat_for_blocks(m):
    blocks = len({name.split(".")[1] for name in m.tensors if name.startswith("blk.")})
    old, count = m.keys[key := m.key(_is_number)], blocks + m.chance.choice((0, 0, 0, -1, 1))
    m.keys[key] = Value.array(old.kind, [old.decode()] * count)
    return f"{key} {count} times, for {blocks} blocks"


def resize_array(m):
    key, longer = m.key(lambda value: value.kind is Kind.ARRAY), m.chance.random() < 0.5
    m.edit(key, lambda items: items + items[-1:] if longer else items[:-1])
    return f"{key} one {'longer' if longer else 'shorter'}"


def change_item(m):
    items = m.keys[key := m.key(lambda value: value.kind is Kind.ARRAY)].decode()
    if not items or m.keys[key].item_kind not in INTEGER_KINDS:
        return None
    at = m.chance.randrange(len(items))
    items[at] = _near(m.chance, items[at])
    m.edit(key, lambda _: items)
    return f"{key}[{at}] to {items[at]}"


def add_key(m):
    name, item = m.chance.choice(list(_MORE_KEYS.items()))
    m.keys[f"{m.architecture}.{name}"] = _value_of(item)
    return f"set {name} to {item}"


def rename_architecture(m):
    known = [keys["general.architecture"].decode() for keys, _ in m.others]
    old, new = m.architecture, m.chance.choice([*known, *["qwen9", "Llama"] * 3])
    m.keys = {re.sub(f"^{old}\\.", f"{new}.", key): value for key, value in m.keys.items()}
    m.keys["general.architecture"] = text(new)
    return f"call it {new}"


# Tensors


def drop_tensor(m):
    del m.tensors[name := m.tensor()]
    return f"drop {name}"


def borrow_tensor(m):
    name, tensor = m.chance.choice(list(m.chance.choice(m.others)[1].items()))
    m.tensors[name] = tensor
    return f"take {name} {tensor[1]} from another model"


def add_companion(m):
    shape = m.tensors[name := m.tensor()][1]
    ending, shape = m.chance.choice((("bias", shape[1:] or shape), ("scale", shape[2:] or (1,))))
    m.fill(name := f"{name.removesuffix('.weight')}.{ending}", shape)
    return f"add {name} {shape}"


def copy_tensor(m):
    name = m.tensor()
    new = m.chance.choice((f"v.{name}", re.sub(r"\d+", "9", name), name.replace("_", ".", 1)))
    m.tensors[new] = m.tensors[name]
    return f"copy {name} to {new}"


def reshape_tensor(m):
    old = m.tensors[name := m.tensor()][1]
    resized, axis = list(old), m.chance.randrange(len(old))
    resized[axis] = max(_near(m.chance, old[axis]), 1)
    new = m.chance.choice((tuple(resized), old[::-1], (*old, 1)[:4], (math.prod(old),)))
    m.fill(name, new)
    return f"{name} from {old} to {new}"


def retype_tensor(m):
    shape = m.tensors[name := m.tensor()][1]
    kind = m.chance.choice(("F16", "F16", "BF16", "Q8_0", "Q8_0", "Q4_0", "I32"))
    if not TYPES[kind].fits(shape[0]):
        return None
    m.fill(name, shape, kind)
    return f"{name} as {kind}"


def zero_tensor(m):
    kind, shape, data = m.tensors[name := m.tensor()]
    if not shape[1:]:
        return None
    m.tensors[name] = kind, shape, bytes(len(data))
    return f"zero {name}"


def shuffle_tensors(m):
    m.tensors = dict(m.chance.sample(list(m.tensors.items()), len(m.tensors)))
    return "shuffle the tensors"


def drop_last_block(m):
    last = max(int(name.split(".")[1]) for name in m.tensors if name.startswith("blk."))
    m.tensors = {n: each for n, each in m.tensors.items() if not n.startswith(f"blk.{last}.")}
    if counted := m.chance.random() < 0.7:
        m.keys[f"{m.architecture}.block_count"] = u32(last)
    return f"drop block {last}{', and count it out' * counted}"


def join_attention(m):
    prefix = f"blk.{m.chance.randrange(4)}."
    names = [f"{prefix}attn_{part}.weight" for part in "qkv"]
    if not all(name in m.tensors for name in names):
        return None
    shapes = [m.tensors.pop(name)[1] for name in names]
    m.fill(f"{prefix}attn_qkv.weight", (shapes[0][0], sum(math.prod(s[1:]) for s in shapes)))
    return f"join {prefix}attn_q, k and v"


# The vocabulary


def resize_vocabulary(m):
    count, everywhere = m.keys[TOKENS].count, m.chance.random() < 0.6
    m.edit(TOKENS, lambda tokens: [*tokens, "<|added|>"])
    for key in (TOKEN_TYPES, "tokenizer.ggml.scores", f"{m.architecture}.engram.token_map"):
        if key in m.keys:
            m.edit(key, lambda items: items + items[-1:])
    for name in ("token_embd.weight", "output.weight") * everywhere:
        if name in m.tensors:
            m.fill(name, (m.tensors[name][1][0], count + 1))
    return f"add a token{', with its embeddings' * everywhere}"


def change_token(m):
    tokens = m.keys[TOKENS].decode()
    at = m.chance.randrange(len(tokens))
    tokens[at] = m.chance.choice(("", "<|new|>", "\udcff\udcfe", m.chance.choice(tokens)))
    m.edit(TOKENS, lambda _: tokens)
    return f"token {at} to {tokens[at]!r}"


def change_merges(m):
    if MERGES not in m.keys:
        return None
    how, change = m.chance.choice([
        ("halve", lambda merges: merges[: len(merges) // 2]),
        ("empty", lambda merges: []),
        ("unspace", lambda merges: [merge.replace(" ", "") for merge in merges]),
        ("drop", None),
    ])  # fmt: skip
    m.edit(MERGES, change) if change else m.keys.pop(MERGES)
    return f"{how} the merges"


def change_special_token(m):
    key = f"tokenizer.ggml.{m.chance.choice(('bos', 'eos', 'eot', 'padding'))}_token_id"
    m.keys[key] = u32(token := m.chance.choice((5, 300, 100_000)))
    return f"{key} to {token}"


def set_template(m):
    path = m.chance.choice(sorted((llama_cpp.source() / "models" / "templates").glob("*.jinja")))
    source, cut = path.read_text(), ""
    if m.chance.random() < 0.6:
        at = m.chance.randrange(len(source))
        source, cut = source[:at] + source[at + 3 :], f", less 3 characters at {at}"
    m.keys["tokenizer.chat_template"] = text(source)
    return f"the template {path.stem}{cut}"


WEIGHTS = {
    drop_key: 12, change_number: 12, change_word: 5, retype_key: 6, repeat_for_blocks: 3,
    resize_array: 3, change_item: 3, add_key: 6, rename_architecture: 3,
    drop_tensor: 7, borrow_tensor: 4, add_companion: 4, copy_tensor: 2, reshape_tensor: 5,
    retype_tensor: 5, zero_tensor: 1, shuffle_tensors: 1, drop_last_block: 2, join_attention: 2,
    resize_vocabulary: 3, change_token: 3, change_merges: 3, change_special_token: 2,
    set_template: 5,
}  # fmt: skip


def mutate(mutant):
    """One change, or for one mutant in five two. Returns their words."""
    done, wanted = [], 1 + (mutant.chance.random() < 0.2)
    while len(done) < wanted and _is_whole(mutant):
        (change,) = mutant.chance.choices(list(WEIGHTS), list(WEIGHTS.values()))
        before = dict(mutant.keys), list(mutant.tensors.items())
        if (words := change(mutant)) and before != (mutant.keys, list(mutant.tensors.items())):
            done.append(words)
    return "; ".join(done)


def _is_whole(mutant):
    """Whether it still has what the changes read."""
    needed = ("general.architecture", TOKENS)
    return all(key in mutant.keys and mutant.keys[key].item_kind is Kind.STRING for key in needed)
