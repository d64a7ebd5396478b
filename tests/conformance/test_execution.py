"""One compiled program, run again and again."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests.cases import Case, assert_close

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
