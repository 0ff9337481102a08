#!/usr/bin/env bash
# Installs ggufkit as users do, and runs the main job from an empty folder.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export XDG_CACHE_HOME=$scratch/cache

check() {
    "${PYTHON:-python3}" -m venv --clear "$scratch/env"
    "$scratch/env/bin/pip" install --quiet "$1"
    local PATH=$scratch/env/bin:$PATH
    cd "$(mktemp -d -p "$scratch")"
    ggufkit synth -o model.gguf --rows-per-head 8000
    ggufkit plan --ram-gib 8 --layout hdd
    ggufkit repack --cluster-ngrams model.gguf
    ggufkit split --ram-gib 32
    ggufkit verify model.gguf model-repack-split-*.gguf
    ggufkit validate . --target llama.cpp
    ggufkit exec . -- sh -c 'grep -q libggufkit-bridge /proc/$$/maps'
    python -c 'import importlib.resources as r; assert r.files("ggufkit").joinpath("py.typed").is_file()'
    echo "$1 works"
}

"${PYTHON:-python3}" -m venv "$scratch/builder"
"$scratch/builder/bin/pip" wheel --quiet --no-deps --wheel-dir "$scratch" "$repository"
check "$scratch"/ggufkit-*.whl
check "git+file://$repository"
