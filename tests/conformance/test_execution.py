"""One compiled program, run again and again."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jax_attn
from tests.cases import Case, assert_close, assert_right, normal
from tests.pages import PagedCase

fused = functools.partial(jax_attn.dot_product_attention, implementation="fused", is_causal=True)


def step(lengths, *inputs):
    out, pull_back = jax.vjp(functools.partial(fused, key_value_seq_lengths=lengths), *inputs)
    return out, *pull_back(out)


def test_repeated_runs_from_two_threads(backend):
    """On a GPU the calls are captured in a graph, whose replays must clear their counters."""
    batch = 24 if backend.is_gpu else 2
    graphs = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    calls = [
        (
            np.full(batch, 256 - 70 * seed, np.int32),
            *Case.draw(batch, 256, 256, 4, 2, seed=seed).inputs,
        )
        for seed in range(3)
    ]
    lowered = jax.jit(step).lower(*calls[0])
    compiled = lowered.compile(graphs if backend.is_gpu else None)
    expected = [jax.device_get(step(*call)) for call in calls]
    calls = jax.device_put(calls)
    order = [0, 0, 1, 2, 1, 0, 2, 2] * (4 if backend.is_gpu else 1)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda index: jax.device_get(compiled(*calls[index])), order)
        for index, result in zip(order, results, strict=True):
            assert_close(result, expected[index])


def test_threads_decode_different_shapes(backend):
    """They take one kernel, with different amounts of shared memory."""
    decode = jax.jit(functools.partial(fused, is_causal=False))
    calls = [jax.device_put(Case.draw(8, 1, 1024, 8, heads, 128).inputs) for heads in (8, 1)]
    expected = [jax.device_get(decode(*call)) for call in calls]

    def repeat(thread):
        results = [decode(*calls[thread % 2]) for _ in range(500 if backend.is_gpu else 1)]
        return jax.block_until_ready(results)[-1]

    with ThreadPoolExecutor(8) as pool:
        for thread, result in enumerate(pool.map(repeat, range(8 if backend.is_gpu else 2))):
            assert_close(result, expected[thread % 2])


def test_threads_serve_different_mixes(backend):
    """One program, whose plan each call makes in a workspace of its own."""
    mixes = [([300, 9, 70], [20, 1, 3]), ([5, 300, 200], [1, 22, 1])]
    cases = [PagedCase.draw(lengths, 16, counts) for lengths, counts in mixes]
    with ThreadPoolExecutor(8) as pool:
        order = cases * (16 if backend.is_gpu else 1)
        for paged, results in zip(order, pool.map(PagedCase.run_ragged, order), strict=True):
            assert_right(paged.case, results)


@pytest.mark.parametrize("kind", ["few keys", "whole heads", "shared bias", "tangent"])
def test_threads_run_short_sequences(backend, kind):
    """Each call has sums of its own, though its blocks' numbers are those of the others."""
    batch, queries, keys, options = {
        "few keys": (1, 1200, 77, {}),
        "whole heads": (66 if backend.is_gpu else 3, 70, 136, {}),
        "shared bias": (6, 70, 136, {"bias": normal(8, (2, 70, 136), "bfloat16")}),
        "tangent": (2, 70, 136, {}),
    }[kind]
    cases = [Case.draw(batch, queries, keys, 2, 2, seed=seed, **options) for seed in range(2)]

    @jax.jit
    def run(arguments):
        if kind == "tangent":
            return jax.jvp(fused, arguments[0], arguments[0])
        return cases[0].step(*arguments, implementation="fused")

    calls = [jax.device_put(case.arguments) for case in cases]
    expected = [jax.device_get(run(call)) for call in calls]
    order = [0, 1] * (32 if backend.is_gpu else 1)
    with ThreadPoolExecutor(8) as pool:
        for index, results in zip(order, pool.map(lambda i: run(calls[i]), order), strict=True):
            assert_close(results, expected[index])


