#!/usr/bin/env bash
# Installs llama.cpp, Spyre and SGLang into .engines/, then runs the tests marked "engines".
# Needs Linux on x86-64, .venv (make test-engines builds it) and micromamba, mamba or conda.
#
#   scripts/test-engines.sh [vllm] [llama-cpp] [spyre] [sglang]     (default: all four)
set -euo pipefail
cd "$(dirname "$0")/.."

PYTHON=$PWD/.venv/bin/python
UV=$PWD/.venv/bin/uv
MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
GGUF=.engines/SmolLM2-135M-Instruct-Q8_0.gguf
TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
# uv reads none of pip's settings by itself.
[ -z "${PIP_INDEX_URL:-}" ] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$PIP_INDEX_URL}

fail() {
  echo "$*" >&2
  exit 1
}

# A finished install keeps a copy of its pins.
is_installed() { cmp -s "requirements/engines/$1.txt" ".engines/$1/pins.txt"; }
mark_installed() { cp "requirements/engines/$1.txt" ".engines/$1/pins.txt"; }

install_venv() {
  is_installed "$1" && return
  local pins=requirements/engines/$1.txt link
  local install=("$UV" pip install --quiet --no-deps --python ".engines/$1/bin/python")
  for link in ${PIP_FIND_LINKS:-}; do install+=(--find-links "$link"); done
  echo "Installing $1 into .engines/$1"
  rm -rf ".engines/$1"
  "$UV" venv --quiet --python "$PYTHON" ".engines/$1"
  local cpu_torch
  if cpu_torch=$(grep '^torch==.*+cpu' "$pins"); then
    "${install[@]}" "$cpu_torch" 2>/dev/null ||
      "${install[@]}" --index "$TORCH_CPU_INDEX" "$cpu_torch"
  fi
  "${install[@]}" --requirement "$pins"
  mark_installed "$1"
}

install_llama_cpp() {
  if ! is_installed llama-cpp; then
    local conda
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
      fail "llama.cpp comes from conda-forge. Install micromamba, mamba or conda first."
    echo "Installing llama.cpp into .engines/llama-cpp"
    rm -rf .engines/llama-cpp
    "$conda" create --yes --quiet --prefix "$PWD/.engines/llama-cpp" \
      --override-channels --channel conda-forge --file requirements/engines/llama-cpp.txt
    mark_installed llama-cpp
  fi
  [ -f "$GGUF" ] || "$PYTHON" scripts/build_gguf.py "$MODEL" "$GGUF"
}

run_tests() { "$PYTHON" -m pytest -m engines -k "$@"; }

# Spyre and SGLang each open a listener on every interface, so they get a network of their own.
run_tests_offline() {
  "$PYTHON" -c "import huggingface_hub as hub
hub.snapshot_download('$MODEL', allow_patterns=['*.json', '*.safetensors', '*.txt'])" || return
  local unshare=(unshare --net)
  [ "$(id -u)" = 0 ] || unshare+=(--map-root-user)
  "${unshare[@]}" true || fail "Testing $1 needs network namespaces (unshare). Run this as root."
  HF_HUB_OFFLINE=1 "${unshare[@]}" "$PYTHON" scripts/with_loopback.py \
    "$PYTHON" -m pytest -m engines -k "on_$1" tests/engines
}

[ -x "$PYTHON" ] || fail "There is no .venv yet. Run make test-engines."
[ $# -gt 0 ] || set -- llama-cpp vllm spyre sglang
mkdir -p .engines

for engine in "$@"; do
  case $engine in
    vllm) ;;
    llama-cpp) install_llama_cpp ;;
    spyre | sglang) install_venv "$engine" ;;
    *) fail "Unknown engine '$engine'. Choose from vllm, llama-cpp, spyre and sglang." ;;
  esac
done

failed=()
for engine in "$@"; do
  case $engine in
    vllm) run_tests "not (on_llama_cpp or on_spyre or on_sglang)" ;;
    llama-cpp) run_tests on_llama_cpp tests/engines ;;
    *) run_tests_offline "$engine" ;;
  esac || failed+=("$engine")
done
[ ${#failed[@]} = 0 ] || fail "Tests failed on: ${failed[*]}"
