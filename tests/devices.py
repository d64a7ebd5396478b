"""What the default device is, and what lowering takes it to be."""

import jax

from jax_attn import _backends

_CAPABILITY = getattr(jax.devices()[0], "compute_capability", None)
IS_HOPPER = _CAPABILITY == "9.0"
IS_BLACKWELL = _CAPABILITY in ("10.0", "10.3")
IS_SM120 = _CAPABILITY == "12.0"


def pretend_gpu(monkeypatch, compute_capability, built=("80", "90")):
    cuda = _backends.BACKENDS["cuda"]
    monkeypatch.setattr(cuda, "local_gpus", lambda: {(compute_capability, 132)})
    monkeypatch.setattr(cuda, "built_architectures", lambda: " ".join(built))
