# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the top of the checkout.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Outside the checkout, so that a second checkout does not download PyTorch again.
cache_dir=$(realpath -m "${LOSSD_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/lossd}")
toolchain=$cache_dir/toolchain
venv=$cache_dir/venv
cuda_dir=$cache_dir/cuda/nvidia/cu13  # Where scripts/setup puts nvcc, if it has to.

export PATH=$venv/bin:$toolchain/bin:$PATH
[[ ! -d $cuda_dir ]] || export CUDACXX=${CUDACXX:-$cuda_dir/bin/nvcc}
export PYTHONPATH=$PWD/client/python
# Packages are installed uncompiled, so each of the tests' processes would compile PyTorch anew.
unset PYTHONDONTWRITEBYTECODE
# Lets checkouts in different folders share one compiler cache.
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1

say() { printf '==> %s\n' "$*" >&2; }

# configure FOLDER [CMAKE_FLAG...]. It starts afresh if other packages built what is there.
configure() {
  local folder=$1
  shift
  if [[ -f $folder/build.ninja ]] && ! cmp -s "$toolchain/pinned" "$folder/pinned"; then
    ninja -C "$folder" -t clean >/dev/null
    set -- --fresh "$@"
  fi
  cmake -S . -B "$folder" -G Ninja --log-level=NOTICE -Wno-unused-cli \
    --toolchain "$PWD/cmake/toolchain.cmake" -DLOSSD_TOOLCHAIN="$toolchain" \
    -DCMAKE_{CXX,CUDA}_COMPILER_LAUNCHER=ccache "$@"
  cp "$toolchain/pinned" "$folder"
}

# compile FOLDER TARGET...
compile() { cmake --build "$1" --parallel "$(nproc)" --target "${@:2}"; }

test_triton() { "$cache_dir/triton/bin/python" -m pytest tests/triton; }
