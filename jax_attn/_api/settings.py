"""What JAX's own functions need to be told about these kernels."""

import jax

from jax_attn._mlp import TARGET as SWIGLU_TARGET
from jax_attn._primitives import RESIDUAL_NAME, TARGETS
from jax_attn._primitives.append import TARGET as APPEND_TARGET

# For `jax.checkpoint`: keeps each call's output and log-sum-exp, so that no kernel runs twice.
checkpoint_policy = jax.checkpoint_policies.save_only_these_names(RESIDUAL_NAME)

# For `jax.export.export`, which refuses custom calls that it does not know to be stable.
EXPORT_DISABLED_CHECKS = tuple(
    map(jax.export.DisabledSafetyCheck.custom_call, (*TARGETS, APPEND_TARGET, SWIGLU_TARGET))
)
