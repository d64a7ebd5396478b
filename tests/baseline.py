"""The textbook formula in plain JAX, whose error sets the bar for a kernel's."""

import functools

import jax
import jax.numpy as jnp

from tests.compiling import QUICKLY
from tests.oracle import Results, flattened, on_grid

TF32_FRACTION_BITS = 10

# A GPU is to sum each product in one run, as it does at any real size. XLA splits the sums of these
# tiny ones to fill the device, and autotuning could choose another order each time.
_ONE_SUM_A_PRODUCT = {"xla_gpu_autotune_level": 0, "xla_disable_hlo_passes": "splitk-rewriter"}


def _as_tf32(x):
    return jax.lax.reduce_precision(x, 8, TF32_FRACTION_BITS)


def _exact_product(formula, a, b, **options):
    precision = "highest" if jnp.float32 in (a.dtype, b.dtype) else None
    return jnp.einsum(formula, a, b, precision=precision, **options)


def _tf32_product(formula, a, b, **options):
    """Spelled out, as a CPU has no TF32 and a GPU uses it only where that pays."""
    exact = functools.partial(_exact_product, formula, **options)

    @jax.custom_vjp
    def product(a, b):
        return exact(_as_tf32(a), _as_tf32(b))

    product.defvjp(
        lambda a, b: jax.vjp(exact, _as_tf32(a), _as_tf32(b)),
        lambda pull_back, cotangent: pull_back(_as_tf32(cotangent)),
    )
    return product(a, b)


def _wide_scores(formula, query, key, **options):
    """Tensor cores truncate their sum every 16 channels, which shows in a head above 256. XLA would
    do without them for a few queries, and for the float32 keys that a quantised cache means."""
    queries, rounded = query.shape[1], key.astype(query.dtype)
    padded = jnp.pad(query, [(0, 0), (0, -queries % 64), (0, 0), (0, 0)])
    scores = _exact_product(formula, jax.lax.optimization_barrier(padded), rounded, **options)
    scores = jax.lax.optimization_barrier(scores)[:, :, :queries]
    if key.dtype == query.dtype:
        return scores
    rest = key - jax.lax.optimization_barrier(rounded).astype(key.dtype)
    return scores + _exact_product(formula, query, rest, **options)


def _scores_in_runs(terms, formula, query, key, **options):
    """As a matrix instruction sums: so many products at a time, and then to the accumulator."""

    def runs(x):
        padded = jnp.pad(x, [(0, 0)] * 3 + [(0, -x.shape[-1] % terms)])
        return jnp.moveaxis(padded.reshape(*x.shape[:3], -1, terms), 3, 0)

    def add(scores, run):
        return scores + _exact_product(formula, *run, **options), None

    zeros = jnp.zeros((len(query), query.shape[2], query.shape[1], key.shape[1]), jnp.float32)
    return jax.lax.scan(add, zeros, (runs(query), runs(key)))[0]


@functools.partial(
    jax.jit,
    static_argnames=("in_tf32", "fused_terms"),
    compiler_options=_ONE_SUM_A_PRODUCT | QUICKLY,
)
def attention(query, key, value, d_out, d_lse, rules, *, in_tf32, fused_terms=None):
    """With the roundings of `jax.nn.dot_product_attention`.

    It runs on the device under test, because precision is the device's too: tensor cores truncate
    their float32 sums. For a simulated one, `fused_terms` gives the order in which it sums.
    """
    product = _tf32_product if in_tf32 else _exact_product
    is_wide = query.shape[-1] > 256 and query.dtype != jnp.float32
    scores_of = _wide_scores if is_wide else product
    if fused_terms:
        scores_of = functools.partial(_scores_in_runs, fused_terms)

    def forward(query, key, value, bias, sinks, score_mod):
        key, value = (x.repeat(query.shape[2] // x.shape[2], axis=2) for x in (key, value))
        logits = rules.scale * scores_of(
            "btnh,bsnh->bnts", query, key, preferred_element_type="float32"
        )
        if rules.soft_cap is not None:
            logits = rules.soft_cap * jnp.tanh(logits / rules.soft_cap)
        if bias is not None:
            logits += bias.astype(jnp.float32)
        if score_mod is not None:
            logits = on_grid(score_mod, logits, *rules.indices).astype(jnp.float32)
        logits = jnp.where(rules.visible, logits, -1e30)
        if sinks is not None:
            column = jnp.broadcast_to(
                sinks.astype(jnp.float32)[:, None, None], (*logits.shape[:3], 1)
            )
            logits = jnp.concatenate([logits, column], axis=-1)
        weights = jax.nn.softmax(logits)[..., : key.shape[1]] * rules.visible
        if rules.dropout is not None:
            weights *= rules.dropout
        has_logit = rules.visible.any(-1) | (sinks is not None)
        lse = jnp.where(has_logit, jax.nn.logsumexp(logits, axis=-1), -jnp.inf)
        return product("bnts,bsnh->btnh", weights.astype(value.dtype), value), lse.swapaxes(1, 2)

    # What a quantised cache means comes wider. As in the kernels, the keys are not rounded.
    key, value = key.astype(jnp.promote_types(query.dtype, key.dtype)), value.astype(query.dtype)
    inputs = query, key, value, rules.bias, rules.sinks, rules.score_mod
    if d_out is None:
        return Results(*forward(*inputs))
    results, pull_back = jax.vjp(forward, *inputs)
    *gradients, d_captures = pull_back((d_out, d_lse))
    return Results(*results, *gradients, d_captures and flattened(d_captures))
