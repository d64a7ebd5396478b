"""The plan's workspace is what the launcher takes, and the bound for symbolic sizes covers it."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest

import jax_attn
from jax_attn._backends import BACKENDS
from tests.plan.calls import FEATURES, Shapes
from tests.sim import backend as simulator
from tests.sim.cdna import backend as interpreter
from tests.sim.standing_in import with_workspace

PIECE_FLOATS = 64  # pieces of the workspace come in multiples of this
GPUS = [(90, 3), (90, 16), (86, 5), (100, 4), (90, 40), (80, 2)]


def affordable(seed, most_products, features=FEATURES):
    """Long on one side or with many heads, but not all at once, which takes minutes to simulate."""
    drawn = (Shapes.drawn(f"{seed} {attempt}", 1400, features) for attempt in itertools.count())
    return next(
        x for x in drawn if x.batch * x.heads * x.queries * x.keys * x.head_size < most_products
    )


def assert_takes_just_the_plan(shapes, on_device, launches_of):
    """With more room the launches stay as they are, and with any less they cannot."""
    case, operation, planned = shapes.case(), shapes.operations[-1], []

    def launches_with(extra_floats):
        def change(own, floats):
            if own != operation:
                return floats
            planned.append(floats)
            return floats + extra_floats

        with pytest.MonkeyPatch.context() as monkeypatch, on_device():
            with_workspace(monkeypatch, change)
            return launches_of(case.run if shapes.trains else case.run_forward)

    as_planned = launches_with(0)
    assert launches_with(2**22) == as_planned
    if planned[0] >= PIECE_FLOATS:
        try:
            outcome = launches_with(-PIECE_FLOATS)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            outcome = str(error)
        assert outcome != as_planned
        assert isinstance(outcome, list) or "bytes too small" in outcome


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.thorough] * (x >= 12)) for x in range(36)]
)
def test_simulated_cuda_launcher_takes_what_was_planned(seed):
    capability, multiprocessors = GPUS[seed % len(GPUS)]

    def launches_of(run):
        sizes = ("blocks", "threads", "shared_bytes")
        return [[launch[size] for size in sizes] for launch in simulator.launches_of(run)]

    assert_takes_just_the_plan(
        affordable(seed, 6e7),
        lambda: simulator.simulated_gpu(
            compute_capability=capability, multiprocessors=multiprocessors
        ),
        launches_of,
    )


@pytest.mark.parametrize(
    ("key_heads", "options", "is_split"),
    [
        (4, {"is_causal": True}, True),
        (16, {"is_causal": True}, False),
        (4, {"is_causal": True, "local_window_size": (1023, 0)}, False),
        (4, {"is_causal": True, "key_value_seq_lengths": np.full(4, 100, np.int32)}, False),
        (4, {}, False),
    ],
)
def test_a_group_is_split_where_its_blocks_would_drift_out_of_l2(key_heads, options, is_split):
    query, key = (jax.ShapeDtypeStruct((4, 8192, n, 128), "bfloat16") for n in (64, key_heads))
    step = jax.grad(lambda *x: jax_attn.dot_product_attention(*x, **options).sum(), (0, 1, 2))
    _, backward = jax_attn.explain(step, query, key, key, device="sm90")
    assert ("RoundKeySums" in " ".join(backward.launches)) == is_split


@pytest.mark.parametrize(("sequences", "is_split"), [(8, True), (128, False)])
def test_only_a_pack_of_long_sequences_drifts(sequences, is_split):
    tokens = 264 * 128  # whole waves, which no split could fill better
    query, key = (jax.ShapeDtypeStruct((tokens, n, 128), "bfloat16") for n in (64, 4))
    offsets = np.linspace(0, tokens, sequences + 1, dtype=np.int32)
    attend = functools.partial(jax_attn.varlen_attention, is_causal=True)
    step = jax.grad(lambda *x: attend(*x, offsets).sum(), (0, 1, 2))
    *_, backward = jax_attn.explain(step, query, key, key, device="sm90")
    assert ("RoundKeySums" in " ".join(backward.launches)) == is_split


@pytest.mark.parametrize("seed", range(8))
def test_simulated_rocm_launcher_takes_what_was_planned(seed):
    drawn, size = affordable(seed, 2e7), (64, 256)[seed // 2 % 2]
    shapes = dataclasses.replace(drawn, head_size=size, value_size=size, dtype="bfloat16")
    gpu = functools.partial(
        interpreter.interpreted_gpu, architecture=interpreter.ARCHITECTURES[seed % 2]
    )
    assert_takes_just_the_plan(shapes, gpu, lambda run: (run(), interpreter.launches())[1])


@pytest.mark.parametrize(
    ("platform", "family"), [("cuda", ""), ("cuda", "sm100"), ("cuda", "sm120"), ("rocm", "")]
)
def test_bound_for_symbolic_sizes_is_enough(platform, family, monkeypatch):
    monkeypatch.setenv("JAX_ATTN_KERNELS", family)
    backend, planned = BACKENDS[platform], 0
    for seed in range(2000):
        shapes = Shapes.drawn(seed, 2 ** (8 + seed % 10), (*FEATURES, "fp8", "pages"))
        if seed % 3 == 0 and set(shapes.features) <= {"pages", "cap", "causal"}:
            shapes = dataclasses.replace(
                shapes, features=(*shapes.features, "int8-cache"), trains=False
            )
        if seed % 5 == 0:
            shapes = dataclasses.replace(shapes, head_size=512 + seed % 2 * 64, value_size=512)
        if seed % 4 == 0 and not shapes.features:
            shapes = dataclasses.replace(
                shapes,
                queries=shapes.queries % 999 + 1,
                keys=shapes.keys % 4999 + 1,
                features=("selected",),
            )
        for operation in shapes.operations:
            bound = shapes.workspace_bound(operation)
            for plan in backend.plans(shapes.call(operation), backend.usual_devices()):
                # The backward pass over selected keys takes as many lists as there is room for.
                fills_room = operation == "backward" and "selected" in shapes.features
                needed = min(plan.workspace_bytes, 2**28) if fills_room else plan.workspace_bytes
                assert needed <= 4 * bound, (operation, shapes)
                planned += plan.workspace_bytes > 0
    assert planned > 300
