"""Every option of attention, in the one place that declares it in Python.

An option is a keyword here, with its type and its default. If it is known while tracing, it is
also a field of `Options`, which checks it and names its attribute in the custom call. If it is an
array, it becomes an operand (operands.py). `dot_product_attention` documents them all.
"""

import dataclasses
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, Self, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import Precision, PrecisionLike
from jax.typing import ArrayLike

from jax_attn._spec import dropout, precision
from jax_attn._spec.block_mask import BlockMask
from jax_attn._spec.conversions import INT32_MAX, static_flag
from jax_attn._spec.functions import Function
from jax_attn._spec.operands import REMAINDER, RESULTS
from jax_attn._spec.program import Program

Implementation = Literal["fused", "cudnn", "xla"] | None
CacheLayout = Literal["tokens_first", "heads_first"]
ScoreMod = Callable[[Array, Array, Array, Array, Array], ArrayLike]
MaskMod = Callable[[Array, Array, Array, Array], ArrayLike]
OneOrPair = ArrayLike | tuple[ArrayLike, ArrayLike] | None
Window = ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None

_IMPLEMENTATIONS = (None, "fused", "cudnn", "xla")
_ROUNDINGS = ("rtne", "rtna", "rtz")  # in the order of cpp/core/element.h
_LARGEST_CAP = 1e30  # beyond it a cap changes no logit, and dividing by it would underflow


class _Everywhere(TypedDict, total=False):
    scale: Annotated[ArrayLike | None, None]
    local_window_size: Annotated[Window, None]
    implementation: Annotated[Implementation, None]
    logits_soft_cap: Annotated[float | None, None]
    sinks: Annotated[ArrayLike | None, None]
    precision: Annotated[PrecisionLike, None]
    reproducible: Annotated[bool, False]
    score_mod: Annotated[ScoreMod | None, None]


class _WithoutPages(_Everywhere, total=False):
    is_causal: Annotated[bool, False]
    rounding: Annotated[Literal["rtne", "rtna", "rtz"], "rtne"]


class _Dropout(TypedDict, total=False):
    dropout_rate: Annotated[float, 0.0]
    dropout_rng: Annotated[ArrayLike | None, None]
    broadcast_dropout: Annotated[bool, False]


class _Quantize(TypedDict, total=False):
    quantize: Annotated[Literal["fp8"] | None, None]


class _QueryLengths(TypedDict, total=False):
    query_seq_lengths: Annotated[ArrayLike | None, None]


class _PaddedBatch(_QueryLengths, total=False):
    key_value_seq_lengths: Annotated[ArrayLike | None, None]
    segment_ids: Annotated[OneOrPair, None]


class _Pattern(TypedDict, total=False):
    mask: Annotated[MaskMod | BlockMask | None, None]


class _Offset(TypedDict, total=False):
    query_offset: Annotated[ArrayLike, 0]


class RaggedKeywords(_Everywhere, total=False):
    is_causal: Annotated[bool, True]
    draft_mask: Annotated[ArrayLike | None, None]
    cache_layout: Annotated[CacheLayout, "tokens_first"]
    value_size: Annotated[int | None, None]


class PagedKeywords(RaggedKeywords, _QueryLengths):
    pass


class VarlenKeywords(_WithoutPages, _Dropout, _Quantize, _Pattern):
    pass


class LayerKeywords(_WithoutPages, _PaddedBatch, _Quantize, _Pattern):
    pass


class PerCallKeywords(LayerKeywords, _Offset, total=False):
    bias: Annotated[ArrayLike | None, None]


class RingKeywords(_WithoutPages, _PaddedBatch, _Dropout, _Offset, _Pattern):
    pass


class Keywords(_WithoutPages, _PaddedBatch, _Dropout, _Offset, _Quantize):
    """All but those of pages, and the mask, which is an argument of its own beside these."""


