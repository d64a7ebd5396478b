"""JAX's global modes and settings."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_attn
from tests.cases import Case, assert_close, assert_right, normal
from tests.meshes import collectives_in, cpu_mesh
from tests.toolchain import ROOT

X = normal(0, (4, 32, 4, 16), "float32")
LENGTHS = np.int32([5, 32, 0, 7])
CACHE_FLAG = "jax_remove_custom_partitioning_ptr_from_cache_key"


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def padded(x, **options):
    lengths = {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS}
    return jax_attn.dot_product_attention(x, x, x, **lengths, **options)


CALLS = {
    "lengths": padded,
    "xla": functools.partial(padded, implementation="xla"),
    "packed": lambda x: jax_attn.varlen_attention(*[x[0]] * 3, np.int32([0, 9, 9, 20])),
}
TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "grad of jit": lambda f: jax.grad(jax.jit(lambda x: f(x).sum())),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("call", CALLS)
def test_debug_modes(call, transform):
    function = TRANSFORMS[transform](CALLS[call])
    with jax.debug_nans(True), jax.debug_infs(True):
        checked = function(X)
    assert_close(checked, function(X), "float32")
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        function(1e25 * X)


def test_debug_infs_finds_a_gradient_that_overflows():
    x = X.astype(np.float16)
    pull_back = jax.vjp(padded, x)[1]
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"inf.*jax_attn_backward"):
        pull_back(np.full_like(x, 60_000))


def test_cache_that_would_miss_is_reported_once(fresh_warnings):
    sharded = jax.device_put(X, NamedSharding(cpu_mesh(), P("x")))
    jax.config.update(CACHE_FLAG, False)
    try:
        with pytest.warns(UserWarning, match=CACHE_FLAG) as caught:
            jax.jit(TRANSFORMS["grad"](padded))(sharded)
    finally:
        jax.config.update(CACHE_FLAG, True)
    assert len(caught) == 1


STEP_ON_A_MESH = f"""
import sys, jax, jax_attn
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("{CACHE_FLAG}", True)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
x = jax.ShapeDtypeStruct((2, 8, 2, 8), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))
jax.jit(jax.grad(lambda x: jax_attn.dot_product_attention(x, x, x).sum())).lower(x).compile()
"""


def test_second_process_hits_the_cache_with_that_flag(tmp_path):
    command = [sys.executable, "-W", "error::UserWarning", "-c", STEP_ON_A_MESH, tmp_path]
    first, second = (subprocess.check_output(command, cwd=ROOT, text=True) for _ in range(2))
    assert "cache_hits" not in first
    assert "cache_hits" in second
    assert "cache_misses" not in second


# The low 32 bits of all are the same.
NARROW_IDS = np.random.default_rng(0).integers(-1, 2, X.shape[:2]).astype(np.int32)
WIDE_IDS = (NARROW_IDS.astype(np.int64) << 32) + 7


def step_with_ids(x, ids):
    out, pull_back = jax.vjp(lambda x: jax_attn.dot_product_attention(x, x, x, segment_ids=ids), x)
    return out, pull_back(x)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_64_bit_ids_stay_sharded(axis_type):
    want = step_with_ids(X, NARROW_IDS)
    with jax.enable_x64(True), jax.set_mesh(mesh := cpu_mesh(axis_type)):
        arguments = jax.device_put((X, WIDE_IDS), NamedSharding(mesh, P(("x", "y"))))
        compiled = jax.jit(step_with_ids).lower(*arguments).compile()
        assert_close(compiled(*arguments), want, "float32")
    assert not collectives_in(compiled)


def test_64_bit_ids_with_symbolic_sizes():
    want = step_with_ids(X, NARROW_IDS)
    with jax.enable_x64(True):
        types = jax.export.symbolic_args_specs((X, WIDE_IDS), "batch, tokens, ...")
        export = jax.export.export(
            jax.jit(step_with_ids),
            platforms=["cpu"],
            disabled_checks=jax_attn.EXPORT_DISABLED_CHECKS,
        )
        assert_close(export(*types).call(X, WIDE_IDS), want, "float32")


@pytest.mark.parametrize("x64", [False, True])
def test_64_bit_numbers_in_lists_are_not_wrapped(x64):
    want = step_with_ids(X, NARROW_IDS), jax_attn.dot_product_attention(X, X, X)
    with jax.enable_x64(x64):
        lengths = [np.int64(2**32 + 1)] * len(X)
        unpadded = jax_attn.dot_product_attention(X, X, X, key_value_seq_lengths=lengths)
        assert_close((step_with_ids(X, list(WIDE_IDS)), unpadded), want, "float32")


@pytest.mark.parametrize("offset", [2**31 - 21, -(2**31) + 21])
@pytest.mark.parametrize(
    "side", [float("inf"), 2**40, np.float32(np.inf), np.float32(2**33), np.int64(2**40)], ids=repr
)
def test_unbounded_window_at_the_edges_of_int32(side, offset):
    def attention(offset, side):
        options = {"query_offset": offset, "local_window_size": side}
        return jax_attn.dot_product_attention(X, X, X, **options)

    is_traced = isinstance(side, np.generic)
    with jax.enable_x64(isinstance(side, np.int64)):
        got = jax.jit(attention, static_argnums=() if is_traced else 1)(np.int32(offset), side)
    assert_close(got, jax_attn.dot_product_attention(X, X, X), "float32")


def test_window_just_past_int32_is_still_a_window():
    options = {"query_offset": np.int32(2**31 - 1), "local_window_size": (2**31 + 9, 0)}
    assert_right(Case.draw(1, 40, 40, **options))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_shared_key_head_on_a_mixed_mesh(dtype):
    """JAX 0.10.2 aborts here, if the shards' gradients are added in bfloat16."""
    loss = lambda q, k: jax_attn.dot_product_attention(q, k, k).astype(jnp.float32).sum()  # noqa: E731
    gradient = jax.jit(jax.grad(loss, (0, 1)))
    query, key = X.astype(jnp.dtype(dtype)), X[:, :, :1].astype(jnp.dtype(dtype))
    want = gradient(query, key)
    with jax.set_mesh(mesh := cpu_mesh((AxisType.Auto, AxisType.Explicit))):
        shardings = NamedSharding(mesh, P(None, None, "y")), NamedSharding(mesh, P())
        assert_close(gradient(*jax.device_put((query, key), shardings)), want, dtype)


