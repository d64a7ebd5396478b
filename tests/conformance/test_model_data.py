"""Each kind of kernel on data as models have it, which is far from centred noise."""

import numpy as np
import pytest

from tests.cases import MODEL_TRAITS, Case, assert_right

CALLS = {
    "causal": ((1, 300, 300, 4, 2, 128), {"is_causal": True}),
    "float16": ((2, 197, 197, 2, 2, 64), {"dtype": "float16"}),
    "reproducible": ((1, 200, 330, 2, 1, 64), {"reproducible": True}),
    "wide": ((1, 140, 140, 1, 1, 256), {"is_causal": True}),
    "decoding": ((2, 1, 1500, 8, 2, 128), {"key_value_seq_lengths": np.int32([1500, 333])}),
}


@pytest.mark.parametrize("traits", [*([x] for x in MODEL_TRAITS), MODEL_TRAITS], ids=", ".join)
@pytest.mark.parametrize("call", CALLS)
def test_model_data(backend, call, traits):
    sizes, options = CALLS[call]
    assert_right(Case.draw(*sizes, **options).as_in_models(*traits))
