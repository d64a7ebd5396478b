"""Name the device and its kernels, and compare them with the reference."""

import argparse
import dataclasses
import functools

import jax

import jax_attn
from jax_attn._backends import BACKENDS, KERNEL_DTYPES, Backend, Sizes
from jax_attn._cli import accuracy
from jax_attn._cli.workloads import Workload

_WORKLOADS = (
    Workload("dense", 2, 384, 4, 4, 64),
    Workload("causal, grouped", 2, 515, 8, 2, 128, causal=True),
    Workload("window, multi-query", 1, 700, 4, 1, 256, window=(130, 20)),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def local_backend() -> Backend | None:
    device = jax.local_devices()[0]
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return BACKENDS.get("cuda" if is_cuda else device.platform)


def run(_: argparse.Namespace) -> int:
    print(f"jax_attn {jax_attn.__version__}, JAX {jax.__version__}")
    print(f"device:  {jax.local_devices()[0].device_kind}")
    backend = local_backend()
    if backend is None:
        print("kernels: none for this platform; every call takes plain JAX")
        return 1

    sizes = Sizes(1, 1, 1, 1, 1, 64, 64)
    try:
        refusals = {dtype.dtype.name: backend.refusal(dtype, sizes) for dtype in KERNEL_DTYPES}
    except ValueError as error:
        print(f"kernels: {error}")
        return 1
    served = [dtype for dtype, reason in refusals.items() if reason is None]
    print(f"kernels: {backend.describe() if served else 'none'}")
    for dtype, reason in refusals.items():
        if reason:
            print(f"{dtype} takes plain JAX, because {reason}")
    if not served:
        return 1

    print(f"\n{'relative error':42}{'out':>9}{'dq':>9}{'dk':>9}{'dv':>9}")
    passed = [_compare(dataclasses.replace(w, dtype=dtype)) for dtype in served for w in _WORKLOADS]
    print(f"\n{sum(passed)} of {len(passed)} checks passed")
    return 0 if all(passed) else 1


def _compare(workload: Workload) -> bool:
    inputs = workload.draw()
    attention = functools.partial(
        jax_attn.dot_product_attention, implementation="fused", **workload.options
    )
    results = jax.jit(functools.partial(accuracy.training_step, attention))(*inputs)
    # The reference compiles in a moment on the CPU, and owes nothing to the device under test.
    on_host = jax.device_get(inputs)
    with jax.default_device(_reference_device()):
        expected = accuracy.expected_sample(workload, *on_host)
    samples = [accuracy.sample(array, workload) for array in jax.device_get(results)]
    errors = accuracy.relative_errors(samples, expected)
    passed = max(errors) <= accuracy.LARGEST_ERROR[workload.dtype]
    label = f"{workload.dtype}, head {workload.head_size}, {workload.name}"
    columns = "".join(f"{error:9.1e}" for error in errors)
    print(f"{label:42}{columns}  {'ok' if passed else 'WRONG'}", flush=True)
    return passed


def _reference_device() -> object:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return jax.local_devices()[0]
