"""What the conformance suite needs to know of the kernels under test."""

import jax


class NativeBackend:
    def __init__(self):
        self.is_gpu = jax.default_backend() == "gpu"
        self.dtypes = ("bfloat16", "float16") + (() if self.is_gpu else ("float32",))
        self.largest_head_size = 256 if self.is_gpu else 320
