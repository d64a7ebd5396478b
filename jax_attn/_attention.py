"""The public attention functions."""

from typing import Literal, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_attn import _arguments, _backends, _primitives, _reference

Implementation = Literal["fused", "cudnn", "xla"] | None
Window = ArrayLike | tuple[ArrayLike, ArrayLike] | None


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
    query_offset: ArrayLike = 0,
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
    query_offset: ArrayLike = 0,
) -> tuple[Array, Array]: ...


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
    query_offset: ArrayLike = 0,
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
      query_offset: an integer or (B,) integers, the position of query 0 among the keys.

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
        query_offset=query_offset,
    )
    if _arguments.static_flag(return_residual, "return_residual"):
        return out, jax.lax.stop_gradient(lse).astype(out.dtype)
    return out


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
    query_offset: ArrayLike = 0,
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
        query_offset=query_offset,
    )
    is_empty = any(0 in operands[name].shape for name in ("query", "value"))
    if implementation == "xla" or is_empty:
        out, lse = _reference.attention(options, **operands)
    elif reason := _beyond_every_kernel(operands):
        on_gpu = jax.default_backend() == "gpu"
        _backends.fall_back(reason, required=options.requires_kernel, on_gpu=on_gpu)
        out, lse = _reference.attention(options, **operands)
    else:
        out, lse = _primitives.attention(operands, options)

    added_axes = tuple(range(4 - max(jnp.asarray(query).ndim, 1)))
    return out.squeeze(added_axes), lse.swapaxes(1, 2).squeeze(added_axes)


def _beyond_every_kernel(operands: dict[str, Array]) -> str | None:
    if (dtype := operands["query"].dtype) not in _backends.KERNEL_DTYPES:
        return f"no kernel takes {dtype}"
    for name in ("bias", "mask"):
        if name in operands:
            return f"no kernel takes a {name}"
    if "scales" in operands and operands["scales"].ndim > 1:
        return "no kernel takes a scale that varies within a sequence"
    return None
