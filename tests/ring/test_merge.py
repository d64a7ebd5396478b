import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests.cases import Case, assert_close, normal


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sinks", [None, normal(0, (2,), "float32")], ids=["plain", "sinks"])
def test_merged_parts_are_the_whole_with_its_gradients(dtype, sinks):
    """The first rows see no key at all, and most see none of the last part."""
    case = Case.draw(2, 40, 50, dtype=dtype)

    def part(query, key, value, begin, end):
        options = {"is_causal": True, "query_offset": -3 - begin, "precision": "highest"}
        own = key[:, begin:end], value[:, begin:end]
        return jax_attn.attention_with_lse(query, *own, sinks=None if begin else sinks, **options)

    def merged(*inputs):
        parts = [part(*inputs, *cut) for cut in ((0, 7), (7, 7), (7, 30), (30, 50))]
        return jax_attn.merge_attention(*zip(*parts, strict=True))

    def step(attention):
        results, pull_back = jax.vjp(attention, *case.inputs)
        return results, pull_back((case.d_out, case.d_lse))

    got, want = step(merged), step(lambda *inputs: part(*inputs, 0, 50))
    assert [x.dtype for x in got[0]] == [x.dtype for x in want[0]]
    assert_close(got, want, dtype)


def test_output_of_a_row_that_saw_nothing_is_ignored():
    outs = jnp.array([[[np.nan], [np.nan], [1]], [[2], [np.inf], [3]]])
    lses = jnp.array([[-np.inf, -np.inf, 1e6], [0.5, -np.inf, 1e6]])
    results, pull_back = jax.vjp(jax_attn.merge_attention, outs, lses)
    np.testing.assert_allclose(results[0][:, 0], [2, 0, 2])
    np.testing.assert_allclose(results[1], [0.5, -np.inf, 1e6 + np.log(2)])
    assert all(np.isfinite(x).all() for x in pull_back(jax.tree.map(jnp.ones_like, results)))


OUT, LSE = np.zeros((3, 2, 4), np.float32), np.zeros((3, 2), np.float32)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "outs must not be empty"),
        (None, [LSE], TypeError, "outs must be a sequence"),
        ([OUT] * 2, [LSE], ValueError, "as many, got 2 and 1"),
        ([OUT, OUT[:1]], [LSE] * 2, ValueError, "outs must have one shape"),
        ([OUT], [LSE.T], ValueError, "shape of outs less its last axis"),
        ([OUT, OUT.astype("float16")], [LSE] * 2, TypeError, "outs must have one dtype"),
        ([OUT], [LSE.astype("int32")], TypeError, "lses must have a floating-point dtype"),
    ],
)
def test_errors(outs, lses, error, message):
    with pytest.raises(error, match=message):
        jax_attn.merge_attention(outs, lses)
