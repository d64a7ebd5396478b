#!/usr/bin/env bash
# Checks the CPU kernels of an aarch64 wheel on another processor. It needs micromamba, and from
# Debian qemu-user and libc6-arm64-cross.
set -euo pipefail
if (($# != 1)); then
  echo "usage: $0 WHEEL" >&2
  exit 2
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
micromamba create -qy -p "$work/python" --platform linux-aarch64 -c conda-forge python=3.12 libstdcxx
"${PYTHON:-python3}" -m pip install -q --target "$work/python/lib/python3.12/site-packages" \
  --python-version 3.12 --only-binary :all: --platform=manylinux_2_{17,26,27,28}_aarch64 \
  --platform manylinux2014_aarch64 "$1" pytest jax==0.10.2 # 0.12 crashes in Debian 12's QEMU

# Without the package's sources, but for the one that tools/nvrtc.py reads.
(cd "$(dirname "$0")/.." && cp -r --parents tests tools pyproject.toml jax_attn/_backends/nvrtc.py "$work")
cd "$work"
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu LD_LIBRARY_PATH=$work/python/lib SAMPLE_SEED=0
qemu-aarch64 -cpu neoverse-n1 python/bin/python -m pytest tests/cpu -k "not share_no_function"
