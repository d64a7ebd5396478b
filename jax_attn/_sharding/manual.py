"""Manual mesh axes, inside a `shard_map`, on which a call is already one shard's."""

import jax

from jax_attn._spec.operands import Arrays


def vary_alike(operands: Arrays) -> Arrays:
    """A replicated operand's gradient is summed only if it is cast like this."""
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in operands.items()}
    everywhere = frozenset().union(*varying.values())
    return {
        name: jax.lax.pcast(x, tuple(sorted(everywhere - varying[name], key=str)), to="varying")
        for name, x in operands.items()
    }
