"""A tiny random model of each architecture that the runner has, with transformers' own logits.

Run it with the interpreter of `oracles.models.torch_python`; `oracles.models.tiny` does.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from fixtures.make_fixture import HERE, new_model, train_tokenizer

SIZES = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
         "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
         "eos_token_id": 0, "bos_token_id": 0}  # fmt: skip
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 32}
HYBRID = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
MULTI_AXIS = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [3, 3, 2],
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
    }
}
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
MODELS = {  # name: the configuration's class and its settings
    "llama": ("Llama", {"rope_parameters": LLAMA3}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {"head_dim": 32, "rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "qwen3moe": ("Qwen3Moe", EXPERTS | {"head_dim": 16}),
    "granitemoe": ("GraniteMoe", {"num_local_experts": 6, "num_experts_per_tok": 2,
                                  "embedding_multiplier": 3.0, "residual_multiplier": 0.4,
                                  "attention_multiplier": 0.2, "logits_scaling": 2.0}),
    "qwen3next": ("Qwen3Next", HYBRID | SHARED),
    "qwen35": ("Qwen3_5Text", HYBRID | MULTI_AXIS),
    "qwen35moe": ("Qwen3_5MoeText", HYBRID | SHARED | MULTI_AXIS),
}  # fmt: skip


def build(name):
    if name == "qwen4exp":
        return new_model()
    kind, settings = MODELS[name]
    config = getattr(transformers, f"{kind}Config")(**SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    tokenizer = train_tokenizer([(HERE / "calibration.txt").read_text()])
    tokens = torch.randint(2048, (300,))
    tokens[[40, 41, 200]] = 0
    for name in (*MODELS, "qwen4exp"):
        model = build(name).eval()
        for parameter in model.parameters():  # norms, biases and kernels start too tame to test
            parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.05)
        with tempfile.TemporaryDirectory() as checkpoint:
            model.save_pretrained(checkpoint)
            tokenizer.save_pretrained(checkpoint)
            options = ["--no-mtp"] if hasattr(model.config, "linear_key_head_dim") else []
            command = [sys.executable, "-m", "oracles.convert", checkpoint, "--outtype", "f32"]
            subprocess.run([*command, *options, "--outfile", folder / f"{name}.gguf"], check=True)
        np.savez(folder / f"{name}.npz", tokens=tokens, logits=model(tokens[None]).logits[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
