import os

# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from tests.backends import NativeBackend

jax.config.update("jax_num_cpu_devices", 4)
pytest.register_assert_rewrite("tests.cases")


@pytest.fixture(scope="session")
def backend():
    """The kernels under test: those of the default device."""
    return NativeBackend()