@dataclasses.dataclass(frozen=True)
class Options:
    """What is known of a call while tracing. Query i sees key j when `i + lower <= j <= i + upper`.

    The operands `scales` and `bands`, where present, take the place of the first three.
    """

    scale: float = 1.0
    lower: int = -INT32_MAX
    upper: int = INT32_MAX
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    precision: Precision | None = None  # of float32 inputs only
    reproducible: bool = False
    quantize: str | None = None  # of the forward primitive only
    rounding: str = "rtne"  # of the forward primitive, in bfloat16 only
    score_function: Function | None = None  # which includes the soft cap and the bias
    mask_function: Function | None = None
    block_shape: tuple[int, int] | None = None  # of the operands that have blocks
    max_logits: bool = False  # of the forward primitive only
    # Of the output, unless plain values give it. Without any values, they are the keys' first.
    value_size: Any = None
    requires_kernel: bool = False
    expands_mask: bool = False  # a kernel gets the mask function's results, and not the function
    in_plain_jax: bool = False  # on every platform
    # Of plain JAX, while lowering. Nothing will differentiate it further, and it is to be fast.
    replaces_kernel: bool = False
    # Of the derivatives: the keys are only some of those that gave `out` and `lse`.
    is_part: bool = False
    # Of the backward primitive: which of the gradients that cost extra work it is to give.
    extra_gradients: tuple[str, ...] = ()

    @classmethod
    def of(cls, keywords: Mapping[str, Any], dtype: Any) -> Self:
        """Checks all keywords that cannot be arrays."""
        level = precision.level(keywords["precision"])
        rounding = checked_rounding(keywords["rounding"])
        return cls(
            soft_cap=_soft_cap(keywords["logits_soft_cap"]),
            dropout_rate=dropout.checked_rate(keywords["dropout_rate"]),
            precision=level if dtype == jnp.float32 else None,
            reproducible=static_flag(keywords["reproducible"], "reproducible"),
            quantize=checked_quantize(keywords["quantize"]),
            rounding=rounding if dtype == jnp.bfloat16 else "rtne",
            requires_kernel=_implementation(keywords["implementation"]) in ("fused", "cudnn"),
        )

    @property
    def is_nonlinear(self) -> bool:
        """Whether something with a slope of its own acts on the scaled scores."""
        function = self.score_function
        is_additive = function is None or (isinstance(function, Program) and function.slope is None)
        return self.soft_cap is not None or not is_additive

    def forward_results(self, operands: Collection[str]) -> tuple[str, ...]:
        may_be_far = "bias" in operands or self.score_function is not None
        return (*RESULTS, *[REMAINDER] * may_be_far, *["max_logits"] * self.max_logits)

    def attributes(self) -> dict[str, Any]:
        """Those that say nothing are left out, so that the program also runs on older releases."""
        optional = {
            "soft_cap": np.float32(self.soft_cap or 0),
            "reproducible": self.reproducible,
            "is_part": self.is_part,
            "full_precision": self.precision is Precision.HIGHEST,
            "fp8": self.quantize == "fp8",
            "or_16_bits": self.quantize == "fp8" and not self.reproducible,
            "rounding": np.int32(_ROUNDINGS.index(self.rounding)),
            "block_queries": self.block_shape and np.int32(self.block_shape[0]),
            "block_keys": self.block_shape and np.int32(self.block_shape[1]),
        }
        attributes: dict[str, Any] = {
            "scale": np.float32(self.scale),
            "lower": np.int32(self.lower),
            "upper": np.int32(self.upper),
        }
        if self.dropout_rate:
            attributes["dropout_threshold"] = dropout.threshold(self.dropout_rate)
            attributes["dropout_gain"] = np.float32(dropout.gain(self.dropout_rate))
        return attributes | {name: x for name, x in optional.items() if x}


def _implementation(implementation: Any) -> str | None:
    if not isinstance(implementation, str | None) or implementation not in _IMPLEMENTATIONS:
        raise ValueError(
            f"implementation must be one of {_IMPLEMENTATIONS}, got {implementation!r}"
        )
    return implementation


def checked_rounding(rounding: Any) -> str:
    if not isinstance(rounding, str) or rounding not in _ROUNDINGS:
        raise ValueError(f"rounding must be one of {_ROUNDINGS}, got {rounding!r}")
    return rounding


def checked_quantize(quantize: Any) -> str | None:
    if quantize is not None and not (isinstance(quantize, str) and quantize == "fp8"):
        raise ValueError(f"quantize must be 'fp8' or None, got {quantize!r}")
    return "fp8" if quantize else None


def _soft_cap(cap: Any) -> float | None:
    if cap is None:
        return None
    if isinstance(cap, jax.core.Tracer):
        raise TypeError("logits_soft_cap must be a Python number, got a traced value")
    if not isinstance(cap, numbers.Real) and getattr(cap, "shape", None) != ():
        raise TypeError(f"logits_soft_cap must be a number or None, got {cap!r}")
    limits = jnp.finfo(jnp.float32)
    if not float(limits.tiny) <= float(cap) <= float(limits.max):
        raise ValueError(f"logits_soft_cap must be positive and finite in float32, got {cap}")
    return float(cap) if cap <= _LARGEST_CAP else None
