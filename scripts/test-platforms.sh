#!/usr/bin/env bash
# Installs other Pythons and the bucket emulators into .engines/, then runs the tests that stand in
# for GPUs, buckets and clusters. Needs Linux on x86-64, network namespaces, iproute2, .venv (make
# test-platforms builds it) and micromamba, mamba or conda.
#
#   scripts/test-platforms.sh [contract] [buckets] [clusters] [scaling] [3.12] [3.13]   (default: all)
set -euo pipefail
cd "$(dirname "$0")/.."

. scripts/venvs.sh
# uv compiles nothing, and each of the tests' processes would compile Beam afresh.
unset PYTHONDONTWRITEBYTECODE

# Those that need neither vLLM nor a cluster, and end soon.
QUICK_TESTS=(
  tests/beam/test_drop_in.py tests/steps/test_released_checkpoints.py tests/tasks/test_requests.py
  tests/beam/test_generate.py tests/beam/test_ml.py tests/io/test_write_rows.py
)

install_python() {
  is_installed "python$1" platforms && return
  echo "Installing Python $1 into .engines/python$1"
  rm -rf ".engines/python$1"
  conda_create "python$1" "python=$1"
  pip_install --python ".engines/python$1/bin/python" -r requirements/engines/platforms.txt
  mark_installed "python$1" platforms
}

[ $# -gt 0 ] || set -- contract buckets clusters scaling 3.12 3.13

for part in "$@"; do
  case $part in
    contract | clusters | scaling) ;;
    buckets) install_python 3.12 ;;
    3.12 | 3.13) install_python "$part" ;;
    *) fail "Unknown part '$part'. Choose from contract, buckets, clusters, scaling, 3.12 and 3.13." ;;
  esac
done

failed=()
for part in "$@"; do
  case $part in
    contract) bash scripts/test-engines.sh contract ;;
    buckets) offline .engines/python3.12/bin/python -m pytest -m platforms tests/cli/test_buckets.py ;;
    clusters) offline "$PYTHON" -m pytest -m platforms -rP tests/clusters tests/server/test_gpus.py ;;
    scaling) offline "$PYTHON" -m benchmarks.two_machines ;;
    *) offline ".engines/python$part/bin/python" -m pytest "${QUICK_TESTS[@]}" ;;
  esac || failed+=("$part")
done
[ ${#failed[@]} = 0 ] || fail "Tests failed on: ${failed[*]}"
