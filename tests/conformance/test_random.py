"""Seeded random combinations of every option, on noise and on data as models have it."""

import random

import jax
import numpy as np
import pytest

from tests.cases import MODEL_TRAITS, Case, assert_right, normal


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.arrays = np.random.default_rng(seed)

    def length(self):
        return self.choice([self.randint(1, 20), self.randint(1, 450), 64 * self.randint(1, 6)])

    def maybe_traced(self, value):
        return self.choice([value, np.int32(value)])

    def integers(self, low, high, shape):
        return self.arrays.integers(low, high, shape, np.int32, endpoint=True)

    def some_of(self, candidates, share):
        return {name: value for name, value in candidates.items() if self.random() < share}

    def broadcast_shape(self, full):
        shape = tuple(size if self.random() < 0.65 else 1 for size in full)
        return shape[self.choice([0, 0, 0, 1, 2, 3]) :]

    def mask(self, full):
        """Blocks that are empty, full or noisy, of a size that no tile has."""
        shape, size = self.broadcast_shape(full), self.choice([1, 37, 150])
        density = self.arrays.choice([0, 0.5, 1, 1], [-(-axis // size) for axis in shape])
        for axis in range(len(shape)):
            density = density.repeat(size, axis).take(range(shape[axis]), axis)
        return self.arrays.random(shape) < density

    def segments(self, batch, length):
        """Runs of ids in no order, some of which come back."""
        runs = np.cumsum(self.arrays.random((batch, length)) < self.choice([0.005, 0.02, 0.5]), 1)
        return np.array([7, -3, 71, 0, 2**31 - 1, 7 + 64], np.int32)[runs % 6]

    def offsets(self, sequences, tokens):
        offsets = np.sort(self.integers(0, tokens, sequences + 1))
        offsets[0] *= self.random() < 0.2
        return offsets


def draw_case(seed, backend, *, packed):
    draw = Draw(seed)
    batch, queries, keys = 1 if packed else draw.randint(1, 3), draw.length(), draw.length()
    key_heads = draw.randint(1, 2)
    heads = key_heads * draw.choice([1, 1, 2, 3])
    any_sizes = tuple(draw.randint(1, backend.largest_head_size) for _ in range(2))
    usual_sizes = [(32, 32), (64, 64), (128, 128), (192, 128), (256, 256)]
    fitting = [pair for pair in usual_sizes if pair[0] <= backend.largest_head_size]
    sizes = draw.choice([*fitting, any_sizes, any_sizes[:1] * 2])

    options = draw.some_of(
        {
            "is_causal": True,
            "local_window_size": tuple(draw.maybe_traced(draw.randint(-10, 200)) for _ in range(2)),
            "scale": draw.choice([float, np.float32])(draw.uniform(-3, 3) / sizes[0] ** 0.5),
            "logits_soft_cap": draw.choice([0.7, 5.0, 50.0]),
            "sinks": 2 * normal(seed, heads, "float32"),
            "dropout_rate": draw.choice([0.1, 0.6]),
            "broadcast_dropout": True,
            "precision": "highest",
            "reproducible": True,
        },
        0.3,
    )
    options["dropout_rng"] = jax.random.key(seed)
    if packed:
        sequences = draw.choice([1, 3, 9])
        options["cu_seqlens_q"] = draw.offsets(sequences, queries)
        options |= draw.some_of({"cu_seqlens_k": draw.offsets(sequences, keys)}, 0.7)
    else:
        logits = (batch, heads, queries, keys)
        offsets = [draw.maybe_traced(keys - queries), draw.integers(-queries, keys, batch)]
        options |= draw.some_of(
            {
                "query_offset": draw.choice(offsets),
                "query_seq_lengths": draw.integers(-2, queries + 9, batch),
                "key_value_seq_lengths": draw.integers(-2, keys + 9, batch),
                "segment_ids": (draw.segments(batch, queries), draw.segments(batch, keys)),
                "mask": draw.mask(logits),
                "bias": normal(seed, draw.broadcast_shape(logits), draw.choice(backend.dtypes)),
            },
            0.35,
        )
    dtype = draw.choice(["bfloat16", *backend.dtypes])
    case = Case.draw(batch, queries, keys, heads, key_heads, *sizes, dtype, seed, **options)
    return case.as_in_models(*draw.sample(MODEL_TRAITS, draw.randint(0, 4)), seed=seed)


@pytest.mark.parametrize("seed", range(64))
def test_random_call(backend, seed):
    assert_right(draw_case(seed, backend, packed=False))


@pytest.mark.parametrize("seed", range(100, 120))
def test_random_packed_call(backend, seed):
    assert_right(draw_case(seed, backend, packed=True))
