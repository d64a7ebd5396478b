"""adaln_swiglu under JAX's transformations. The simulator stands in for the kernels."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_attn
from tests.cases import assert_close
from tests.devices import pretend_gpu
from tests.meshes import collectives_in, cpu_mesh
from tests.mlp import oracle
from tests.sim.backend import simulated_gpu

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESH_TYPES = {"auto": AUTO, "explicit": EXPLICIT, "mixed": (EXPLICIT, AUTO)}


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def by_position(x, norm_weight, scale, shift, weight, index=None):
    return jax_attn.adaln_swiglu(x, norm_weight, scale, shift, weight, index=index)


def textbook(x, norm_weight, scale, shift, weight, index=None):
    normed = x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * norm_weight
    if index is not None:
        scale, shift = scale[index], shift[index]
    gate, up = jnp.split((normed * (1 + scale) + shift) @ weight, 2, -1)
    return jax.nn.silu(gate) * up


def step(function, *arguments, index=None):
    out, pull_back = jax.vjp(functools.partial(function, index=index), *arguments)
    return out, pull_back(jnp.sin(jnp.arange(out.shape[-1], dtype=out.dtype)) + 0 * out)


def lower(*arguments, function=by_position):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("index", [None, np.arange(10) % 3], ids=["broadcast", "index"])
def test_derivatives_are_the_textbooks(index):
    arguments = oracle.draw((2, 10), 24, 8, (2, 1) if index is None else (3,), "float32")

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(function):
        call = functools.partial(function, index=index)
        second = jax.grad(
            lambda x: jnp.sum(jax.grad(lambda x: call(x, *arguments[1:]).sum())(x) ** 2)
        )
        return (
            step(function, *arguments, index=index),
            jax.jvp(call, arguments, arguments),
            second(arguments[0]),
        )

    assert_close(derivatives(by_position), derivatives(textbook), "float32")


@pytest.mark.parametrize("in_fp8", [False, True], ids=["bf16", "fp8"])
def test_simulated_step_takes_the_kernel_and_keeps_no_product(in_fp8):
    *arguments, weight = oracle.draw((40,), 64, 192, (3,))
    given = jax_attn.quantize_weight(weight, "fp8") if in_fp8 else weight
    index = np.arange(40) % 3

    def ours(*arguments, index):
        return by_position(*arguments, given, index)

    with simulated_gpu():
        compiled = jax.jit(functools.partial(step, ours, index=index)).lower(*arguments).compile()
        got = compiled(*arguments)
        _, pull_back = jax.vjp(functools.partial(ours, index=index), *arguments)
    assert compiled.as_text().count('target="simulated_adaln_swiglu_v1"') == 1
    assert not any(x.shape in ((40, 192), (40, 384)) for x in jax.tree.leaves(pull_back))
    out, gradients = step(
        textbook, *(x.astype(np.float32) for x in (*arguments, weight)), index=index
    )
    for a, b in zip(jax.tree.leaves(got), (out, *gradients[:4]), strict=True):
        assert np.linalg.norm(a.astype(np.float32) - b) < (
            0.1 if in_fp8 else 0.02
        ) * np.linalg.norm(b)


def test_a_row_out_of_range_reaches_no_gradient():
    arguments = oracle.draw((4,), 8, 8, (2,), "float32")
    arguments[0][1] = np.nan
    _, gradients = step(by_position, *arguments, index=np.array([0, -1, 1, 2]))
    assert all(np.isfinite(x).all() for x in gradients)
    np.testing.assert_array_equal(gradients[0][1::2], 0)


@pytest.mark.parametrize(
    "mapped", ["x", "scale index", "shift", "norm_weight", "weight", "x weight scale", "index"]
)
def test_simulated_vmap_is_a_loop(mapped):
    names = ("x", "norm_weight", "scale", "shift", "weight", "index")
    entries = []
    for seed in range(2):
        *arguments, weight = oracle.draw((5,), 64, 64, (3,), seed=seed)
        entries.append([*arguments, jax_attn.quantize_weight(weight, "fp8"), np.arange(5) - seed])
    is_mapped = [name in mapped.split() for name in names]
    entries[1] = [b if own else a for a, b, own in zip(*entries, is_mapped, strict=True)]
    stacked = [
        jax.tree.map(lambda *x: np.stack(x, -1), a, b) if own else a
        for a, b, own in zip(*entries, is_mapped, strict=True)
    ]
    with simulated_gpu():
        got = jax.jit(jax.vmap(by_position, [-1 if own else None for own in is_mapped]))(*stacked)
        np.testing.assert_array_equal(got, np.stack([jax.jit(by_position)(*x) for x in entries]))


@pytest.mark.parametrize("axis_types", MESH_TYPES.values(), ids=MESH_TYPES)
def test_simulated_rows_stay_on_their_devices(axis_types):
    arguments, mesh = oracle.draw((2, 12), 64, 64, (2, 1)), cpu_mesh(axis_types)
    specs = [P("x", "y"), P(), P("x"), P("x"), P()]
    with simulated_gpu():
        expected = jax.jit(by_position)(*arguments)
        with jax.set_mesh(mesh):
            sharded = jax.device_put(arguments, [NamedSharding(mesh, spec) for spec in specs])
            compiled = jax.jit(by_position).lower(*sharded).compile()
            np.testing.assert_array_equal(compiled(*sharded), expected)
    assert collectives_in(compiled) == set()
    assert re.findall(r"= \(bf16\[([\d,]+)\].*simulated_adaln", compiled.as_text()) == ["6,64"]


@pytest.mark.parametrize("axis_types", MESH_TYPES.values(), ids=MESH_TYPES)
@pytest.mark.parametrize("spec", [P("x", "y"), P("y", None, "x")], ids=["rows", "channels"])
def test_sharded_gradients_are_the_unsharded_ones(axis_types, spec):
    arguments, mesh = oracle.draw((2, 12), 16, 8, (3,), "float32"), cpu_mesh(axis_types)
    function = jax.jit(functools.partial(step, by_position, index=np.arange(12) % 3))
    expected = function(*arguments)
    with jax.set_mesh(mesh):
        specs = [spec, P(), P(), P(), P(None, "y") if "x" in spec[2:] else P()]
        sharded = jax.device_put(arguments, [NamedSharding(mesh, spec) for spec in specs])
        compiled = function.lower(*sharded).compile()
        assert_close(compiled(*sharded), expected, "float32")
    assert len(spec) == 3 or collectives_in(compiled) == {"all-reduce"}


def test_shared_weights_get_the_gradient_of_all_shards_under_shard_map():
    arguments = oracle.draw((8,), 16, 8, (), "float32")

    def sharded(*arguments, index):
        specs = {"in_specs": (P("x"), *[P()] * 4), "out_specs": P("x")}
        return jax.shard_map(by_position, mesh=cpu_mesh(x=4), **specs)(*arguments)

    got = jax.jit(functools.partial(step, sharded))(*arguments)
    assert_close(got, step(textbook, *arguments), "float32")


@pytest.mark.parametrize(("rows", "columns"), [((), 8), ((0,), 8), ((3, 0), 8), ((3,), 0)])
def test_one_row_and_none(rows, columns):
    assert by_position(*oracle.draw(rows, 8, columns, ())).shape == (*rows, columns)


def test_a_scale_and_shift_of_0_are_a_plain_norm():
    x, norm_weight, _, _, weight = oracle.draw((3,), 8, 8)
    got, want = (by_position(x, norm_weight, zero, zero, weight) for zero in (0, None))
    np.testing.assert_array_equal(got, want)


def test_calling_convention_is_frozen(monkeypatch):
    """Exported programs hold all of this."""
    pretend_gpu(monkeypatch, 90)
    *arguments, weight = oracle.draw((2, 5), 64, 128, (3,))
    text = lower(*arguments, jax_attn.quantize_weight(weight, "fp8"), np.arange(5))
    (call,) = (line for line in text.splitlines() if "@jax_attn_adaln_swiglu_v1" in line)
    assert "{epsilon = 9.99999974E-6 : f32, format = 1 : i32, optional_operands = 1 : ui32}" in call
    assert re.findall(r"tensor<(\w+)>", call.rpartition(" : (")[2])[:-1] == [
        *("10x64xbf16", "64xbf16", "256x64xui8", "256xf32"),
        *("3x64xbf16", "3x64xbf16", "10xi32", "10x128xbf16"),
    ]


def test_export_with_any_number_of_rows(monkeypatch):
    pretend_gpu(monkeypatch, 90)
    x, *others = oracle.draw((2, 5), 64, 64, ())
    stored = jax.export.export(
        jax.jit(by_position), platforms=["cuda"], disabled_checks=jax_attn.EXPORT_DISABLED_CHECKS
    )(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 64"), x.dtype), *others)
    assert "jax_attn_adaln_swiglu_v1" in stored.mlir_module()


@pytest.mark.usefixtures("fresh_warnings")
@pytest.mark.parametrize(
    ("gpu", "sizes", "dtype", "reason"),
    [
        (
            86,
            (64, 64),
            "bfloat16",
            "that takes the sm90 kernels, and the GPU has compute capability 8.6",
        ),
        (90, (64, 64), "float16", "take bfloat16, not float16"),
        (90, (64, 96), "bfloat16", r"multiples of 64, not \(64, 96\)"),
    ],
)
def test_gpu_without_a_kernel_warns_and_takes_plain_jax(gpu, sizes, dtype, reason, monkeypatch):
    pretend_gpu(monkeypatch, gpu)
    with pytest.warns(UserWarning, match=reason):
        assert "jax_attn_" not in lower(*oracle.draw((4,), *sizes, (), dtype))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros((4, 8), int)}, TypeError, "x must have a floating-point dtype"),
        ({"x": 1.0}, ValueError, r"x must have shape \(\.\.\., D\)"),
        ({"norm_weight": np.ones(7)}, ValueError, r"norm_weight must have shape \(8,\)"),
        ({"shift": None}, ValueError, "both be arrays, or both be None"),
        ({"scale": np.ones((3, 8))}, ValueError, r"scale must broadcast to \(4, 8\)"),
        ({"scale": None, "shift": None, "index": 0}, ValueError, "index needs tables"),
        ({"index": 0, "shift": np.ones(8)}, ValueError, r"must both have shape \(R, 8\)"),
        ({"index": np.zeros(5, int)}, ValueError, r"index must broadcast to \(4,\)"),
        ({"index": 0.5}, TypeError, "index must have an integer dtype"),
        ({"weight": np.ones((8, 7))}, ValueError, r"weight must have shape \(8, 2F\)"),
        ({"eps": -1.0}, ValueError, "eps must be finite in float32 and not negative"),
        ({"eps": "small"}, TypeError, "eps must be a number"),
    ],
)
def test_bad_argument_is_named(change, error, message):
    names = ("x", "norm_weight", "scale", "shift", "weight")
    arguments = dict(zip(names, oracle.draw((4,), 8, 8, (4,)), strict=True))
    with pytest.raises(error, match=message):
        jax_attn.adaln_swiglu(**arguments | change)
