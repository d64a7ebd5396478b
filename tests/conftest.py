import collections
import os
import re

# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# And the cores, for which the oracle's threads would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jax_attn import _backends

jax.config.update("jax_num_cpu_devices", 4)
# Under pytest's deep stack, giving every operation its traceback slows lowering.
jax.config.update("jax_traceback_in_locations_limit", 0)
pytest.register_assert_rewrite("tests.cases")

# These get every so-many-th case of each test. Two have run on hardware, and sm103 differs from
# sm100 in a few instructions.
CONFORMANCE_STRIDES = {"simulated-sm80": 8, "simulated-sm90": 4, "simulated-sm103": 4}
BACK_END = re.compile(r"(?<=\[)(native|simulated)(-(sm|gfx)\d+)?")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    cases = collections.Counter()
    for item in items:
        for backend, stride in CONFORMANCE_STRIDES.items():
            if item.path.parent.name == "conformance" and backend in item.name:
                if cases[backend, item.originalname] % stride != 0:
                    item.add_marker(pytest.mark.full)
                cases[backend, item.originalname] += 1
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    _put_back_ends_side_by_side(items)


def _put_back_ends_side_by_side(items):
    """So that they share a case's references."""
    places = {}
    items.sort(key=lambda x: places.setdefault(BACK_END.sub("", x.nodeid), len(places)))


@pytest.fixture(autouse=True)
def _no_warning_given_yet():
    """Each is given once in a process, so a test that ignores one would hide it from the next."""
    _backends.warn_once.cache_clear()


@pytest.fixture
def fresh_warnings():
    """They are given only while a program is traced or lowered."""
    jax.clear_caches()


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(tmp_path_factory):
    """All back ends are judged against the same baselines, and the simulator clears caches."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    compilation_cache.reset_cache()
