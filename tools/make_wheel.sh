#!/usr/bin/env bash
# Builds a manylinux wheel, or the source archive, into dist/. PYTHON names the interpreter.
# MACHINE=aarch64 compiles for Arm on another processor, and needs Python 3.12 or later.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly kind=${1:-} work=$PWD/build/release most_bytes=60000000
if [[ ! $kind =~ ^(cpu|cuda|rocm|all|sdist)$ ]]; then
  echo "usage: $0 cpu|cuda|rocm|all|sdist" >&2
  exit 2
fi

"${PYTHON:-python3}" -m venv --clear "$work/tools"
PATH=$work/tools/bin:$PATH
pip install -q build wheel auditwheel patchelf
if [[ $kind == sdist ]]; then
  exec python -m build --sdist
fi

readonly machine=${MACHINE:-$(uname -m)}
if [[ $machine != "$(uname -m)" ]]; then
  export CMAKE_ARGS="-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=$machine"
fi

# A wheel needs the glibc that its compiler links to, or a later one. This one's is 2.28.
if [[ -z ${CXX:-} ]] && command -v micromamba >/dev/null; then
  CXX=$work/gcc-$machine/bin/$machine-conda-linux-gnu-g++
  packages=(gxx=12 sysroot_linux-64=2.28)
  [[ $machine == x86_64 ]] || packages=("gxx_impl_linux-$machine=14" "sysroot_linux-$machine=2.28")
  [[ -x $CXX ]] || micromamba create -qy -p "$work/gcc-$machine" -c conda-forge "${packages[@]}"
fi
export CXX=${CXX:-$machine-linux-gnu-g++}
# A private copy of the C++ runtime, as that of an old system is too old.
export LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL ${LDFLAGS:-}"
export JAX_ATTN_PLATFORM=$kind JAX_ATTN_ARCHS=${JAX_ATTN_ARCHS:-all} JAX_ATTN_CUDA=${JAX_ATTN_CUDA:-12}

rm -rf "$work/plain" "$work/repaired"
python -m build --wheel --outdir "$work/plain"
# Tagged afterwards, as _PYTHON_HOST_PLATFORM would also make pip fetch the build's tools for Arm.
python -m wheel tags --remove --platform-tag "linux_$machine" "$work"/plain/*.whl
auditwheel repair --wheel-dir "$work/repaired" "$work"/plain/*.whl

wheel=$(echo "$work"/repaired/*.whl)
if (($(stat -c %s "$wheel") > most_bytes)); then
  echo "$wheel is larger than $most_bytes bytes" >&2
  exit 1
fi
if [[ $kind == cuda || $kind == all ]]; then
  pip install -q nvidia-cuda-{cuobjdump,nvdisasm}==13.5.76
  python -m zipfile -e "$wheel" "$work/plain/unpacked"
  python tools/machine_code.py "$work"/plain/unpacked/jax_attn/_images/*/*.cubin
fi
mkdir -p dist
cp -v "$wheel" dist/
