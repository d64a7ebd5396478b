"""Runs every instantiation of an attention kernel in the simulator, in every sample of the suite.

The plan says which kernels a call launches, so a few calls that reach them all can be picked from
thousands. Which few those are changes with the commit, and `--full` runs them all.
"""

import dataclasses
import functools
import itertools
import random
import re

import numpy as np
import pytest

from jax_attn._backends import native
from tests import sampling, tangents
from tests.cases import assert_right
from tests.fp8.judge import assert_right_in_fp8
from tests.pages import PagedCase, meaning_of, quantised
from tests.plan.calls import CACHES, PAGE_SIZE, Shapes
from tests.selections import SelectedCase
from tests.sim import backend as simulator

# Compute capability, multiprocessors, and the family that is chosen by hand.
GPUS = [(90, 4, 0), (86, 3, 0), (80, 3, 0), (100, 3, 100), (120, 3, 120)]
HEADS = [(32, 32), (64, 64), (72, 80), (96, 96), (128, 128), (192, 128), (256, 256)]
DTYPES = [("bfloat16",), ("float16",), ("float32",), ("float32", "highest")]
FEATURES = ["", "segments", "mask", "bias", "bias mask", "cap", "dropout", "bias cap dropout"]
FEATURES += ["reproducible", "reproducible cap"]


def candidates_of(head, dtype, precision):
    def shapes(queries, keys, heads, features="", trains=False, own_keys=False):
        sizes = (1, queries, keys, heads, heads if heads == 2 or own_keys else 1, *head)
        return Shapes(*sizes, dtype, (*features.split(), *precision), trains)

    yield from (shapes(70, 136, 1, features, trains=True) for features in FEATURES)
    yield shapes(70, 100, 1, trains=True)  # the narrow tiles
    yield from (shapes(70, keys, 1) for keys in (77, 120))  # narrower ones, and a wide one
    yield from (shapes(60, keys, 8) for keys in (77, 120))  # two heads in a block
    yield from (shapes(20, keys, 1, trains=True) for keys in (12, 24, 48, 77))  # few keys
    yield shapes(40, 136, 4, trains=True, own_keys=True)  # whole heads
    yield dataclasses.replace(shapes(24, 136, 1, "bias", trains=True), batch=5)  # which they share
    yield shapes(70, 136, 1, "tangent")
    yield shapes(256, 136, 8, trains=True)  # a group that is split between blocks
    yield from (shapes(190, 72, 4, features) for features in ("", "bias"))  # three consumers
    yield from (shapes(190, keys, 4) for keys in (90, 120))  # and their wider tiles
    yield from (shapes(rows, 2100, 1) for rows in (30, 190))  # split keys
    yield shapes(190, 2100, 5, own_keys=True)  # both
    yield shapes(500, 1030, 2)  # blocks in pairs
    yield from (shapes(rows, 300, 4, "mask") for rows in (1, 5))  # decoding
    yield from (
        shapes(40, 200, 1, features) for features in ("fp8 reproducible", "fp8 reproducible mask")
    )
    for features in ("reproducible", "reproducible cap"):  # serving
        yield shapes(5, 200, 4, features)
    yield shapes(40, 208, 4, "pages")
    yield shapes(5, 1100, 4, "reproducible")  # and its merge
    if head[0] % 64 == 0:
        yield from (shapes(rows, 200, 4, format) for rows in (2, 40) for format in CACHES)
        yield shapes(40, 200, 4, "fp8-cache cap")


def wide_candidates(dtype):
    def shapes(queries, keys, heads, head_size, features, trains=False):
        sizes = (1, queries, keys, heads, 1, head_size, 512)
        return Shapes(*sizes, dtype, tuple(features.split()), trains)

    yield from (shapes(70, 120, 1, 512, features, trains=True) for features in ("", "cap"))
    yield from (shapes(2, 100, 4, 576, x) for x in ("", "pages latent", "pages latent fp8-cache"))
    yield from (shapes(2, 40, heads, 576, "selected", trains=True) for heads in (4, 40, 70))


