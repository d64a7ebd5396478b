"""The interpreter on machine code that others wrote: the forward kernels of AMD's AITER.

These tests download its wheel, 40 MB, into build/. They are skipped if they cannot.
"""

import struct
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

from tests import downloads, oracle
from tests.cases import Case
from tests.rocm.code_objects import instructions
from tests.sim.cdna import backend as interpreter

RELEASE = "amd-aiter==0.1.7.post2.dev18"
VALUE_SIZE = 128

# It is written by hand, and in these places leaves fewer wait states than LLVM does.
WAIVED_HAZARDS = {
    "gfx942": "M0 of a copy to LDS, matrix result, overwritten matrix result, "
    "scalar from a vector instruction",
    "gfx950": "M0 of a copy to LDS, lane swap, scalar from a vector instruction",
}


class Kernel(NamedTuple):
    architecture: str
    head_size: int = 128
    rounding: str = "rtne"
    is_causal: bool = False

    def __str__(self):
        return f"{self.architecture}-{self.stem}"

    @property
    def stem(self):
        heads = "hd192_" * (self.head_size == 192) + "hd128"
        rounding = f"_{self.rounding}" * (self.architecture == "gfx942")
        return f"fwd_{heads}_bf16{'_causal' * self.is_causal}{rounding}"

    @property
    def symbol(self):
        return f"_ZN5aiter{len('fmha_' + self.stem)}fmha_{self.stem}E"

    @property
    def block_rows(self):
        return 256 if self.head_size == 128 else 128

    def image(self):
        if downloads.wheel(RELEASE) is None:
            pytest.skip(f"cannot download {RELEASE}")
        folder = f"{self.architecture}/fmha_v3_fwd{'/MI300' * (self.architecture == 'gfx942')}"
        return downloads.wheel(RELEASE).read(f"aiter_meta/hsa/{folder}/{self.stem}.co")

    def case(self, queries, keys):
        options = {"is_causal": self.is_causal, "rounding": self.rounding}
        return Case.draw(1, queries, keys, 1, 1, self.head_size, VALUE_SIZE, **options)

    def arguments(self, case, out, lse):
        """For one head of one sequence."""
        queries, keys = case.query.shape[1], case.key.shape[1]
        key_bytes, value_bytes = 2 * self.head_size, 2 * VALUE_SIZE
        integers = {96: queries, 272: keys, 128: self.block_rows * key_bytes, 464: 4 * queries}
        integers |= {176: 1, 320: 1, 288: self.head_size, 304: VALUE_SIZE}
        integers[240] = 3 if self.is_causal else 5
        for offsets, row_bytes, rows in (
            ((112, 144, 160), key_bytes, queries),
            ((192, 208, 224), key_bytes, keys),
            ((336, 352, 368), value_bytes, keys),
            ((384, 400, 416), value_bytes, queries),
        ):
            integers |= zip(offsets, (row_bytes, rows * row_bytes, rows * row_bytes), strict=True)
        arguments = bytearray(512)
        for place, array in enumerate((out, *case.inputs, lse)):
            struct.pack_into("P", arguments, 16 * place, array.ctypes.data)
        struct.pack_into("f", arguments, 80, case.scale)
        for offset, value in integers.items():
            struct.pack_into("I", arguments, offset, value)
        return arguments

    def run(self, case, omitted=(), **settings):
        out, lse = np.full_like(case.d_out, np.nan), np.full(case.query.shape[:3], np.nan, "f4")
        blocks = case.query.shape[1] // self.block_rows // (1 + self.is_causal)
        image, waived = self.image(), WAIVED_HAZARDS[self.architecture]
        # In a few places these rely on how long a load takes, where LLVM has a barrier or a wait.
        if self.architecture == "gfx950" and (self.is_causal or self.head_size == 192):
            waived += ", LDS race" + ", missing s_waitcnt" * (self.head_size == 192)
        interpreter.configure(architecture=self.architecture, waived_hazards=waived, **settings)
        for address in omitted:
            interpreter.library().omit(self.symbol.encode(), address)
        arguments, arrays = self.arguments(case, out, lse), (out, lse, *case.inputs)
        interpreter.launch(image, self.symbol, blocks, 2 * self.block_rows, arguments, arrays)
        return out


KERNELS = [
    *(Kernel("gfx942", rounding=mode) for mode in ("rtne", "rtna", "rtz")),
    *(Kernel("gfx950", size) for size in (128, 192)),
]


@pytest.mark.parametrize(
    "kernel", [*KERNELS, *(x._replace(is_causal=True) for x in KERNELS)], ids=str
)
def test_simulated_aiter_gives_the_right_answer(kernel):
    case = kernel.case(512, 512)
    expected = oracle.attention(*case.inputs, None, None, case.rules)[0].out
    error = np.linalg.norm(kernel.run(case).astype(np.float64) - expected) / np.linalg.norm(
        expected
    )
    print(f"relative error {error:.1e}")
    assert error < (8e-3 if kernel.rounding == "rtz" else float(jnp.finfo(jnp.bfloat16).eps) / 3)


@pytest.mark.parametrize("architecture", interpreter.ARCHITECTURES)
@pytest.mark.parametrize(
    ("omitted", "report"),
    [
        ("s_barrier", "LDS race"),
        ("s_waitcnt vmcnt", "may be writing it|missing s_waitcnt"),
        ("s_waitcnt lgkmcnt", "missing s_waitcnt"),
        ("s_nop", "hazard"),
    ],
)
def test_simulated_fault_that_is_planted_in_aiter(architecture, omitted, report):
    kernel = Kernel(architecture)
    listing = instructions(kernel.image(), kernel.symbol)
    addresses = [at for at, text in listing.items() if text.startswith(omitted)]
    with pytest.raises(RuntimeError, match=report):
        kernel.run(kernel.case(256, 256), addresses)


def main_loop(counts_with):
    """What 256 more keys add, for each wave and 2^20 FLOP of matrix instructions."""
    fewer, more = counts_with(512), counts_with(768)
    flop = more.pop("matrix_flop") - fewer["matrix_flop"]
    return {name: (more[name] - fewer[name]) / flop * 2**20 for name in more}


# docs/amd.md has the counts.
HAS_MORE = pytest.mark.xfail(strict=True, reason="our scalar instructions outnumber AITER's")


@pytest.mark.parametrize(
    "kernel",
    [pytest.param(x, marks=[HAS_MORE] if x.head_size == 192 else []) for x in KERNELS],
    ids=str,
)
def test_simulated_main_loop_has_no_more_other_instructions_than_aiters(kernel):
    def ours(keys):
        settings = {"architecture": kernel.architecture, "compute_units": 1}
        with interpreter.interpreted_gpu(counts_conflicts=True, **settings):
            kernel.case(384 if kernel.head_size == 128 else 256, keys).run_forward()
        return interpreter.counts()

    def aiters(keys):
        kernel.run(kernel.case(256, keys), counts_conflicts=True)
        return interpreter.counts()

    loops = {"AITER": main_loop(aiters), "jax_attn": main_loop(ours)}
    for name, loop in loops.items():
        loop["others"] = sum(loop[unit] for unit in ("vector", "scalar", "lds", "memory"))
        print(name, kernel, {unit: round(count, 1) for unit, count in loop.items()})
    assert 0 < loops["jax_attn"]["others"] <= loops["AITER"]["others"]
    assert loops["jax_attn"]["bank_conflicts"] == 0
