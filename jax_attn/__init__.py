"""Fast attention for JAX."""

import pkgutil

# In the repository's root this folder shadows the installed one, which has the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from jax_attn._attention import attention_with_lse, dot_product_attention
from jax_attn._varlen import varlen_attention

__version__ = "0.1.0"
__all__ = ["attention_with_lse", "dot_product_attention", "varlen_attention"]