def candidates():
    for (dtype, *precision), head in itertools.product(DTYPES, HEADS):
        yield from candidates_of(head, dtype, precision)
    yield from wide_candidates("bfloat16")
    yield from wide_candidates("float16")
    yield Shapes(1, 20, 33000, 1, 1, 32, 32, "bfloat16", ("segments",), False)  # long rows of a map


@functools.cache
def launches_by_call():
    """Of the calls that run in kernels alone.

    A tangent that takes plain JAX reads no result of the forward kernel, so XLA drops that kernel.
    """
    launched = {}
    for shapes in candidates():
        calls = [shapes.call(operation) for operation in shapes.operations]
        for gpu in GPUS:
            device = native.plan.CudaDevice(*gpu[:2], "80 90 100 120")
            plans = [
                device.plan(x.operation, x.described({"family": np.int32(gpu[2])})) for x in calls
            ]
            if not any(plan.refusal for plan in plans):
                launched[gpu, shapes] = {name for plan in plans for name in plan.launches}
    return launched


@functools.cache
def cover():
    """Greedily: each next call is the one with the most new kernels for its cost."""
    launched = launches_by_call()
    rng = random.Random(sampling.seed())
    costs = {
        (gpu, x): rng.uniform(1, 2) * (1 + x.queries * x.keys * x.heads / 1e5)
        for gpu, x in launched
    }
    chosen, missing = set(), set().union(*launched.values())
    while missing:
        best = max(launched, key=lambda key: len(launched[key] & missing) / costs[key])
        chosen.add(best)
        missing -= launched[best]
    return chosen


@pytest.mark.parametrize(
    ("gpu", "shapes"),
    [pytest.param(*x, marks=() if x in cover() else pytest.mark.full) for x in launches_by_call()],
    ids=lambda x: f"sm{x[0]}" if type(x) is tuple else str(x),
)
def test_simulated_kernels_are_right(gpu, shapes, request, monkeypatch):
    capability, multiprocessors, family = gpu
    monkeypatch.setenv("JAX_ATTN_KERNELS", f"sm{family}" if family else "")
    settings = {"compute_capability": capability, "multiprocessors": multiprocessors}
    with simulator.simulated_gpu_for(request.node, **settings) as backend:
        if "fp8" in shapes.features:
            assert_right_in_fp8(shapes.case())
        elif "tangent" in shapes.features:
            tangents.assert_right(shapes.case())
        elif "selected" in shapes.features:
            SelectedCase.draw(shapes.keys, *shapes.sizes).assert_right()
        elif "pages" in shapes.features:
            _, queries, keys, *sizes, value_size, dtype = shapes.sizes
            more = {"dtype": dtype, "formats": [shapes.cache_format] * 2}
            if "highest" in shapes.features:
                more["precision"] = "highest"
            if "latent" in shapes.features:
                more["value_size"] = value_size
            else:
                sizes.append(value_size)
            paged = PagedCase.draw([keys], PAGE_SIZE, queries, *sizes, **more)
            assert_right(paged.case, paged.run())
        elif shapes.cache_format:
            case = shapes.case()
            key, value = (quantised(x, shapes.cache_format) for x in (case.key, case.value))
            results = dataclasses.replace(case, key=key, value=value).run_forward()
            assert_right(
                dataclasses.replace(case, key=meaning_of(key), value=meaning_of(value)), results
            )
        else:
            case = shapes.case()
            assert_right(case, None if shapes.trains else case.run_forward())
        planned = [name for plan in backend.planned for name in plan.launches]
        assert simulator.library().launches() == len(planned)
    assert launches_by_call()[gpu, shapes] == set(planned)


def test_simulated_calls_reach_every_kernel_that_is_compiled():
    """tests/mlp runs those of adaln_swiglu, tests/cli the probes, and test_append.py the rest."""
    compiled = simulator.library().kernels().decode().splitlines()
    of_attention = {
        name for name in compiled if not re.search("Swiglu|Activate|probes::|Append", name)
    }
    assert set().union(*map(launches_by_call().get, cover())) == of_attention
