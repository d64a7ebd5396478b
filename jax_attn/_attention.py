"""The public attention functions."""

import dataclasses
from typing import Literal, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_attn import _arguments, _backends, _primitives, _quantize, _reference
from jax_attn._debugging import expecting_infinities
from jax_attn._operands import RESULTS, Arrays, result_type
from jax_attn._options import Options, Rounding
from jax_attn._quantize import Quantize
from jax_attn._sharding import explicit

Implementation = Literal["fused", "cudnn", "xla"] | None
Window = ArrayLike | tuple[ArrayLike, ArrayLike] | None
SegmentIds = ArrayLike | tuple[ArrayLike, ArrayLike] | None


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window = None,
    implementation: Implementation = None,
    return_residual: Literal[False] = False,
    segment_ids: SegmentIds = None,
    query_offset: ArrayLike = 0,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    precision: PrecisionLike = None,
    quantize: Quantize = None,
    rounding: Rounding = "rtne",
    reproducible: bool = False,
) -> Array: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window = None,
    implementation: Implementation = None,
    return_residual: Literal[True],
    segment_ids: SegmentIds = None,
    query_offset: ArrayLike = 0,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    precision: PrecisionLike = None,
    quantize: Quantize = None,
    rounding: Rounding = "rtne",
    reproducible: bool = False,
) -> tuple[Array, Array]: ...


@expecting_infinities()
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    segment_ids: SegmentIds = None,
    query_offset: ArrayLike = 0,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    precision: PrecisionLike = None,
    quantize: Quantize = None,
    rounding: Rounding = "rtne",
    reproducible: bool = False,
) -> Array | tuple[Array, Array]:
    """Scaled dot-product attention: `jax.nn.dot_product_attention` on fused kernels.

    B is the batch size, T and S the numbers of queries and keys, N and K the numbers of query and
    key heads, H and Hv the head sizes. A row that sees no key gives zeros, and nothing that lies
    past a length, NaN included, reaches a result.

    Args:
      query: (B, T, N, H). Missing leading axes count as 1.
      key: (B, S, K, H), where K divides N.
      value: (B, S, K, Hv).
      bias: added to the logits; broadcasts to (B, N, T, S).
      mask: boolean, true where a query attends; broadcasts to (B, N, T, S).
      scale: multiplies the scores; 1 / sqrt(H) by default. May be traced and differentiated.
      is_causal: query i sees key j only if `j <= query_offset + i`.
      query_seq_lengths: (B,) integers. Rows past a length are zero.
      key_value_seq_lengths: (B,) integers. Keys past a length are not seen.
      local_window_size: `(left, right)`, or one number for both. A query at position p sees the
        keys from `p - left` to `p + right`. May be traced.
      implementation: `None` takes a kernel where one fits and plain JAX otherwise. `"fused"`, or
        `"cudnn"`, takes a kernel or raises with the reason. `"xla"` takes plain JAX.
      return_residual: also return the log-sum-exp, (B, T, N), in the inputs' dtype and with its
        gradient stopped.
      segment_ids: (B, T) integers, or a pair of (B, T) for queries and (B, S) for keys. A query
        sees the keys that have its id. Ids may come in any order.
      query_offset: an integer or (B,) integers, the position of query 0 among the keys.
      logits_soft_cap: replaces each scaled score x by `cap * tanh(x / cap)`, before the bias.
      sinks: (N,), one more logit for each head, which takes weight and has no value.
      dropout_rate: the share of weights that is set to zero; the others grow to make up for it.
      dropout_rng: a JAX key, needed if the rate is above 0.
      broadcast_dropout: use one pattern for the whole batch and all heads.
      precision: for float32 inputs, as in `jax.lax.dot`. The default is TF32 on a GPU.
      quantize: `"fp8"` multiplies in FP8, for speed on long sequences, with an error of a few
        percent. Inputs and output stay 16-bit, and gradients are those of the call without it.
      rounding: `"rtna"` (ties away from zero) or `"rtz"` (toward zero) lets the forward pass round
        to bfloat16 that way where it is cheaper than `"rtne"` (ties to even), as on AMD's gfx942.
      reproducible: give the same bits in every run, gradients included, at some cost in speed.

    Returns:
      The output, (B, T, N, Hv), and the log-sum-exp if it was asked for.
    """
    out, lse = attention_with_lse(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        segment_ids=segment_ids,
        query_offset=query_offset,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        quantize=quantize,
        rounding=rounding,
        reproducible=reproducible,
    )
    if _arguments.static_flag(return_residual, "return_residual"):
        return out, jax.lax.stop_gradient(lse).astype(out.dtype)
    return out


@expecting_infinities()
def attention_with_lse(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window = None,
    implementation: Implementation = None,
    segment_ids: SegmentIds = None,
    query_offset: ArrayLike = 0,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    precision: PrecisionLike = None,
    quantize: Quantize = None,
    rounding: Rounding = "rtne",
    reproducible: bool = False,
) -> tuple[Array, Array]:
    """`dot_product_attention` that also returns a differentiable log-sum-exp.

    Returns:
      The output, (B, T, N, Hv), and the natural log-sum-exp of each row's logits, (B, T, N), in
      float32 (float64 for such inputs). It is -inf for a row that sees no key.
    """
    operands, options = _arguments.normalise(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        segment_ids=segment_ids,
        query_offset=query_offset,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        quantize=quantize,
        rounding=rounding,
        reproducible=reproducible,
    )
    out, lse = attend(operands, options, implementation)
    added_axes = tuple(range(4 - max(jnp.asarray(query).ndim, 1)))
    return out.squeeze(added_axes), lse.swapaxes(1, 2).squeeze(added_axes)


def attend(
    operands: Arrays, options: Options, implementation: Implementation
) -> tuple[Array, Array]:
    """Returns the output, (B, T, N, Hv), and the log-sum-exp, (B, N, T)."""
    if options.quantize and not is_empty(operands):
        reason = "plain JAX was asked for" if implementation == "xla" else None
        options = _quantize.unless_refused(options, reason or _quantize.refusal(operands, options))
    # The primitives' formulas keep packed sequences apart, which JAX's own derivatives would not.
    if is_empty(operands) or (implementation == "xla" and "query_offsets" not in operands):
        results = explicit.left_to_xla(
            lambda given: dict(zip(RESULTS, _reference.attention(given, options), strict=True)),
            operands,
            {name: result_type(name, operands) for name in RESULTS},
        )
    else:
        options = for_primitives(operands, options, implementation)
        results = _primitives.forward(_primitives.prepare(operands), options)
    query = operands["query"]
    out = explicit.placed_like(results["out"], query, (0, 1, 2, None))
    return out, explicit.placed_like(results["lse"], query, (0, 2, 1))


def is_empty(operands: Arrays) -> bool:
    needed = operands.keys() & {"query", "value", "page_table"}
    return any(0 in operands[name].shape for name in needed)


def for_primitives(operands: Arrays, options: Options, implementation: Implementation) -> Options:
    """Settles while tracing what takes plain JAX on every platform."""
    if implementation == "xla":
        return dataclasses.replace(options, in_plain_jax=True)
    if (dtype := operands["query"].dtype) not in _backends.KERNEL_DTYPES:
        reason = f"no kernel takes {dtype}"
    elif "score_scales" in operands:
        reason = "no kernel takes a scale that varies within a sequence"
    else:
        return options
    _backends.fall_back(reason, required=options.requires_kernel, warn=_backends.on_gpu())
    return dataclasses.replace(options, in_plain_jax=True)
