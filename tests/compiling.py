"""Most of a conformance test's time would go into LLVM, for code that runs once."""

import jax

QUICKLY = {}
if jax.default_backend() == "cpu":
    QUICKLY["xla_backend_optimization_level"] = 0
    if jax.__version_info__ < (0, 11):
        QUICKLY["xla_cpu_use_fusion_emitters"] = False
