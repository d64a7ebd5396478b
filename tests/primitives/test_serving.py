"""Serving in plain JAX, under JAX's transformations, and with bad input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_attn
from jax_attn import QuantizedArray
from jax_attn._primitives import append
from tests.cases import Case, assert_close, assert_right, normal
from tests.conformance import test_append, test_serving
from tests.conformance.conftest import BackendUnderTest
from tests.meshes import collectives_in, cpu_mesh
from tests.pages import FORMATS, PagedCase, meaning_of, quantised

export = functools.partial(jax.export.export, disabled_checks=jax_attn.EXPORT_DISABLED_CHECKS)


@pytest.fixture
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.usefixtures("_on_the_cpu")
@pytest.mark.parametrize("seed", range(12))
def test_random_call_in_plain_jax(seed):
    paged = test_serving.drawn_case(seed, BackendUnderTest())
    assert_right(paged.case, paged.run_ragged("xla") if seed % 3 else paged.run("xla"))


def test_plain_jax_holds_no_more_of_a_larger_table():
    def temporary_bytes(pages):
        query, pool = jnp.zeros((40, 4, 64)), jnp.zeros((9, 16, 2, 64))
        sequences = jnp.zeros((8, pages), int), jnp.zeros(8, int), jnp.zeros(9, int)
        attend = jax.jit(functools.partial(jax_attn.ragged_paged_attention, implementation="xla"))
        return (
            attend.lower(query, pool, pool, *sequences)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert temporary_bytes(2**14) < 1.1 * temporary_bytes(2**6)


@pytest.mark.usefixtures("_on_the_cpu")
@pytest.mark.parametrize("format", ["", *FORMATS])
def test_plain_jax_appends_as_the_kernels_do(format, monkeypatch):
    monkeypatch.setattr(append, "_has_kernel", lambda *_: False)
    jax.clear_caches()
    test_append.test_it_stores_what_quantize_cache_gives(
        None, format, "bfloat16", 32, "heads_first"
    )
    test_append.test_fixed_scales_saturate(None, jnp.int8, 0.25)
    jax.clear_caches()


@pytest.mark.parametrize(("heads", "dtype"), [(1, "float32"), (2, "bfloat16")])
def test_computed_scales_of_other_kinds(heads, dtype):
    pages = QuantizedArray(
        np.zeros((2, 4, 2, 16), np.int8), np.ones((2, 4, heads, 1), jnp.dtype(dtype))
    )
    rows = normal(0, (1, 3, 2, 16), "float32") * np.float32([[1], [9]])
    written = jax_attn.append_to_pages(pages, rows, [[1]], [3])
    assert (written.scales.shape, written.scales.dtype) == (pages.scales.shape, pages.scales.dtype)
    steps = np.asarray(written.scales, np.float32)[1, :3]
    assert (abs(meaning_of(written)[1, :3] - rows[0]) <= 0.6 * steps).all()
    assert abs(np.asarray(written.values, int)[1, :3, 1]).max(-1).min() >= 126


@pytest.mark.parametrize(("format", "bound"), [("fp8", 0.03), ("int8", 0.008), ("nvfp4", 0.11)])
def test_quantising_loses_no_more_than_its_format_must(format, bound):
    rows = normal(0, (50, 2, 128), "float32") * np.geomspace(0.5, 90, 50)[:, None, None]
    error = meaning_of(quantised(rows, format)) - rows
    assert (np.linalg.norm(error, axis=(1, 2)) < bound * np.linalg.norm(rows, axis=(1, 2))).all()


def step(query, new, keys, values, *sequences, cache_layout="tokens_first"):
    keys, values = (
        jax_attn.append_to_pages(x, new, *sequences, cache_layout=cache_layout)
        for x in (keys, values)
    )
    return (
        jax_attn.ragged_paged_attention(query, keys, values, *sequences, cache_layout=cache_layout),
        keys,
        values,
    )


def step_arguments(format, cache_layout="tokens_first"):
    pools = normal(
        2, (2, 9, *((8, 4) if cache_layout == "tokens_first" else (4, 8)), 64), "bfloat16"
    )
    sequences = np.int32([[1, 5, 2], [7, 0, 3]]), np.int32([20, 9]), np.int32([0, 1, 6])
    new = normal(0, (7, 8, 64), "bfloat16"), normal(1, (7, 4, 64), "bfloat16")
    return *new, *(quantised(x, format) for x in pools), *sequences


@pytest.mark.usefixtures("_on_the_cpu")
@pytest.mark.parametrize(
    ("format", "layout"), [("", "heads_first"), ("fp8", "tokens_first"), ("nvfp4", "heads_first")]
)
@pytest.mark.parametrize("axis_types", [AxisType.Auto, AxisType.Explicit])
def test_a_step_with_sharded_heads_needs_no_collective(axis_types, format, layout):
    arguments, mesh = step_arguments(format, layout), cpu_mesh(axis_types, x=4)
    run = jax.jit(functools.partial(step, cache_layout=layout))
    pages = P(None, "x") if layout == "heads_first" else P(None, None, "x")
    specs = P(None, "x"), P(None, "x"), pages, pages, P(), P(), P()
    shards = jax.device_put(arguments, tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        compiled = run.lower(*shards).compile()
        out, *pools = compiled(*shards)
    assert collectives_in(compiled) == set()
    assert compiled.as_text().count('"jax_attn_append_v1"') == 2
    expected, *expected_pools = run(*arguments)
    assert_close(out, expected)
    test_append.assert_same_bits(pools, expected_pools)


@pytest.mark.parametrize("format", ["", "int8"])
def test_an_exported_step_with_symbolic_sizes(format):
    arguments = step_arguments(format)
    shapes = "t, ...", "t, ...", "p, ...", "p, ...", "b, n", "b", "b + 1"
    program = export(jax.jit(step))(*jax.export.symbolic_args_specs(arguments, shapes))
    out, *pools = jax.export.deserialize(program.serialize()).call(*arguments)
    expected, *expected_pools = step(*arguments)
    assert_close(out, expected)
    test_append.assert_same_bits(pools, expected_pools)


@pytest.mark.parametrize("layout", ["tokens_first", "heads_first"])
@pytest.mark.parametrize("format", ["", "fp8", "nvfp4"])
def test_a_loop_of_steps_copies_no_pool(format, layout):
    query, new, keys, _, *sequences = step_arguments(format, layout)
    pool = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2**16, *x.shape[1:]), x.dtype), keys)

    def generate(keys, values):
        def body(_, state):
            return step(state[0], new, *state[1:], *sequences, cache_layout=layout)

        return jax.lax.fori_loop(0, 9, body, (query, keys, values))

    compiled = jax.jit(generate, donate_argnums=(0, 1)).lower(pool, pool).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < min(
        x.size for x in jax.tree.leaves(pool)
    )


@pytest.mark.filterwarnings("ignore:jax_attn dequantises")
def test_a_quantised_cache_takes_every_other_option():
    case = Case.draw(2, 5, 40, 4, 2, mask=normal(0, (5, 40), "float32") > 0)
    stored = [quantised(x, "nvfp4") for x in (case.key, case.value)]
    results = jax_attn.attention_with_lse(case.query, *stored, **case.options)
    meant = case.replace(key=meaning_of(stored[0]), value=meaning_of(stored[1]))
    assert_right(meant, jax.device_get(results))


def test_missing_leading_axes_of_a_quantised_cache():
    query, key, value = (x[0] for x in Case.draw(1, 3, 20).inputs)
    out = jax_attn.dot_product_attention(query, quantised(key, "nvfp4"), value)
    assert_close(
        out,
        jax_attn.dot_product_attention(
            query, meaning_of(quantised(key, "nvfp4")).astype(key.dtype), value
        ),
    )


def test_nothing_of_it_is_differentiable():
    query, new, keys, values, *sequences = step_arguments("fp8")
    functions = {
        "ragged_paged_attention": lambda x: jax_attn.ragged_paged_attention(
            x, keys, values, *sequences
        ),
        "append_to_pages": lambda x: (
            jax_attn.append_to_pages(keys, x[:, :4] + new, *sequences).scales
        ),
        "a quantised cache": lambda x: jax_attn.dot_product_attention(
            x[None].repeat(9, 0), keys, values
        ),
    }
    for name, function in functions.items():
        with pytest.raises(TypeError, match=f"{name} cannot be differentiated"):
            jax.jvp(function, (query,), (query,))


def test_no_sequences_and_no_tokens():
    query, new, keys, values, table, lengths, offsets = step_arguments("int8")
    out, *pools = step(query, new, keys, values, table[:0], lengths[:0], offsets[:1])
    np.testing.assert_array_equal(out, np.zeros_like(query))
    test_append.assert_same_bits(pools, [keys, values])
    assert step(query[:0], new[:0], keys, values, table, lengths, offsets)[0].shape == (0, 8, 64)


def test_strict_promotion_and_64_bits():
    paged = PagedCase.draw(
        [130, 17], 5, [9, 1], formats=["int8", "nvfp4"], sinks=np.float32([0, 1, 2, 3])
    )
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_x64():
        results = [paged.run_ragged(implementation) for implementation in ("fused", "xla")]
        step(*step_arguments("fp8"))
    assert_close(*results)


def pages(dtype, size, scale_dtype, *scale_shape):
    return {
        "key_pages": QuantizedArray(
            np.zeros((9, 8, 4, size), dtype), np.ones(scale_shape, scale_dtype)
        )
    }


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": np.zeros((1, 7, 8, 64))}, ValueError, r"query must have shape \(tokens, heads"),
        ({"cu_seqlens_q": [[0, 1]]}, ValueError, r"cu_seqlens_q must have shape \(sequences \+ 1"),
        ({"cu_seqlens_q": [0, 1]}, ValueError, r"page_table must have shape \(1, pages\)"),
        ({"cache_layout": "HND"}, ValueError, "cache_layout must be one of .* got 'HND'"),
        ({"draft_mask": np.ones((2, 3, 3))}, TypeError, "draft_mask must be boolean"),
        ({"draft_mask": np.ones((2, 3, 4), bool)}, ValueError, r"draft_mask .* \(2, D, D\)"),
        ({"scale": np.ones((2, 1, 1, 1))}, ValueError, "scale must broadcast"),
        ({"key_pages": np.zeros((9, 8, 4, 64), "int8")}, TypeError, "or be a QuantizedArray"),
        ({"key_pages": np.zeros((9, 8, 4, 64), "float16")}, TypeError, "query's dtype, bfloat16"),
        (pages("int16", 64, "float32"), TypeError, "key_pages.values must be .* got int16"),
        (pages("int8", 64, "int32"), TypeError, "key_pages.scales must have a floating-point"),
        (pages("int8", 64, "float32", 4), ValueError, r"broadcast to \(9, 8, 4, 1\), got \(4,\)"),
        (pages("uint8", 32, "float32", 9, 8, 4, 4), ValueError, "in NVFP4, key_pages.scales"),
        (pages("uint8", 64, jnp.float8_e4m3fn, 9, 8, 4, 8), ValueError, "head size, 64, got 128"),
    ],
)
def test_errors_of_attention(changes, error, message):
    names = "query", "new", "key_pages", "value_pages", "page_table", "lengths", "cu_seqlens_q"
    arguments = dict(zip(names, step_arguments(""), strict=True))
    del arguments["new"]
    with pytest.raises(error, match=message):
        jax_attn.ragged_paged_attention(**arguments | changes)


def test_errors_of_writing():
    query, new, keys, _, *sequences = step_arguments("")
    with pytest.raises(ValueError, match=r"new must end with .* \(4, 64\), got \(7, 8, 64\)"):
        jax_attn.append_to_pages(keys, query, *sequences)
    with pytest.raises(ValueError, match=r"new must have shape \(batch, tokens, key heads"):
        jax_attn.append_to_pages(keys, new, *sequences[:2])
    with pytest.raises(ValueError, match=r"format must be one of .* got 'int4'"):
        jax_attn.quantize_cache(new, "int4")
    with pytest.raises(ValueError, match=r"multiple of 16, got \(7, 4, 24\)"):
        jax_attn.quantize_cache(new[..., :24], "nvfp4")
