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
from tests import sampling
from tools import build_platform

HAS_GPU = build_platform.local_platform() != "cpu"

# Unoptimised, XLA compiles for the CPU twice as fast, and most programs here run once.
if not HAS_GPU:
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    flags += " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
    os.environ.setdefault("XLA_FLAGS", flags)

jax.config.update("jax_num_cpu_devices", 4)
# Under pytest's deep stack, giving every operation its traceback slows lowering.
jax.config.update("jax_traceback_in_locations_limit", 0)
pytest.register_assert_rewrite("tests.cases")

# The share of each test's cases that a back end without hardware gets: by default, and with
# --thorough. Two have run on hardware, and sm103 differs from sm100 in a few instructions.
SHARES = {
    "simulated-sm80": (1 / 32, 1 / 24),
    "simulated-sm90": (1 / 16, 1 / 12),
    "simulated-sm100": (1 / 16, 1 / 12),
    "simulated-sm103": (1 / 32, 1 / 32),
    "simulated-sm120": (1 / 8, 1),
    "simulated-gfx942": (1 / 32, 1 / 12),
    "simulated-gfx950": (1 / 32, 1 / 16),
}
COSTLY_SHARE = 1 / 4
BACK_END = re.compile(r"(?<=\[)(native|simulated)(-(sm|gfx)\d+)?")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run a larger sample, as CI does")
    parser.addoption("--full", action="store_true", help="run every test")
    parser.addoption("--share", type=float, default=1, help="run this share of the sample")


def pytest_report_header():
    return f"sample: SAMPLE_SEED={sampling.seed()}"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    is_thorough = config.getoption("--thorough")

    def share_of(item):
        if item.get_closest_marker("full") or (
            item.get_closest_marker("thorough") and not is_thorough
        ):
            return "", 0
        backend = BACK_END.search(item.nodeid)
        name = backend and backend[0]
        is_sampled = name in SHARES and (item.path.parent.name == "conformance" or not is_thorough)
        share = SHARES[name][is_thorough] if is_sampled else 1
        if item.get_closest_marker("costly") and not HAS_GPU:
            share = min(share, COSTLY_SHARE)
        return f"{item.path.name} {item.originalname} {name}", share * config.getoption("--share")

    if not config.getoption("--full"):
        left_out = sampling.left_out(items, share_of)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    _put_back_ends_side_by_side(items)


def _put_back_ends_side_by_side(items):
    """So that they share a case's references."""
    places = {}
    items.sort(key=lambda x: places.setdefault(BACK_END.sub("", x.nodeid), len(places)))


@pytest.fixture(autouse=True)
def _no_warning_given_yet():
    """Each is given once in a process, so a test that ignores one would hide it from the next."""
    _backends.notices.given.clear()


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
