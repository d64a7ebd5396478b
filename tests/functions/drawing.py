"""Score functions as models have them, and seeded random ones."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jax_attn import scores
from tests.cases import normal


def _alibi(slopes, *inputs):
    return scores.alibi(slopes)(*inputs)


def _table(table, *inputs):
    return scores.relative_bias(table, -20)(*inputs)


def _buckets(table, score, b, h, i, j):
    """Logarithmic, like T5's, and by a nested index."""
    buckets = jnp.minimum(jnp.log2(jnp.arange(1, 513) + 0.5) * 2, 15).astype(jnp.int32)
    return score + table[buckets[jnp.abs(i - j)] + 16 * (j > i), h]


def _temperature(log_temperatures, cap, score, b, h, i, j):
    return cap * jnp.tanh(score * jnp.exp(log_temperatures)[h] / cap)


def _forgetting(sums, score, b, h, i, j):
    """As in the Forgetting Transformer. One array is read at two places."""
    return score + sums[b, h, i] - sums[b, h, j]


def _hiding(score, b, h, i, j):
    return jnp.where((i + 2 * j + b) % 5 < 3, score * (1 + h), -jnp.inf)


SCORE_MODS = {
    "alibi": Partial(_alibi, np.float32([0.5, 0.01, 0.1, 0.03])),
    "table": Partial(_table, normal(1, (4, 64), "float32")),
    "buckets": Partial(_buckets, normal(2, (32, 4), "bfloat16")),
    "temperature": Partial(_temperature, np.float32([0, 0.5, -1, 0.2]), np.float32(4)),
    "forgetting": Partial(_forgetting, -np.abs(normal(3, (3, 4, 512), "float32") / 20).cumsum(-1)),
    "hiding": Partial(_hiding),
}

_IDS = np.random.default_rng(0).integers(-9, 40, (3, 50), np.int32)


class _Drawing:
    """Expressions whose floats stay moderate and smooth. Integers may do anything."""

    def __init__(self, seed, inputs, captures=None):
        self._random = random.Random(seed)
        self._score, *self._indices = inputs
        self._captures = captures

    def _one_of(self, *choices):
        return self._random.choice(choices)()

    def integer(self, depth):
        if depth == 0:
            b, h, i, j = self._indices
            return self._random.choice([b, h, i, i, j, j, i - j, j - i + 3])
        integer = functools.partial(self.integer, depth - 1)
        number = self._random.choice([-7, 2, 3, 5, 8, 16, 37])
        return self._one_of(
            lambda: integer() + integer(),
            lambda: integer() * number - integer(),
            lambda: integer() // number,
            lambda: integer() % number,
            lambda: integer() % (jnp.abs(integer()) + 1),
            lambda: jnp.abs(integer()),
            lambda: jnp.clip(integer(), -abs(number), integer()),
            lambda: (integer() << number % 3) ^ (integer() >> 2),
            lambda: (integer() * 77).astype(jnp.int8).astype(jnp.int32),
            lambda: jnp.asarray(_IDS)[integer(), integer()],
            lambda: jnp.where(self.condition(depth - 1), integer(), integer()),
        )

    def condition(self, depth):
        integer = functools.partial(self.integer, depth)
        if depth == 0:
            return self._one_of(lambda: integer() <= integer(), lambda: integer() % 3 != 0)
        condition = functools.partial(self.condition, depth - 1)
        return self._one_of(
            lambda: integer() > integer(),
            lambda: jnp.abs(integer()) <= 20,
            lambda: (condition() & condition()) | (integer() % 4 == 1),
            lambda: ~condition() ^ condition(),
        )

    def real(self, depth):
        table, gain = self._captures
        if depth == 0:
            return self._one_of(
                lambda: self._score,
                lambda: gain * (self.integer(1) % 9) / 4,
                lambda: table[self._indices[1], self.integer(1)],
            )
        real = functools.partial(self.real, depth - 1)
        return self._one_of(
            lambda: real() + real(),
            lambda: real() * jnp.tanh(real()),
            lambda: real() / (1 + real() ** 2),
            lambda: jnp.log(1.5 + jnp.sin(real())),
            lambda: jnp.exp(-(real() ** 2)) - real(),
            lambda: (1 + jax.nn.sigmoid(real())) ** 1.5,
            lambda: jnp.sqrt(1 + real() ** 2),
            lambda: jnp.where(self.condition(1), real(), real()),
        )


@functools.cache
def random_score_mod(seed):
    def score_mod(captures, score, *indices):
        return score + _Drawing(seed, (score, *indices), captures).real(2)

    return Partial(score_mod, (normal(seed, (4, 23), "float32"), np.float32(0.7)))


def random_mask_mod(seed):
    return lambda *indices: _Drawing(seed, (None, *indices)).condition(2)
