"""The table of what takes a kernel, in docs/usage.md, against the plan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests.toolchain import ROOT

DEVICES = ["sm90", "sm86", "sm100", "gfx942", "gfx950", "cpu"]
FAMILIES = ["sm90", "sm80", "sm100", "gfx942", "gfx950", "cpu"]
COLUMNS = [0, 1, 2, 3, 3, 4]
TOKENS, POOL = 1024, (64, 16, 2, 128)
TABLE, LENGTHS = np.zeros((1, 64), np.int32), np.int32([900])


def dense(**options):
    return lambda x: jax_attn.dot_product_attention(x, x, x, **options)


def ragged(format):
    def call(x):
        pool = jax_attn.quantize_cache(x.reshape(POOL), format) if format else x.reshape(POOL)
        return jax_attn.ragged_paged_attention(x[0], pool, pool, TABLE, LENGTHS, [0, 900])

    return call


# By the start of a row's first cell: calls that it speaks of.
ROWS = {
    "Causality": [dense(is_causal=True, local_window_size=9, sinks=np.zeros(2, np.float32))],
    "Segment ids": [
        dense(segment_ids=np.zeros((1, TOKENS), np.int32)),
        lambda x: jax_attn.varlen_attention(*[x[0]] * 3, np.int32([0, 9, TOKENS])),
    ],
    "Mask,": [
        dense(mask=np.ones((TOKENS, TOKENS), bool)),
        dense(mask=jax_attn.BlockMask.from_blocks(np.eye(8, dtype=bool))),
    ],
    "[Functions]": [dense(score_mod=lambda score, b, h, i, j: score + i % 3)],
    "Bias": [dense(bias=np.zeros((TOKENS, TOKENS), np.float32))],
    "Soft cap": [
        dense(logits_soft_cap=9.0),
        dense(dropout_rate=0.1, dropout_rng=np.uint32([0, 1])),
    ],
    "Decoding": [
        lambda x: jax_attn.paged_attention(x[:, :1], *[x.reshape(POOL)] * 2, TABLE, LENGTHS)
    ],
    "Ragged": [ragged(None)],
    "Quantised": [ragged("int8")],
    "[Latent": [
        lambda x: jax_attn.paged_attention(
            x[:, :1], x.reshape(POOL), None, TABLE, LENGTHS, value_size=64
        )
    ],
    "[Selected": [
        lambda x: jax_attn.topk_attention(
            x, x, None, np.zeros((1, TOKENS, 1, 8), np.int32), value_size=64
        )
    ],
    "`reproducible`": [dense(reproducible=True)],
}
FORWARD_ONLY = ("Decoding", "Ragged", "Quantised", "[Latent")


def cells_of(row):
    lines = (ROOT / "docs/usage.md").read_text().splitlines()
    (line,) = (x for x in lines if x.startswith(f"| {row}") and x.count("|") == max(COLUMNS) + 3)
    return [cell.strip() for cell in line.split("|")[2:-1]]


@pytest.mark.parametrize("column", range(len(DEVICES)), ids=DEVICES)
@pytest.mark.parametrize("row", ROWS)
def test_each_cell(row, column, monkeypatch):
    cell, device = cells_of(row)[COLUMNS[column]], DEVICES[column]
    monkeypatch.setenv("JAX_ATTN_KERNELS", "sm100" * (device == "sm100"))
    forward = {"yes": FAMILIES[column], "sm80": "sm80"}.get(cell.partition(";")[0])
    expected = [forward, "sm80" if "backward by sm80" in cell else forward]
    for call in ROWS[row]:
        step = call if row in FORWARD_ONLY else jax.grad(lambda x, f=call: f(x).sum(dtype=float))
        x = jax.ShapeDtypeStruct((1, TOKENS, 2, 128), jnp.bfloat16)
        records = jax_attn.explain(step, x, device=device)
        assert records
        for record, family in zip(records, expected, strict=False):
            # One decoding kernel serves every NVIDIA GPU.
            is_shared = record.kernel == "decoding" and family.startswith("sm")
            assert is_shared or (record.kernel and record.kernel.partition(" ")[0]) == family


@pytest.mark.parametrize("column", range(len(DEVICES)), ids=DEVICES)
def test_the_row_of_tangents(column, monkeypatch):
    cell, device = cells_of("Tangents")[COLUMNS[column]], DEVICES[column]
    monkeypatch.setenv("JAX_ATTN_KERNELS", "sm100" * (device == "sm100"))
    x = jax.ShapeDtypeStruct((1, TOKENS, 2, 128), jnp.bfloat16)
    *_, record = jax_attn.explain(lambda x: jax.jvp(dense(), (x,), (x,)), x, device=device)
    family = record.kernel and record.kernel.partition(" ")[0]
    assert (record.operation, family) == (
        "tangent",
        {"yes": FAMILIES[column], "sm80": "sm80"}.get(cell),
    )
