"""`jax.jvp` in the queries, the keys and the values."""

import jax
import numpy as np
import pytest

import jax_attn
from tests import tangents
from tests.cases import MODEL_TRAITS, Case, assert_close, normal
from tests.conformance import test_hidden_nan as hidden


@pytest.fixture(autouse=True)
def _only_with_own_kernels(request):
    if any(name in request.node.name for name in ("simulated-gfx", "simulated-sm10")):
        pytest.skip("AMD GPUs have no kernel for tangents, and Blackwell takes the portable one")


@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (40, 96)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "highest"])
def test_every_kernel(backend, sizes, dtype):
    precise = {"dtype": "float32", "precision": dtype} if dtype == "highest" else {"dtype": dtype}
    tangents.assert_right(Case.draw(1, 131, 270, 2, 1, *sizes, **precise))


IDS = np.arange(2 * 200, dtype=np.int32).reshape(2, 200) // 70
OPTIONS = {
    "causal": {"is_causal": True},
    "window, late queries": {"local_window_size": (40, 9), "query_offset": np.int32(30)},
    "lengths": {
        "query_seq_lengths": np.int32([0, 77]),
        "key_value_seq_lengths": np.int32([9, 129]),
    },
    "segments": {"segment_ids": IDS},
    "mask with empty rows": {"mask": normal(7, (2, 200, 200), "float32") > 2.4},
    "sinks": {"sinks": np.float32([-1, 5]), "is_causal": True},
    "traced scale": {"scale": np.float32(-0.2)},
    "scale of zero": {"scale": 0.0, "reproducible": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(backend, name):
    tangents.assert_right(Case.draw(2, 200, 200, **OPTIONS[name]))


@pytest.mark.parametrize("traits", [*zip(MODEL_TRAITS), MODEL_TRAITS], ids=" and ".join)
def test_data_as_in_models(backend, traits):
    tangents.assert_right(Case.draw(1, 200, 200, is_causal=True).as_in_models(*traits))


@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_packed_sequences_keep_their_nan(backend, name):
    case = Case.draw(1, 300, 300, 2, 1, cu_seqlens_q=hidden.OFFSETS)
    tangents.assert_right(case)
    directions = tangents.directions_of(case)
    hidden.assert_other_sequences_are_untouched(
        case, name, np.nan, lambda own: tangents.run(own, directions)
    )


@pytest.mark.truncates_sums
def test_a_long_sum_is_taken_in_runs(backend):
    case = Case.draw(1, 20, 9000, 1, dtype="float16")
    d_query, d_key, d_value = tangents.directions_of(case)
    tangents.assert_right(case, (d_query, d_key, d_value + np.float16(3)))


def test_one_input_and_many_directions(backend):
    """As `jacfwd` asks for them: the tangent of the keys is mapped, and the keys are not."""
    case = Case.draw(2, 70, 90)
    directions = normal(9, (3, *case.key.shape), "bfloat16")

    def along_keys(implementation, direction):
        def attention(key):
            return jax_attn.dot_product_attention(
                case.query, key, case.value, implementation=implementation
            )

        return jax.jvp(attention, (case.key,), (direction,))[1]

    fused, plain = (
        jax.jit(jax.vmap(lambda x, how=how: along_keys(how, x)))(directions)
        for how in ("fused", "xla")
    )
    assert_close(fused, plain)
