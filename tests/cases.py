"""Builds attention calls, runs them, and judges the results."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn
from tests import oracle
from tests.oracle import Results


def normal(seed, shape, dtype):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


@dataclasses.dataclass(frozen=True)
class Case:
    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    d_out: np.ndarray
    d_lse: np.ndarray
    options: dict

    @classmethod
    def draw(
        cls,
        batch=1,
        queries=128,
        keys=128,
        heads=2,
        key_heads=None,
        head_size=64,
        value_head_size=None,
        dtype="bfloat16",
        seed=0,
        **options,
    ):
        """Options that are NumPy values reach the call traced, and the others static."""
        key_heads, value_head_size = key_heads or heads, value_head_size or head_size
        return cls(
            normal([seed, 0], (batch, queries, heads, head_size), dtype),
            normal([seed, 1], (batch, keys, key_heads, head_size), dtype),
            normal([seed, 2], (batch, keys, key_heads, value_head_size), dtype),
            normal([seed, 3], (batch, queries, heads, value_head_size), dtype),
            normal([seed, 4], (batch, queries, heads), "float32"),
            options,
        )

    def replace(self, **arrays):
        cast = {name: np.asarray(x).astype(getattr(self, name).dtype) for name, x in arrays.items()}
        return dataclasses.replace(self, **cast)

    @property
    def inputs(self):
        return self.query, self.key, self.value

    @property
    def scale(self):
        return float(self.options.get("scale", self.query.shape[-1] ** -0.5))

    @property
    def visible(self):
        options = {name: x for name, x in self.options.items() if name != "scale"}
        return oracle.visible_pairs(*self.query.shape[:2], self.key.shape[1], **options)

    def run(self, implementation="fused"):
        def is_traced(option):
            return any(isinstance(x, np.ndarray | np.generic) for x in jax.tree.leaves(option))

        traced = {name: x for name, x in self.options.items() if is_traced(x)}

        @jax.jit
        def step(inputs, cotangents, traced):
            attention = functools.partial(
                jax_attn.attention_with_lse, implementation=implementation, **self.options | traced
            )
            results, pull_back = jax.vjp(attention, *inputs)
            return Results(*results, *pull_back(cotangents))

        return jax.device_get(step(self.inputs, (self.d_out, self.d_lse), traced))


# A GPU is to sum each product in one run, as it does at any real size. XLA splits the sums of these
# tiny ones to fill the device, and autotuning could choose another order each time.
_ONE_SUM_A_PRODUCT = {"xla_gpu_autotune_level": 0, "xla_disable_hlo_passes": "splitk-rewriter"}


@functools.partial(jax.jit, compiler_options=_ONE_SUM_A_PRODUCT)
def _plain_jax(query, key, value, d_out, d_lse, visible, scale):
    """The textbook formula, with the roundings of `jax.nn.dot_product_attention`.

    It runs on the device under test, because precision is the device's too: tensor cores truncate
    their float32 sums.
    """

    def attention(query, key, value):
        key, value = (x.repeat(query.shape[2] // x.shape[2], axis=2) for x in (key, value))
        logits = scale * jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type="float32")
        logits = jnp.where(visible, logits, -1e30)
        weights = (jax.nn.softmax(logits) * visible).astype(value.dtype)
        lse = jnp.where(visible.any(-1), jax.nn.logsumexp(logits, axis=-1), -jnp.inf)
        return jnp.einsum("bnts,bsnh->btnh", weights, value), lse.swapaxes(1, 2)

    results, pull_back = jax.vjp(attention, query, key, value)
    return Results(*results, *pull_back((d_out, d_lse)))


def _root_mean_square(x):
    return np.sqrt(np.mean(np.square(x)))


def assert_right(case, results=None):
    """Within twice the error of plain JAX at the same precision, plus a floor from the inputs."""
    results = case.run() if results is None else results
    arguments = (*case.inputs, case.d_out, case.d_lse, case.visible, case.scale)
    expected, sizes, largest_logit = oracle.attention(*arguments)
    plain = jax.device_get(_plain_jax(*arguments))

    # A float32 logit's absolute error is its weight's relative error.
    logit_roundoff = float(np.finfo(np.float32).eps) * (1 + largest_logit)
    for name, got, want, size, baseline in zip(
        Results._fields, results, expected, sizes, plain, strict=True
    ):
        dtype = np.float32 if name == "lse" else case.query.dtype
        assert (got.shape, got.dtype) == (want.shape, dtype), name
        got, baseline = got.astype(np.float64), baseline.astype(np.float64)
        # Where nothing is seen the answer is exact: zero, or -inf.
        exact = np.broadcast_to(_sees_nothing(case, name), want.shape)
        np.testing.assert_array_equal(got[exact], want[exact], err_msg=name)
        if exact.all():
            continue
        error, plain_error = (
            np.abs(got[~exact] - want[~exact]),
            np.abs(baseline[~exact] - want[~exact]),
        )
        floor = size[~exact] * (float(jnp.finfo(dtype).eps) / 2 + logit_roundoff)
        assert _root_mean_square(error) <= (
            2 * _root_mean_square(plain_error) + _root_mean_square(floor)
        ), name
        # The worst of many rounding errors lies some standard deviations out.
        assert error.max() <= 2 * plain_error.max() + 3 * floor.max(), name


def _sees_nothing(case, name):
    visible = case.visible.any(axis=1)
    hidden = ~visible.any(axis=1 if name in ("d_key", "d_value") else 2)
    return hidden[:, :, None] if name == "lse" else hidden[:, :, None, None]


def assert_close(got, want, dtype="bfloat16"):
    """For two results that differ by rounding alone, such as by the order of a sum."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        finite = np.isfinite(b)
        assert a.shape == b.shape
        np.testing.assert_array_equal(a[~finite], b[~finite])
        tolerance = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1e-5}[dtype]
        assert np.linalg.norm(a[finite] - b[finite]) <= tolerance * np.linalg.norm(b[finite])
