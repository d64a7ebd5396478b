"""Ring attention on four host devices, judged like any other call or by the unsharded one."""

import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Var, jaxprs_in_params
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_attn
from jax_attn._ring.layout import Ring
from tests.cases import Case, assert_close, assert_right, normal
from tests.meshes import collectives_in, cpu_mesh, kernel_shapes
from tests.oracle import Results
from tests.toolchain import ROOT

B, T, N = 2, 96, 4
TOKENS = P(None, "ring")
LAYOUTS = ("contiguous", "zigzag")
on_both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def shards_of(layout, devices=4, **options):
    """Takes and gives arrays in the layout's order."""

    def on_shard(query, key, value, segment_ids, traced):
        return jax_attn.ring_attention(
            query,
            key,
            value,
            axis_name="ring",
            layout=layout,
            segment_ids=segment_ids,
            **options | traced,
        )

    mapped = jax.shard_map(
        on_shard, mesh=cpu_mesh(ring=devices), in_specs=(*[TOKENS] * 4, P()), out_specs=TOKENS
    )
    return lambda *inputs, segment_ids=None, **traced: mapped(*inputs, segment_ids, traced)


def whole(layout, devices=4, **options):
    """The same on arrays in their natural order, and so like `dot_product_attention`."""

    def order_of(x):
        length = x.shape[1]
        return jax_attn.zigzag_order(length, devices) if layout == "zigzag" else np.arange(length)

    def attention(*inputs, segment_ids=None, **traced):
        inputs, segment_ids = jax.tree.map(lambda x: x[:, order_of(x)], (inputs, segment_ids))
        out = shards_of(layout, devices, **options)(*inputs, segment_ids=segment_ids, **traced)
        return out[:, order_of(out).argsort()]

    return attention


def step_of(attention):
    def step(*inputs):
        out, pull_back = jax.vjp(attention, *inputs)
        return out, pull_back(jnp.sin(out))

    return jax.jit(step)


