"""`paged_attention` in plain JAX, under JAX's transformations, and with bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_attn
from tests.cases import assert_close, assert_right
from tests.meshes import collectives_in, cpu_mesh
from tests.pages import PagedCase

NAMES = ("query", "key_pages", "value_pages", "page_table", "lengths")


@pytest.mark.parametrize("options", [{}, {"local_window_size": 40, "logits_soft_cap": 3.0}])
def test_plain_jax_reads_nothing_that_is_unused(options):
    paged = PagedCase.draw([130, 0, 17], 32, 5, **options)
    assert_right(paged.case, paged.run("xla"))


@pytest.mark.filterwarnings("ignore:jax_attn is using plain JAX")
def test_float64_takes_plain_jax():
    paged = PagedCase.draw([130, 17], 16, 3, dtype="float32", precision="highest")
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = [x.astype(np.float64) for x in paged.arguments[:3]]
        out = jax_attn.paged_attention(*wide, *paged.arguments[3:])
    assert out.dtype == np.float64
    assert_close(out, paged.run()[0], "float32")


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("argument", range(3))
def test_differentiating_is_refused(argument, implementation):
    def total(*arguments):
        return jax_attn.paged_attention(*arguments, implementation=implementation).sum()

    with pytest.raises(TypeError, match="paged_attention cannot be differentiated"):
        jax.grad(total, argument)(*PagedCase.draw([20]).arguments)


def test_a_gradient_may_pass_it_by():
    query, *cache = PagedCase.draw([20]).arguments

    def loss(query):
        return (query * jax_attn.paged_attention(jax.lax.stop_gradient(query), *cache)).sum()

    np.testing.assert_array_equal(jax.grad(loss)(query), jax_attn.paged_attention(query, *cache))


@pytest.mark.parametrize("axis_types", [AxisType.Auto, AxisType.Explicit])
def test_sharded_requests_and_heads_need_no_collective(axis_types):
    paged, mesh = PagedCase.draw([130, 5, 17, 64], 16, 2), cpu_mesh(axis_types)
    specs = P("x", None, "y"), P(None, None, "y"), P(None, None, "y"), P("x"), P("x")
    shards = jax.device_put(paged.arguments, tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax_attn.paged_attention).lower(*shards).compile()
        out = compiled(*shards)
    assert collectives_in(compiled) == set()
    assert_close(out, paged.run()[0])


def test_export_with_symbolic_sizes():
    paged = PagedCase.draw([130, 17], 32, 3)
    specs = jax.export.symbolic_args_specs(
        paged.arguments, ("b, t, ...", "p, ...", "p, ...", "b, n", "b")
    )
    exported = jax.export.export(
        jax.jit(jax_attn.paged_attention), disabled_checks=jax_attn.EXPORT_DISABLED_CHECKS
    )(*specs)
    assert_close(exported.call(*paged.arguments), paged.run()[0])


def test_a_loop_that_updates_the_pool_does_not_copy_it():
    query, *_, table, lengths = PagedCase.draw([20]).arguments
    pool = jax.ShapeDtypeStruct((4096, 16, 2, 64), jnp.float32)

    def generate(keys, values):
        def step(position, state):
            query, keys, values = state
            keys, values = (x.at[0, position].set(query[0, 0, :2]) for x in (keys, values))
            return jax_attn.paged_attention(query, keys, values, table, lengths), keys, values

        return jax.lax.fori_loop(0, 9, step, (query.astype(jnp.float32), keys, values))

    compiled = jax.jit(generate, donate_argnums=(0, 1)).lower(pool, pool).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pool.size


@pytest.mark.parametrize("empty", ["queries", "pool", "table"])
def test_empty_axes(empty):
    query, keys, values, table, lengths = PagedCase.draw([20, 3]).arguments
    query = query[:, :0] if empty == "queries" else query
    keys, values = (x[:0] if empty == "pool" else x for x in (keys, values))
    table = table[:, :0] if empty == "table" else table
    out, lse = jax_attn.paged_attention(query, keys, values, table, lengths, return_lse=True)
    np.testing.assert_array_equal(out, np.zeros_like(query))
    np.testing.assert_array_equal(lse, np.full(query.shape[:3], -np.inf))


def pools(*shape):
    return dict.fromkeys(("key_pages", "value_pages"), np.zeros(shape, jnp.bfloat16))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (pools(3, 0, 2, 64), ValueError, "page size of key_pages must be a number from 1, got 0"),
        (pools(3, 16, 128), ValueError, r"key_pages must have shape \(pages, .* got \(3, 16, 128"),
        (pools(3, 16, 2, 32), ValueError, "key_pages must have query's head size, 64, got 32"),
        (pools(3, 16, 3, 64), ValueError, "multiple of the number of key heads"),
        ({"value_pages": np.zeros((1, 16, 2, 64))}, ValueError, "value_pages must begin with"),
        ({"query": np.zeros((2, 4, 64))}, ValueError, r"query must have shape \(batch, queries"),
        ({"page_table": np.zeros((3, 2), int)}, ValueError, r"page_table .* \(2, pages\), got"),
        ({"page_table": np.zeros((2, 2))}, TypeError, "page_table must have an integer dtype"),
        ({"lengths": 5}, ValueError, r"lengths must have shape \(2,\), got \(\)"),
        ({"scale": np.ones((2, 1, 1))}, ValueError, "scale must be one number"),
    ],
)
def test_errors(changes, error, message):
    arguments = dict(zip(NAMES, PagedCase.draw([20, 3]).arguments, strict=True))
    with pytest.raises(error, match=message):
        jax_attn.paged_attention(**arguments | changes)
