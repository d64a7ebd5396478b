"""`vmap` gives what a loop gives, and copies nothing that entries share."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests.cases import assert_close, normal

T, N = 10, 2


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def step(trained, given):
    def attention(trained):
        options = {"dropout_rate": 0.2, "logits_soft_cap": 3.0, "implementation": "fused"}
        return jax_attn.attention_with_lse(**trained, **given, **options)

    results, pull_back = jax.vjp(attention, trained)
    return results, pull_back(jax.tree.map(jnp.sin, results))


def draw(seed, batch, shared_batch):
    random = np.random.default_rng(seed)
    shapes = {"query": (batch, T, N, 4), "key": (batch, T, 1, 4), "value": (batch, T, 1, 4)}
    shapes |= {"bias": (shared_batch, N, T, T), "sinks": (N,), "scale": ()}
    trained = {name: random.standard_normal(shape).astype("f4") for name, shape in shapes.items()}
    return trained, {
        "mask": random.random((batch + 1 - shared_batch, 1, T, T)) < 0.8,
        "segment_ids": random.integers(0, 2, (batch, T), np.int32),
        "key_value_seq_lengths": random.integers(5, T, batch, np.int32),
        "local_window_size": np.int32(random.integers(4, T)),
        "dropout_rng": random.integers(0, 99, 2, np.uint32),
    }


@pytest.mark.parametrize("seed", range(12))
def test_nested_vmap_over_random_operands_and_axes(seed):
    random = np.random.default_rng(seed)
    batch, sizes = random.integers(1, 3), (2, 3)
    shared_batch = random.choice([1, batch])
    first, structure = jax.tree.flatten(draw(0, batch, shared_batch))
    is_mapped = random.random((len(first), 2)) < 0.35
    is_mapped[random.integers(len(first)), 0] = is_mapped[random.integers(len(first)), 1] = True

    def entry(*index):
        variants = ([i * mapped for i, mapped in zip(index, row, strict=True)] for row in is_mapped)
        return [jax.tree.leaves(draw(x, batch, shared_batch))[i] for i, x in enumerate(variants)]

    def stack(entries, level):
        """Along a random axis, for the operands that this level maps."""
        axes = [
            int(random.integers(x.ndim + 1)) if mapped else None
            for x, mapped in zip(entries[0], is_mapped[:, level], strict=True)
        ]
        return axes, lambda entries: [
            xs[0] if axis is None else np.stack(xs, axis)
            for axis, *xs in zip(axes, *entries, strict=True)
        ]

    entries = [[entry(i, j) for j in range(sizes[1])] for i in range(sizes[0])]
    inner_axes, stack_inner = stack(entries[0], 1)
    rows = list(map(stack_inner, entries))
    outer_axes, stack_outer = stack(rows, 0)

    function = jax.jit(lambda *leaves: step(*structure.unflatten(leaves)))
    got = jax.jit(jax.vmap(jax.vmap(function, inner_axes), outer_axes))(*stack_outer(rows))
    for i, j in itertools.product(*map(range, sizes)):
        own = jax.tree.map(lambda x, i=i, j=j: np.asarray(x)[i, j], got)
        assert_close(own, function(*entries[i][j]), "float32")


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("shared", ["key", "mask", "bias"])
def test_what_is_not_mapped_is_not_copied(shared, batch):
    keys = 2**14

    def attention(query, key, mask, bias):
        return jax_attn.dot_product_attention(query, key, key, bias, mask)

    def temporary_bytes(entries):
        shapes = {
            "query": ((batch, 64, 1, 8), "float32"),
            "key": ((batch, keys, 1, 8), "float32"),
            "mask": ((batch, 1, 64, keys), bool) if shared == "mask" else None,
            "bias": ((batch, 1, 64, keys), "float32") if shared == "bias" else None,
        }
        types = [x and jax.ShapeDtypeStruct(*x) for x in shapes.values()]
        types[0] = types[0].update(shape=(entries, 2, *types[0].shape))
        over_queries = functools.partial(jax.vmap, in_axes=(0, None, None, None))
        compiled = jax.jit(over_queries(over_queries(attention))).lower(*types).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    smallest_copy = batch * keys * 8
    assert temporary_bytes(16) - temporary_bytes(1) < 15 * 2 * smallest_copy / 4


def test_gradient_of_shared_keys_is_the_sum_over_entries():
    queries, key = normal(0, (3, 2, T, N, 4), "float32"), normal(1, (2, T, 1, 4), "float32")

    def loss(attention, key):
        return jnp.sin(jax.vmap(lambda query: attention(query, key, key))(queries)).sum()

    got, want = (
        jax.grad(functools.partial(loss, f))(key)
        for f in (jax_attn.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(got, want, "float32")


def test_vmap_over_packings():
    tokens = normal(0, (T, N, 4), "float32")

    def gradient(offsets):
        return jax.grad(lambda x: jnp.sin(jax_attn.varlen_attention(x, x, x, offsets)).sum())(
            tokens
        )

    packings = np.array([[0, 3, 10], [2, 2, 7]], np.int32)
    assert_close(jax.vmap(gradient)(packings), np.stack(list(map(gradient, packings))), "float32")
