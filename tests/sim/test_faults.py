"""The simulator can fail: each fault in a small kernel is found, whatever the timing."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from tests.cases import normal
from tests.sim import backend

PLACE = r"the faulty kernel: .*block 0, warp [4-7], lane \d+: "
ANY_WARP = r"the faulty kernel: .*block 0, warp \d, lane \d+: "

# In the order of Fault in faulty_kernels.cu, after kNone. Where no report is expected, the fault
# is one that the hardware would run, and shows in the result.
FAULTS = {
    "no wait for a copy": ANY_WARP + "race .*wait.* is missing",
    "no wait for a product": PLACE + "the accumulator of an unfinished wgmma was read",
    "buffer released early": ANY_WARP + "race .*released early",
    "wrong swizzle in a descriptor": PLACE + "wrong swizzle: .* 64 bytes what TMA wrote with 128",
    "wrong swizzle in a store": None,
    "too few bytes expected": "the faulty kernel: .*wrong byte count in block 0",
    "too many bytes expected": "deadlock in block 0.*warp 4 waits .*8192 bytes: wrong byte count",
    "store past the end": PLACE + "a write of 16 bytes is out of bounds, at byte 8192 of out",
    "plain store past the end": PLACE + "a write of 2 bytes is out of bounds, at byte 8192 of out",
    "store past shared memory": PLACE + "stmatrix .* is out of bounds",
    "no proxy fence": PLACE + "wgmma reads .* without a proxy fence",
    "no proxy fence after loads": ANY_WARP + ".* overwrites .* loaded, without a proxy fence",
    "no barrier": PLACE + "race .* by warp [4-7]",
    "divergence": PLACE + "the warp has diverged",
    "unwritten shared memory": None,
}


def run(fault_number, seed):
    backend.configure(seed, copies_land_late=seed % 2 == 0)
    a, b = (normal(operand, (4, 64, 64), "bfloat16") for operand in range(2))
    # Slack after the output keeps the inputs from being the buffers nearest to an overrun.
    out = np.zeros((2, 64, 64), jnp.bfloat16)
    pointers = (x.ctypes.data for x in (a, b, out))
    report = backend.library().run_faulty_kernel(fault_number, *pointers).decode()
    expected = np.einsum("smk,snk->mn", a.astype(np.float64), b.astype(np.float64))
    return report, np.linalg.norm(out[0].astype(np.float64) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(8))
def test_the_sound_kernel_is_right(seed):
    report, error = run(0, seed)
    assert report == ""
    assert error < 2**-8


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_found(fault):
    for seed in range(8):
        report, error = run(1 + list(FAULTS).index(fault), seed)
        if FAULTS[fault] is None:
            assert report == ""
            assert not error < 0.5
        else:
            assert re.search(FAULTS[fault], report, re.DOTALL), report


# In the order of Fault in faulty_cluster.cu.
CLUSTER_FAULTS = {
    "none": "$^",
    "no barrier of the cluster": "of block 1 is not initialised, or its use is not ordered",
    "no wait for a release": "race .*an asynchronous store is not ordered",
    "early exit": "an arrival reaches block 0, which has exited",
}


@pytest.mark.parametrize("fault", CLUSTER_FAULTS)
def test_fault_in_a_cluster_is_found(fault):
    for seed in range(8):
        backend.configure(seed, copies_land_late=seed % 2 == 0)
        out = np.zeros(2, np.int32)
        report = backend.library().run_faulty_cluster(
            list(CLUSTER_FAULTS).index(fault), out.ctypes.data
        )
        assert re.search(CLUSTER_FAULTS[fault], report.decode()), report
        assert report or out.tolist() == [1, 2]


UNORDERED = "race at column .* of tensor memory: tcgen05.{} is not ordered with a {} by {}"

# In the order of Fault in faulty_tensor_memory.cu.
TENSOR_MEMORY_FAULTS = {
    "none": "$^",
    "no wait for a store": UNORDERED.format("mma", "write", "warp"),
    "no fence before a barrier": UNORDERED.format("mma", "write", "warp"),
    "no fence after a barrier": UNORDERED.format("mma", "write", "warp"),
    "no proxy fence": "tcgen05.mma reads .* without a proxy fence",
    "no wait for a product": UNORDERED.format("ld", "write", ".*tensor cores"),
    "no wait for a load": "unfinished",
    "the lanes of another warp": "is for lane 0, which this warp does not own",
    "past the allocation": "out of bounds, at column 33 of 64",
    "freed early": UNORDERED.format("dealloc", "read", "warp"),
    "never freed": "exits without freeing tensor memory",
}


@pytest.mark.parametrize("fault", TENSOR_MEMORY_FAULTS)
def test_fault_in_tensor_memory_is_found(fault):
    for seed in range(8):
        backend.configure(seed, copies_land_late=seed % 2 == 0, compute_capability=100)
        out = np.zeros((128, 2), jnp.bfloat16)
        report = backend.library().run_faulty_tensor_memory(
            list(TENSOR_MEMORY_FAULTS).index(fault), out.ctypes.data
        )
        assert re.search(TENSOR_MEMORY_FAULTS[fault], report.decode()), report
        assert report or (out == 64 * np.arange(128)[:, None]).all()