def quantise(weight, format):
    amax = {"activation_amax": 4.0} if format == "nvfp4" else {}
    return jax_attn.quantize_weight(weight, format, **amax)


@pytest.mark.parametrize(
    "spec", [P(None, "x", "y"), P("x", None, "y"), P(None, ("x", "y"))], ids=str
)
@pytest.mark.parametrize("format", ["fp8", "mxfp8", "nvfp4"])
def test_quantize_weight_on_an_explicit_mesh(format, spec):
    weight = normal(0, (2, 132, 256), "float32")
    want = quantise(weight, format)
    with jax.set_mesh(mesh := cpu_mesh(AxisType.Explicit)):
        got = quantise(jax.device_put(weight, NamedSharding(mesh, spec)), format)
    jax.tree.map(np.testing.assert_array_equal, got, want)
    assert not got[f"{format}_v1"]["values"].is_fully_replicated


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "nvfp4"])
def test_quantize_weight_under_strict_promotion(format):
    weight = normal(0, (64, 128), "bfloat16")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = quantise(weight, format)
    jax.tree.map(np.testing.assert_array_equal, got, quantise(weight, format))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_step_under_strict_promotion(dtype):
    options = {"scale": np.float32(0.2), "sinks": np.float32([0, 1]), "logits_soft_cap": 9.0}
    case = Case.draw(1, 40, 40, dtype=dtype, cu_seqlens_q=np.int32([0, 9, 30]), **options)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        results = case.run(), case.run("xla")
    for own in results:
        assert_right(case, own)
