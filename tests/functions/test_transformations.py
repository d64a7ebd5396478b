"""Functions under JAX's transformations, on meshes, in a ring, with pages and in Flax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_attn
from jax_attn import BlockMask, block_mask, masks
from tests import oracle
from tests.cases import Case, assert_close, normal

pytestmark = pytest.mark.usefixtures("_on_cpus")
SHAPE = (2, 4, 96, 96)
TABLE = jnp.asarray(normal(0, (2, 4, 40), "float32"))
PREFIXES = np.int32([10, 70])


@pytest.fixture
def _on_cpus():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def inputs():
    return tuple(map(jnp.asarray, Case.draw(2, 96, 96, 4, 2, 16, dtype="float32").inputs))


def score_mod_of(table):
    return lambda score, b, h, i, j: (
        score * (1 + table[b, h, j % 40] / 4) + table[b, h, jnp.abs(i - j)]
    )


def mask_mod_of(prefixes):
    return masks.all_of(masks.prefix_lm(prefixes), lambda b, h, i, j: (i + j + h) % 5 != 1)


def ours(
    query, key, value, table, prefixes=PREFIXES, attention=jax_attn.dot_product_attention, **options
):
    functions = {"score_mod": score_mod_of(table), "mask": mask_mod_of(prefixes)}
    return attention(query, key, value, implementation="fused", **functions | options)


def plain(query, key, value, table, prefixes=PREFIXES):
    key, value, indices = key.repeat(2, 2), value.repeat(2, 2), oracle.indices_of(SHAPE)
    scores = jnp.einsum("btnh,bsnh->bnts", query, key) / 4
    # JAX drops the gradient of an index out of range, although it reads the nearest element.
    logits = oracle.on_grid(
        score_mod_of(jnp.pad(table, ((0, 0), (0, 0), (0, 60)), "edge")), scores, *indices
    )
    weights = jax.nn.softmax(logits, where=oracle.on_grid(mask_mod_of(prefixes), *indices))
    return jnp.einsum("bnts,bsnh->btnh", weights, value)


def with_gradients(function):
    def step(*arguments):
        out, pull_back = jax.vjp(function, *arguments)
        return out, pull_back(jnp.cos(out))

    return step


def assert_like_plain(transform, *arguments):
    assert_close(
        *(jax.jit(transform(function))(*arguments) for function in (ours, plain)), "float32"
    )


@functools.cache
def expected_step():
    return jax.jit(with_gradients(plain))(*inputs(), TABLE)


def test_outside_jit():
    assert_close(with_gradients(ours)(*inputs(), TABLE), expected_step(), "float32")


@pytest.mark.parametrize("axes", [(0, None, None, None), (None, None, None, 0), (0, 0, 0, 1)])
def test_vmap(axes):
    arguments = [
        x if axis is None else jnp.stack([x, x / 2, -x], axis)
        for x, axis in zip((*inputs(), TABLE), axes, strict=True)
    ]
    assert_like_plain(lambda f: jax.vmap(with_gradients(f), axes), *arguments)
    assert_like_plain(lambda f: with_gradients(jax.vmap(f, axes)), *arguments)


def test_vmap_over_a_masks_captures():
    prefixes = np.int32([[10, 70], [96, 0], [33, 34]])
    assert_like_plain(lambda f: jax.vmap(lambda own: f(*inputs(), TABLE, own)), prefixes)


def test_jvp_and_second_derivatives():
    def along(function):
        return lambda *arguments: jax.jvp(function, arguments, jax.tree.map(jnp.sin, arguments))

    assert_like_plain(along, *inputs(), TABLE)
    assert_like_plain(lambda f: along(with_gradients(f)), *inputs(), TABLE)


def test_remat_keeps_one_forward_call():
    step = jax.jit(with_gradients(jax.checkpoint(ours, policy=jax_attn.checkpoint_policy)))
    assert step.lower(*inputs(), TABLE).compile().as_text().count('"jax_attn_forward_v1"') == 1
    assert_close(step(*inputs(), TABLE), expected_step(), "float32")


def test_a_block_mask_goes_through_jit_scan_and_vmap():
    def made(prefixes):
        return block_mask(mask_mod_of(prefixes), SHAPE)

    prefixes = np.int32([[10, 70], [96, 0]])
    stacked = jax.jit(jax.vmap(made))(prefixes)
    expected = jax.vmap(lambda own: plain(*inputs(), TABLE, own))(prefixes)
    for over in (jax.lax.map, lambda f, x: jax.vmap(f)(x)):
        assert_close(
            over(lambda mask: ours(*inputs(), TABLE, mask=mask), stacked), expected, "float32"
        )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("made_before", [False, True])
def test_shards_get_the_indices_of_the_whole(kind, made_before):
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), (kind,) * 2, devices=jax.devices("cpu"))
    mask = {"mask": block_mask(mask_mod_of(PREFIXES), SHAPE)} if made_before else {}
    sharded = jax.device_put(inputs(), NamedSharding(mesh, P("batch", None, "heads")))
    with jax.set_mesh(mesh):
        step = jax.jit(with_gradients(functools.partial(ours, **mask)))
        assert "all-gather" not in step.lower(*sharded, TABLE).compile().as_text()
        got = step(*sharded, TABLE)
    assert_close(got, expected_step(), "float32")


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
@pytest.mark.parametrize("mask", ["function", "BlockMask", "from_blocks"])
def test_ring(layout, mask):
    mesh = jax.make_mesh((2,), ("tokens",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    order = jax_attn.zigzag_order(96, 2) if layout == "zigzag" else np.arange(96)
    dense = oracle.on_grid(mask_mod_of(PREFIXES), *oracle.indices_of(SHAPE))
    given = {
        "function": {},
        "BlockMask": {"mask": block_mask(mask_mod_of(PREFIXES), SHAPE)},
        "from_blocks": {"mask": BlockMask.from_blocks(dense, (1, 1))},
    }[mask]
    ring = functools.partial(jax_attn.ring_attention, axis_name="tokens", layout=layout)
    tokens = P(None, "tokens")
    on_shards = jax.shard_map(
        functools.partial(ours, attention=ring, **given),
        mesh=mesh,
        in_specs=(tokens, tokens, tokens, P()),
        out_specs=tokens,
    )

    def whole(query, key, value, table):
        return on_shards(query[:, order], key[:, order], value[:, order], table)[:, order.argsort()]

    assert_close(jax.jit(with_gradients(whole))(*inputs(), TABLE), expected_step(), "float32")


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_export(is_symbolic):
    arguments = (*inputs(), TABLE)
    batch, length = jax.export.symbolic_shape("b, t") if is_symbolic else (2, 96)
    types = [jax.ShapeDtypeStruct((batch, length, *x.shape[2:]), x.dtype) for x in inputs()]
    exporter = jax.export.export(
        jax.jit(with_gradients(ours)),
        platforms=["cpu", "cuda"],
        disabled_checks=jax_attn.EXPORT_DISABLED_CHECKS,
    )
    stored = exporter(*types, TABLE).serialize()
    assert_close(jax.export.deserialize(stored).call(*arguments), expected_step(), "float32")


def test_gradients_that_nobody_asks_for_are_not_computed():
    def results_of_backward(argnums):
        step = jax.grad(lambda *arguments: ours(*arguments).sum(), argnums)
        (line,) = (
            x
            for x in jax.jit(step).lower(*inputs(), TABLE).as_text().splitlines()
            if "backward_v1" in x
        )
        return line.rpartition("->")[2]

    assert "1x320xf32" in results_of_backward((0, 3))
    assert "1x320xf32" not in results_of_backward((0,))


def test_max_logits_have_no_gradient_and_leave_the_others_alone():
    def loss(query, key, value, table):
        out, _, largest = ours(
            query, key, value, table, attention=jax_attn.attention_with_lse, return_max_logits=True
        )
        return out + (largest - jax.lax.stop_gradient(largest))[..., None]

    assert_close(jax.jit(with_gradients(loss))(*inputs(), TABLE), expected_step(), "float32")


@pytest.mark.parametrize("from_layer", ["nothing", "an array", "a BlockMask"])
def test_flax(from_layer):
    first, second = masks.prefix_lm(PREFIXES), lambda b, h, i, j: (i + j + h) % 5 != 1
    of_layer = {
        "nothing": None,
        "an array": oracle.on_grid(second, *oracle.indices_of(SHAPE)),
        "a BlockMask": block_mask(second, SHAPE),
    }[from_layer]
    attention = jax_attn.flax.attention_fn(
        score_mod=score_mod_of(TABLE),
        mask=mask_mod_of(PREFIXES) if of_layer is None else first,
        implementation="fused",
    )
    assert_close(attention(*inputs(), mask=of_layer), expected_step()[0], "float32")
