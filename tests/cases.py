"""Builds attention calls, runs them, and judges the results."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn
from jax_attn import _backends
from tests import baseline, oracle, references
from tests.compiling import QUICKLY
from tests.oracle import Results

MODEL_TRAITS = ("offsets", "outlier channels", "heavy first token", "sharp rows")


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

    def as_in_models(self, *traits, seed=0):
        """With some of MODEL_TRAITS."""
        rng = np.random.default_rng([seed, 5])
        query, key, value = (x.astype(np.float32) for x in self.inputs)
        _, _, key_heads, size = key.shape
        if "sharp rows" in traits:
            query *= rng.choice([1, 6], (*query.shape[:3], 1))
        if "heavy first token" in traits:
            # All queries lean one way, and that key lies there. Its value is small.
            direction = rng.choice([-1, 1], size) / size**0.5
            query += 4 * direction
            key[:, :1] = 2 * size**0.5 * direction * np.sign(self.scale)
            value[:, :1] /= 16
        if "outlier channels" in traits:
            for array, factor in ((query, 3), (key, 3), (value, 30)):
                array[..., 1::37] *= factor
        if "offsets" in traits:
            key += rng.choice([-40, -2, 0, 0, 0, 1, 2, 16], (key_heads, size))
            value += 4 * rng.standard_normal(value.shape[2:])
        return self.replace(query=query, key=key, value=value)

    @property
    def inputs(self):
        return self.query, self.key, self.value

    @property
    def scale(self):
        return float(self.options.get("scale", self.query.shape[-1] ** -0.5))

    def with_options(self, **options):
        return dataclasses.replace(self, options=self.options | options)

    def _options_of(self, function):
        names = inspect.signature(function).parameters
        return {name: x for name, x in self.options.items() if name in names}

    @property
    def logits_shape(self):
        batch, queries, heads, _ = self.query.shape
        return batch, heads, queries, self.key.shape[1]

    @property
    def indices(self):
        return oracle.indices_of(self.logits_shape, **self._options_of(oracle.indices_of))

    @property
    def rules(self):
        batch, queries, heads, _ = self.query.shape
        keys, bias = self.key.shape[1], self.options.get("bias")
        hiding, score_mod = self._options_of(oracle.visible_pairs), self.options.get("score_mod")
        if callable(hiding.get("mask")):
            hiding["mask"] = np.asarray(oracle.on_grid(hiding["mask"], *self.indices))
        visible = oracle.visible_pairs(batch, queries, keys, **hiding)
        if score_mod is not None:
            visible = visible & np.asarray(
                oracle.on_grid(score_mod, np.float32(0), *self.indices) != -np.inf
            )
        if bias is not None:
            visible = visible & (bias.astype(np.float32) != -np.inf)
        dropout = None
        if self.options.get("dropout_rate"):
            shape = (batch, heads, queries, keys)
            dropout = oracle.dropout_factors(shape, **self._options_of(oracle.dropout_factors))
        cap, sinks = self.options.get("logits_soft_cap"), self.options.get("sinks")
        return oracle.Logits(
            visible, self.scale, cap, bias, sinks, dropout, score_mod, score_mod and self.indices
        )

    @property
    def in_tf32(self):
        device = jax.config.jax_default_device or jax.devices()[0]
        backend = _backends.BACKENDS["cpu" if device.platform == "cpu" else "cuda"]
        is_default = self.query.dtype == np.float32 and "precision" not in self.options
        return is_default and isinstance(backend, _backends.CudaBackend)

    @property
    def fused_terms(self):
        """The products that a simulated GPU sums at a time, where that matters: under a soft cap,
        which hides from the floor how large the scores, and so the roundings of their sums, are."""
        device = jax.config.jax_default_device or jax.devices()[0]
        if (
            device.platform != "cpu"
            or self.query.itemsize != 2
            or not self.options.get("logits_soft_cap")
        ):
            return None
        return getattr(_backends.BACKENDS["cpu"], "fused_terms", None)

    @property
    def _traced(self):
        def is_traced(option):
            leaves = jax.tree.leaves(option)
            return any(isinstance(x, np.ndarray | np.generic | jax.Array) for x in leaves)

        return {name: x for name, x in self.options.items() if is_traced(x)}

    @property
    def arguments(self):
        """Of `step`."""
        return self.inputs, (self.d_out, self.d_lse), self._traced

    def step(self, inputs, cotangents, traced, implementation="fused"):
        """A bias, sinks and the arguments of a `score_mod`, a Partial, are differentiated too."""

        def attention(query, key, value, bias, sinks, score_mod):
            more = {
                "implementation": implementation,
                "bias": bias,
                "sinks": sinks,
                "score_mod": score_mod,
            }
            return _attend((query, key, value), self.options | traced | more)

        results, pull_back = jax.vjp(
            attention,
            *inputs,
            traced.get("bias"),
            traced.get("sinks"),
            (self.options | traced).get("score_mod"),
        )
        *gradients, d_captures = pull_back(cotangents)
        return Results(*results, *gradients, d_captures and oracle.flattened(d_captures))

    def run(self, implementation="fused"):
        step = functools.partial(self.step, implementation=implementation)
        return jax.device_get(jax.jit(step, compiler_options=QUICKLY)(*self.arguments))

    def run_forward(self):
        """Only the output and the log-sum-exp."""

        @functools.partial(jax.jit, compiler_options=QUICKLY)
        def forward(inputs, traced):
            return _attend(inputs, self.options | traced | {"implementation": "fused"})

        return jax.device_get(forward(self.inputs, self._traced))


def _attend(inputs, options):
    if "cu_seqlens_q" not in options:
        return jax_attn.attention_with_lse(*inputs, **options)
    packed = {name: x for name, x in options.items() if name != "bias"}
    results = jax_attn.varlen_attention(*(x[0] for x in inputs), return_lse=True, **packed)
    return tuple(x[None] for x in results)


def _root_mean_square(x):
    return np.sqrt(np.mean(np.square(x)))


def _with_values_in_keys(results, combine=np.add):
    """The gradient of a latent cache has that of its values in it."""
    d_key, size = np.array(results.d_key), results.d_value.shape[-1]
    d_key[..., :size] = combine(d_key[..., :size], results.d_value)
    return results._replace(d_key=d_key, d_value=None)


def assert_right(case, results=None, ignored=(), is_latent=False):
    """Within twice the error of plain JAX at the same precision, plus a floor from the inputs."""
    results = case.run() if results is None else results
    rules = case.rules
    has_gradients = len(results) > 2
    (expected, sizes, largest_logit), plain = references.of(
        (*case.inputs, *((case.d_out, case.d_lse) if has_gradients else (None, None)), rules),
        in_tf32=case.in_tf32,
        fused_terms=case.fused_terms,
    )

    if is_latent and has_gradients:
        expected, plain = map(_with_values_in_keys, (expected, plain))
        sizes = _with_values_in_keys(sizes, np.hypot)
    expected = expected._replace(**dict.fromkeys(ignored))
    # A float32 logit's absolute error is its weight's relative error.
    logit_roundoff = float(np.finfo(np.float32).eps) * (1 + largest_logit)
    for name, got in zip(Results._fields[: len(results)], results, strict=True):
        want, size, plain_result = (getattr(x, name) for x in (expected, sizes, plain))
        if want is None:
            assert got is None, name
            continue
        assert_array_is_right(case, rules, name, got, want, size, plain_result, logit_roundoff)


def assert_array_is_right(case, rules, name, got, want, size, plain_result, logit_roundoff):
    assert (got.shape, got.dtype) == (want.shape, plain_result.dtype), name
    roundoff = _unit_roundoff(case, name, got.dtype)
    got, plain_result = got.astype(np.float64), np.asarray(plain_result, np.float64)
    # Where nothing is seen the answer is exact: zero, -inf or the sink.
    exact = np.broadcast_to(_sees_nothing(rules, name), want.shape)
    np.testing.assert_array_equal(got[exact], want[exact], err_msg=name)
    if exact.all():
        return
    error, plain_error = (
        np.abs(got[~exact] - want[~exact]),
        np.abs(plain_result[~exact] - want[~exact]),
    )
    floor = size[~exact] * (roundoff + logit_roundoff)
    assert _root_mean_square(error) <= (
        2 * _root_mean_square(plain_error) + _root_mean_square(floor)
    ), name
    # The worst of many rounding errors lies some standard deviations out.
    assert error.max() <= 2 * plain_error.max() + 3 * floor.max(), name


def _unit_roundoff(case, name, dtype):
    """Of a result's own dtype or, if that is finer, of the operands of the products behind it."""
    own = float(jnp.finfo(dtype).eps) / 2
    if name == "lse":
        return own
    tf32 = 2.0**-baseline.TF32_FRACTION_BITS
    return max(own, (tf32 if case.in_tf32 else float(jnp.finfo(case.query.dtype).eps)) / 2)


def _sees_nothing(rules, name):
    if name in ("d_sinks", "d_captures"):
        return False
    if name == "d_bias":
        return oracle.sum_to_shape(rules.visible, rules.bias.shape) == 0
    if name in ("d_key", "d_value"):
        return ~rules.visible.any(axis=(1, 2))[:, :, None, None]
    hidden = ~rules.visible.any(axis=3).swapaxes(1, 2)
    return hidden if name == "lse" else hidden[..., None]


def assert_close(got, want, dtype="bfloat16"):
    """For two results that differ by rounding alone, such as by the order of a sum."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        finite = np.isfinite(b)
        assert a.shape == b.shape
        np.testing.assert_array_equal(a[~finite], b[~finite])
        tolerance = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1e-5}[dtype]
        assert np.linalg.norm(a[finite] - b[finite]) <= tolerance * np.linalg.norm(b[finite])