def test_threads_race_to_launch_a_function_first(backend):
    def score_mod(score, b, h, i, j):
        return score + (i - 3 * j) % 11 / 7  # which no other test has loaded

    case = Case.draw(1, 130, 130, 2, 1, is_causal=True, score_mod=Partial(score_mod))
    attend = functools.partial(jax_attn.attention_with_lse, implementation="fused", **case.options)
    compiled, threads = jax.jit(attend).lower(*case.inputs).compile(), 8 if backend.is_gpu else 2
    start = threading.Barrier(threads)

    def launch(_):
        start.wait()
        return jax.device_get(compiled(*case.inputs))

    with ThreadPoolExecutor(threads) as pool:
        for results in pool.map(launch, range(threads)):
            assert_right(case, results)


@pytest.mark.parametrize("keys_are_mapped", [False, True], ids=["by all", "by runs"])
def test_entries_share_keys_under_vmap(backend, keys_are_mapped):
    """The queries have three batch axes, and the keys one or two of them."""
    case = Case.draw(8, 70, 140, 2, 1)
    query = case.query.reshape(2, 2, 2, *case.query.shape[1:])
    key, value = (x[: 4 if keys_are_mapped else 2] for x in case.inputs[1:])
    lengths = np.array([140, 33], np.int32)
    inner = jax.vmap(functools.partial(step, lengths), (0, None, None))
    if keys_are_mapped:
        key, value = (x.reshape(2, 2, *x.shape[1:]) for x in (key, value))
    axis = 0 if keys_are_mapped else None
    got = jax.jit(jax.vmap(inner, (0, axis, axis)))(query, key, value)

    copies = (
        np.broadcast_to(x.reshape(-1, 1, 2, *x.shape[-3:]), (2, 2, 2, *x.shape[-3:]))
        for x in (key, value)
    )
    flat = (x.reshape(8, *x.shape[-3:]) for x in (query, *copies))
    want = jax.jit(step)(np.tile(lengths, 4), *flat)
    assert_close([x.reshape(8, *x.shape[-3:]) for x in got], want)


def test_ring_of_two_on_one_device(backend):
    order = jax_attn.zigzag_order(400, 2)
    inputs = Case.draw(1, 400, 400, 2, 1).inputs

    def ring(*inputs):
        options = {"axis_name": "ring", "layout": "zigzag", **fused.keywords}
        shards = (x[:, order].reshape(1, 2, 200, *x.shape[2:]) for x in inputs)
        mapped = jax.vmap(functools.partial(jax_attn.ring_attention, **options), 1, 1, "ring")
        return jax.lax.collapse(mapped(*shards), 1, 3)[:, order.argsort()]

    def with_gradients(attention):
        out, pull_back = jax.vjp(attention, *inputs)
        return out, pull_back(inputs[0])

    assert_close(*(jax.jit(with_gradients, static_argnums=0)(f) for f in (ring, fused)))


@pytest.mark.launches_nothing
def test_memory_is_linear_in_the_length(backend):
    def temporary_bytes(tokens):
        array = jax.ShapeDtypeStruct((1, tokens, 4, 128), jnp.bfloat16)
        lengths = jax.ShapeDtypeStruct((1,), jnp.int32)
        compiled = jax.jit(step).lower(lengths, array, array, array).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    bytes_of_query = 2**18 * 4 * 128 * 2
    assert temporary_bytes(2**18) <= 2.2 * bytes_of_query
    assert temporary_bytes(2**18) <= 16.1 * temporary_bytes(2**14)


@pytest.mark.launches_nothing
def test_memory_does_not_follow_the_number_of_sequences(backend):
    def varlen_step(offsets, *inputs):
        options = {"cu_seqlens_q": offsets, **fused.keywords}
        out, pull_back = jax.vjp(functools.partial(jax_attn.varlen_attention, **options), *inputs)
        return out, *pull_back(out)

    def temporary_bytes(sequences):
        array = jax.ShapeDtypeStruct((32768, 32, 64), jnp.bfloat16)
        offsets = jax.ShapeDtypeStruct((sequences + 1,), jnp.int32)
        compiled = jax.jit(varlen_step).lower(offsets, array, array, array).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    few, many = temporary_bytes(8), temporary_bytes(4096)
    print(f"{few / 1e6:.0f} MB, {many / 1e6:.0f} MB")
    assert many < few + 64e6  # of which a centre for each sequence takes 17
