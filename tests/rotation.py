"""A model that can be rotated, and another tool's rotation of it, which shares no ggufkit code."""

import re

import numpy as np

from ggufkit.container.metadata import Kind, Value, text, u32
from tests.helpers import dense_parts, floats, parts_of, write_gguf

KEY = "prism.hadamard."
EMBEDDINGS = "token_embd.weight"
MATRICES = (
    r"output\.weight|blk\.\d+\.(attn_([qkv]|qkv|gate|output)|ssm_out"
    r"|ffn_(gate|up|down|gate_up)(_exps|_shexp)?)\.weight"
)
_DTYPES = {"F16": np.float16, "F32": np.float32}


def llama(path="llama.gguf"):
    """Two F16 blocks, 128 wide, whose activations are correlated and have a few large columns."""
    metadata, tensors = dense_parts(blocks=2, embedding_length=128, feed_forward_length=256)
    random = np.random.default_rng(0)
    for name, (_, shape, _) in tensors.items():
        shape = tuple({32: 128, 64: 256}.get(size, size) for size in shape)
        values = random.normal(0, 0.05, shape[::-1])
        if name == EMBEDDINGS:
            values = 0.2 * values + values[:, :8] @ random.normal(0, 0.5, (8, 128))
        matrix = "F16", shape, values.astype(np.float16).tobytes()
        tensors[name] = matrix if shape[1:] else floats(np.resize([4] + 15 * [0.5], shape) + values)
    return write_gguf(path, metadata, tensors)


def rotated_parts(source, block=32, signs=True, embeddings=False, grouped=False):
    """`write_gguf`'s arguments for a float model with every matrix that can be rotated rotated."""
    metadata, tensors = parts_of(source)
    names = [n for n, t in tensors.items() if re.fullmatch(MATRICES, n) and t[1][0] % block == 0]
    tied = embeddings and "output.weight" not in tensors
    keys = {
        "version": u32(1 + tied),
        "block_size": u32(block),
        "transform": text("normalized-sylvester-walsh-hadamard"),
        "axis": text("input-last-dimension"),
        "sign_mode": text("explicit" if signs else "identity"),
        "weight_names": Value.array(Kind.STRING, names),
        "tied_output": Value.of(Kind.BOOL, tied),
        "gdn_v_grouped": Value.of(Kind.BOOL, grouped),
    }
    if embeddings:
        keys["inverse_weight_names"] = Value.array(Kind.STRING, [EMBEDDINGS])
        names.append(EMBEDDINGS)
    widths = sorted({tensors[name][1][0] for name in names})
    flips = {n: np.random.default_rng(n).choice([1, -1 if signs else 1], n) for n in widths}
    if signs:
        keys["sign_widths"] = Value.array(Kind.I32, widths)
        keys["sign_values"] = Value.array(Kind.I32, np.concatenate([*flips.values()]))
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(block)] for i in range(block)])
    for name in names:
        kind, shape, data = tensors[name]
        rows = np.frombuffer(data, _DTYPES[kind]).reshape(-1, shape[0]).astype(float)
        if grouped and "ssm_out" in name:
            prefix = f"{metadata['general.architecture'].decode()}.ssm."
            heads, groups = (
                metadata[prefix + k].decode() for k in ("time_step_rank", "group_count")
            )
            order = np.argsort(np.arange(heads) % groups, kind="stable")
            rows = rows.reshape(len(rows), heads, -1)[:, order].reshape(rows.shape)
        rows = (rows * flips[shape[0]]).reshape(-1, block) @ hadamard / block**0.5
        tensors[name] = kind, shape, rows.astype(_DTYPES[kind]).tobytes()
    return metadata | {KEY + key: value for key, value in keys.items()}, tensors


def strings(*items):
    return Value.array(Kind.STRING, items)


def integers(*items):
    return Value.array(Kind.I32, items)


# Edits of the keys of `rotated_parts(llama())`, each of which llama.cpp refuses.
_Q = "blk.0.attn_q.weight"
BAD_KEYS = {
    "a later version": {"version": u32(3)},
    "version 2 with plain embeddings": {"version": u32(2), "tied_output": Value.of(Kind.BOOL, 1)},
    "tied embeddings in version 1": {"inverse_weight_names": strings(EMBEDDINGS)},
    "a block of 0": {"block_size": u32(0)},
    "a block of 48": {"block_size": u32(48)},
    "a block wider than a row": {"block_size": u32(256), "sign_mode": text("identity")},
    "a signed block size": {"block_size": Value.of(Kind.I32, 32)},
    "no axis": {"axis": None},
    "another transform": {"transform": text("fourier")},
    "another sign mode": {"sign_mode": text("random")},
    "no signs": {"sign_values": None},
    "too few signs": {"sign_values": integers(*[1] * 383)},
    "a sign of 0": {"sign_values": integers(*[0] * 384)},
    "a width twice": {"sign_widths": integers(128, 128, 128)},
    "a negative width": {"sign_widths": integers(-128, 512)},
    "no signs for a width": {"sign_widths": integers(128), "sign_values": integers(*[1] * 128)},
    "no names": {"weight_names": strings()},
    "a name twice": {"weight_names": strings(_Q, _Q)},
    "a norm": {"weight_names": strings("blk.0.attn_norm.weight")},
    "a missing tensor": {"weight_names": strings("blk.0.ssm_out.weight")},
    "embeddings as a matrix": {"weight_names": strings(EMBEDDINGS)},
    "a matrix as embeddings": {"inverse_weight_names": strings("blk.0.attn_norm.weight")},
}


def prefixed(keys):
    return {KEY + key: value for key, value in keys.items()}
