"""Seeded random combinations of every option."""

import random

import numpy as np
import pytest

from tests.cases import Case, assert_right


def draw_case(seed, backend):
    rng = random.Random(seed)

    def length():
        return rng.choice([rng.randint(1, 20), rng.randint(1, 450), 64 * rng.randint(1, 6)])

    def maybe_traced(value):
        return rng.choice([value, np.int32(value)])

    batch, queries, keys, key_heads = rng.randint(1, 3), length(), length(), rng.randint(1, 2)
    head_size = rng.choice([64, 128, 256, rng.randint(1, backend.largest_head_size)])

    def per_sequence(low, high):
        return np.array([rng.randint(low, high) for _ in range(batch)], np.int32)

    candidates = {
        "is_causal": True,
        "local_window_size": tuple(maybe_traced(rng.randint(-10, 200)) for _ in range(2)),
        "query_offset": rng.choice([maybe_traced(keys - queries), per_sequence(-queries, keys)]),
        "query_seq_lengths": per_sequence(-2, queries + 9),
        "key_value_seq_lengths": per_sequence(-2, keys + 9),
        "scale": rng.choice([float, np.float32])(rng.uniform(-3, 3) / head_size**0.5),
    }
    return Case.draw(
        *(batch, queries, keys, key_heads * rng.choice([1, 1, 2, 3]), key_heads, head_size),
        value_head_size=rng.choice([head_size] * 3 + [rng.randint(1, backend.largest_head_size)]),
        dtype=rng.choice(backend.dtypes),
        seed=seed,
        **{name: value for name, value in candidates.items() if rng.random() < 0.4},
    )


@pytest.mark.parametrize("seed", range(48))
def test_random_call(backend, seed):
    assert_right(draw_case(seed, backend))
