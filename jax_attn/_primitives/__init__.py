"""The three primitives behind attention, and their rules.

`forward` gives (out, lse). Its JVP binds `tangent`, which is linear in the tangents, and the
transpose of that is `backward`. So `grad` is one forward and one backward kernel, and unlike a
`custom_vjp` this leaves forward mode and higher orders open.
"""

from jax_attn._backends import BACKENDS, convention
from jax_attn._primitives import autodiff, definitions
from jax_attn._primitives.autodiff import RESIDUAL_NAME
from jax_attn._primitives.definitions import backward, forward
from jax_attn._sharding import manual
from jax_attn._spec.operands import Arrays, wide_dtype

__all__ = ["RESIDUAL_NAME", "TARGETS", "backward", "forward", "prepare"]

TARGETS = tuple(map(BACKENDS["cpu"].target, convention.OPERATIONS))

autodiff.register()
definitions.register()


def prepare(operands: Arrays) -> Arrays:
    """Gives the operands the types that the primitives take."""
    wide = wide_dtype(operands["query"])
    factors = {
        name: operands[name].astype(wide) for name in ("scales", "sinks") if name in operands
    }
    return manual.vary_alike(operands | factors)
