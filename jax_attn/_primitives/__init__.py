"""The three primitives behind attention, and their rules.

`forward` gives (out, lse). Its JVP binds `tangent`, which is linear in the tangents, and the
transpose of that is `backward`. So `grad` is one forward and one backward kernel, and unlike a
`custom_vjp` this leaves forward mode and higher orders open.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._options import Options
from jax_attn._primitives import autodiff, batching, definitions, lowering

autodiff.register()
batching.register()
lowering.register()


def attention(operands: dict[str, Array], options: Options) -> tuple[Array, Array]:
    """Returns the output, (B, T, N, Hv), and the log-sum-exp, (B, N, T)."""
    narrow = {
        name: operands[name].astype(jnp.float32) for name in ("scales", "sinks") if name in operands
    }
    results = definitions.forward(_vary_alike(operands | narrow), options)
    return results["out"], results["lse"]


def _vary_alike(operands: dict[str, Array]) -> dict[str, Array]:
    """Under `shard_map`, a replicated operand's gradient is summed only if it is cast like this."""
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in operands.items()}
    everywhere = frozenset().union(*varying.values())
    return {
        name: jax.lax.pcast(x, tuple(sorted(everywhere - varying[name], key=str)), to="varying")
        for name, x in operands.items()
    }