SEGMENTS = np.random.default_rng(0).integers(0, 9, (B, T // 6), np.int32).repeat(6, 1)
CALLS = {
    "full": {},
    "causal": {"is_causal": True},
    "causal window": {"is_causal": True, "local_window_size": 30},
    "window on both sides": {"local_window_size": (5, 20)},
    "window far behind": {"local_window_size": (60, -50)},
    "segments": {"is_causal": True, "segment_ids": SEGMENTS},
    "more keys": {"keys": 160, "is_causal": True, "query_offset": 64, "value_head_size": 8},
    "everything traced": {
        "local_window_size": (np.int32(40), np.int32(3)),
        "query_offset": np.array([-5, 9], np.int32),
        "query_seq_lengths": np.array([T, 50], np.int32),
        "key_value_seq_lengths": np.array([13, 2**31 - 1], np.int32),
        "segment_ids": (SEGMENTS % 2, SEGMENTS[::-1] % 3),
        "sinks": normal(0, (N,), "float32"),
        "logits_soft_cap": 2.0,
        "dropout_rate": 0.3,
        "dropout_rng": jax.random.key(1),
    },
    "three devices, bfloat16": {"devices": 3, "is_causal": True, "dtype": "bfloat16"},
    "one device": {"devices": 1, "is_causal": True},
    "plain JAX": {"devices": 2, "is_causal": True, "implementation": "xla"},
}


@on_both_layouts
@pytest.mark.parametrize("name", CALLS)
def test_output_and_gradients(name, layout):
    call = {"keys": T, "dtype": "float32"} | CALLS[name]
    devices = call.pop("devices", 4)
    case = Case.draw(B, T, heads=N, key_heads=2, head_size=16, **call)
    case = case.replace(d_lse=0 * case.d_lse)
    traced = {
        name: x for name, x in case.options.items() if hasattr(jax.tree.leaves(x)[0], "shape")
    }
    static = {name: x for name, x in case.options.items() if name not in traced}

    @jax.jit
    def step(inputs, traced):
        def attention(query, key, value, sinks):
            return whole(layout, devices, **static)(query, key, value, **traced | {"sinks": sinks})

        out, pull_back = jax.vjp(attention, *inputs, traced.get("sinks"))
        return out, pull_back(case.d_out)

    out, (*gradients, d_sinks) = jax.device_get(step(case.inputs, traced))
    assert_right(case, Results(out, case.run().lse, *gradients, None, d_sinks))


INPUTS = Case.draw(B, 32, 32, N, 2, 8, dtype="float32").inputs
unsharded = functools.partial(jax_attn.dot_product_attention, is_causal=True)
TRANSFORMATIONS = {
    "scale": lambda f: lambda *x: jax.grad(lambda s: jnp.sin(f(*x, scale=s)).sum())(0.4),
    "vmap": lambda f: lambda q, *x: jax.vmap(step_of(f), (0, None, None))(jnp.stack([q, -q]), *x),
    "forward over reverse": lambda f: lambda *x: jax.jvp(step_of(f), x, tuple(map(jnp.cos, x))),
    "reverse over reverse": lambda f: jax.grad(
        lambda *x: (step_of(f)(*x)[1][1] ** 2).sum(), (0, 2)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_same_as_unsharded(name):
    layout = "contiguous" if "over" in name else "zigzag"  # which is slower to compile
    got, want = (
        jax.jit(TRANSFORMATIONS[name](f))(*INPUTS)
        for f in (whole(layout, is_causal=True), unsharded)
    )
    assert_close(got, want, "float32")


@pytest.mark.parametrize(("keys", "channels"), [(32, 8), (0, 8), (32, 0)])
def test_over_an_axis_of_vmap_and_with_empty_axes(keys, channels):
    def on_one_device(*inputs):
        shards = (x.reshape(B, 2, x.shape[1] // 2, *x.shape[2:]) for x in inputs)
        ring = functools.partial(jax_attn.ring_attention, axis_name="ring", is_causal=True)
        return jax.lax.collapse(jax.vmap(ring, 1, 1, axis_name="ring")(*shards), 1, 3)

    query, key, value = INPUTS
    inputs = query[..., :channels], key[:, :keys, :, :channels], value[:, :keys]
    assert_close(step_of(on_one_device)(*inputs), step_of(unsharded)(*inputs), "float32")


def test_padding_that_is_nan_reaches_nothing():
    lengths = dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), np.array([11, 0]))
    is_live = np.arange(32)[None, :, None, None] < np.array([11, 0])[:, None, None, None]
    poisoned = [np.where(is_live, x, np.nan) for x in INPUTS]
    got = step_of(functools.partial(whole("zigzag", is_causal=True), **lengths))(*poisoned)
    assert_close(got, step_of(functools.partial(unsharded, **lengths))(*INPUTS), "float32")


@pytest.mark.filterwarnings("ignore:jax_attn is using plain JAX")
def test_float64_and_segment_ids_beyond_32_bits():
    with jax.enable_x64():
        ids = jnp.arange(B * 32).reshape(B, 32) // 13 << 32
        inputs = [x.astype(np.float64) for x in INPUTS]
        got, want = (
            step_of(functools.partial(f, segment_ids=ids))(*inputs)
            for f in (whole("contiguous", is_causal=True), unsharded)
        )
        np.testing.assert_allclose(got[1][1], want[1][1], atol=1e-12)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("axis_name", "manual", "spec"),
    [
        ("x", {"x", "y"}, P(None, "x", "y")),
        ("x", {"x"}, P(None, "x", "y")),
        (("y", "x"), {"x", "y"}, P(None, ("y", "x"))),
    ],
    ids=["beside heads", "beside heads left to the compiler", "over two axes"],
)
def test_on_a_mesh_of_two_axes(axis_type, axis_name, manual, spec):
    own = spec if len(manual) == 2 else P(None, "x")
    ring = functools.partial(jax_attn.ring_attention, axis_name=axis_name, is_causal=True)
    with jax.numpy_rank_promotion("raise"), jax.set_mesh(cpu_mesh(axis_type)):
        step = step_of(jax.shard_map(ring, axis_names=manual, in_specs=own, out_specs=own))
        sharded = jax.device_put(INPUTS, spec)
        compiled = step.lower(*sharded).compile()
        got = compiled(*sharded)
    assert_close(got, step_of(unsharded)(*INPUTS), "float32")
    assert {np.prod(shape) for shape in kernel_shapes(compiled)} == {INPUTS[0].size // 4}


def compiled_step(layout, devices, shard):
    array = jax.ShapeDtypeStruct((1, devices * shard, 2, 32), jnp.float32)
    return step_of(shards_of(layout, devices, is_causal=True)).lower(*[array] * 3).compile()


@on_both_layouts
def test_memory_follows_the_shard_and_only_neighbours_talk(layout):
    short, long = (compiled_step(layout, 4, shard) for shard in (2**10, 2**14))
    sizes = [x.memory_analysis().temp_size_in_bytes for x in (short, long)]
    assert sizes[1] < 16.5 * sizes[0]
    assert collectives_in(long) == {"collective-permute"}


LONGER_RINGS = """
import jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 16)
from tests.ring.test_ring import LAYOUTS, compiled_step
for layout in LAYOUTS:
    print(*(compiled_step(layout, n, 2**14).memory_analysis().temp_size_in_bytes for n in (4, 16)))
"""


def test_memory_does_not_grow_with_the_ring():
    output = subprocess.check_output([sys.executable, "-c", LONGER_RINGS], cwd=ROOT, text=True)
    of_four, of_sixteen = np.array(output.split(), int).reshape(len(LAYOUTS), 2).T
    np.testing.assert_allclose(of_sixteen, of_four, rtol=0.01)


def equations_in(jaxpr, primitive):
    for equation in jaxpr.eqns:
        if equation.primitive.name == primitive:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_in(inner, primitive)


def depends(jaxpr, later, earlier):
    """Whether any primitive whose name begins with `later` needs a result of such an `earlier`."""
    tainted = set()
    for equation in jaxpr.eqns:
        is_fed = any(isinstance(x, Var) and x in tainted for x in equation.invars)
        if is_fed and equation.primitive.name.startswith(later):
            return True
        if is_fed or equation.primitive.name.startswith(earlier):
            tainted.update(equation.outvars)
    return False


@on_both_layouts
def test_within_a_step_transfers_and_kernels_do_not_wait_for_each_other(layout):
    program = jax.make_jaxpr(step_of(shards_of(layout, is_causal=True)))(*INPUTS)
    steps = [loop.params["jaxpr"].jaxpr for loop in equations_in(program.jaxpr, "scan")]
    assert len(steps) == 2
    for step in steps:
        assert list(equations_in(step, "ppermute"))
        assert not depends(step, "ppermute", "jax_attn")
        assert not depends(step, "jax_attn", "ppermute")
    assert depends(steps[1], "add", "ppermute")


def test_checkpoint_policy_spares_the_second_trip():
    def forward_calls(policy):
        layer = jax.checkpoint(lambda *x: jnp.sin(shards_of("contiguous")(*x)), policy=policy)
        return len(re.findall("jax_attn_forward", str(jax.make_jaxpr(step_of(layer))(*INPUTS))))

    assert (forward_calls(jax_attn.checkpoint_policy), forward_calls(None)) == (3, 6)


@pytest.mark.parametrize("shards", [1, 2, 5])
def test_zigzag_gives_every_device_the_same_causal_work_in_every_step(shards):
    order = jax_attn.zigzag_order(60, shards).reshape(shards, -1)
    assert sorted(order.ravel()) == list(range(60))
    for distance in range(shards):
        visitors = np.roll(order, distance, axis=0)
        assert len(set((visitors[:, None, :] <= order[:, :, None]).sum((1, 2)))) == 1


@pytest.mark.parametrize("chunks", [1, 2])
def test_a_window_shortens_the_trip_to_what_brute_force_finds(chunks):
    devices, random = 6, np.random.default_rng(0)
    for _ in range(200):
        sizes = random.integers(1, 5, 2)
        lower, upper = np.sort(random.integers(-30, 30, 2))
        rows, columns = (
            (
                jax_attn.zigzag_order(2 * devices * size, devices)
                if chunks == 2
                else np.arange(devices * size)
            ).reshape(devices, -1)
            for size in sizes
        )
        apart = [np.roll(columns, d, 0)[:, None] - rows[:, :, None] for d in range(devices)]
        needed = {d for d, x in enumerate(apart) if ((lower <= x) & (x <= upper)).any()}
        shortest = (
            min(max((d - first) % devices for d in needed) + 1 for first in needed) if needed else 1
        )
        trip = Ring(("ring",), ("ring",), tuple(range(devices)), chunks).distances(
            *sizes, lower, upper
        )
        assert needed <= {d % devices for d in trip}
        assert len(trip) == shortest


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jax_attn.ring_attention(*INPUTS, axis_name="x"), ValueError, "enclosing jax.sh"),
        (lambda: shards_of("striped")(*INPUTS), ValueError, "layout must be one of"),
        (lambda: shards_of("zigzag")(*(x[:, :12] for x in INPUTS)), ValueError, "even number"),
        (lambda: shards_of("zigzag", scale=np.ones(8))(*INPUTS), ValueError, "scale must be one"),
        (lambda: jax_attn.zigzag_order(12, 4), ValueError, r"multiple of 2 \* shards = 8, got 12"),
        (lambda: jax_attn.zigzag_order(12, 0), ValueError, "shards must be at least 1"),
        (lambda: jax_attn.zigzag_order(12.0, 2), TypeError, "length must be an integer"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
