"""A repository with awkward names, and the file that llama.cpp's -hf takes for each quant."""

import shutil
from pathlib import Path

from tests.helpers import moe_model, run

PICKS = {
    "Q4_K_M": "m-Q4_K_M.gguf",
    "q4_k_m": "m-Q4_K_M.gguf",
    "F16": "m.f16.gguf",
    "BF16": "m-BF16.gguf",
    "Q6_K": "m-Q6_K.gguf",
    "UD-Q6_K": "m-UD-Q6_K.gguf",
    "Q2_K": "Q2_K.gguf",
    "Q8_0": "Q8_0/m-Q8_0-00001-of-00002.gguf",
}
_DECOYS = ("a-IQ2_K", "a-Q4_K_M_L", "a-imatrix-Q4_K_M", "a-mmproj-F16", "a-mtp-Q6_K")


def publish_names(folder):
    model = moe_model(widths=(1, 1))
    Path(folder, "Q8_0").mkdir(parents=True)
    run("split", model, "--max-size", "50KiB", "-o", f"{folder}/Q8_0/m-Q8_0.gguf")
    assert Path(folder, PICKS["Q8_0"]).exists()
    for name in (*PICKS.values(), *(f"{each}.gguf" for each in _DECOYS)):
        if not Path(folder, name).exists():
            shutil.copy(model, Path(folder, name))
