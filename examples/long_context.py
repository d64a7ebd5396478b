"""Finds a needle in a sequence that is spread over all devices, with ring attention.

The last query matches one early key, which lies on another device. Its output must be that key's
value, and the gradient must find its way back there. On a machine without accelerators, four CPU
devices stand in for them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_attn

TOKENS_A_DEVICE = {"cpu": 2048, "gpu": 131072}
HEADS, KEY_HEADS, HEAD_SIZE = 4, 1, 128
TOKENS = P(None, "tokens")


def step(query: Array, key: Array, value: Array, d_out: Array) -> tuple[Array, Array]:
    """On one device's shards: the output, and the gradient of the values."""
    attention = functools.partial(
        jax_attn.ring_attention, axis_name="tokens", layout="zigzag", is_causal=True
    )
    out, pull_back = jax.vjp(attention, query, key, value)
    return out, pull_back(d_out)[2]


def haystack(length: int, needle: int) -> list[Any]:
    random = np.random.default_rng(0)
    query, key, value = (
        random.standard_normal((1, length, heads, HEAD_SIZE), np.float32)
        for heads in (HEADS, KEY_HEADS, KEY_HEADS)
    )
    query[0, -1] = 4 * key[0, needle]
    d_out = np.zeros_like(query)
    d_out[0, -1] = 1
    return [x.astype(jnp.bfloat16) for x in (query, key, value, d_out)]


def search(devices: list[Any]) -> None:
    length = len(devices) * TOKENS_A_DEVICE.get(devices[0].platform, 2048)
    needle = length // 3
    arrays = haystack(length, needle)

    # A model permutes its tokens and their positions once, and stays in this order throughout.
    order = jax_attn.zigzag_order(length, len(devices))
    mesh = jax.make_mesh((len(devices),), ("tokens",), (AxisType.Auto,), devices=devices)
    shards = [jax.device_put(x[:, order], NamedSharding(mesh, TOKENS)) for x in arrays]
    program = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=TOKENS, out_specs=TOKENS))
    compiled = program.lower(*shards).compile()
    out, d_value = (np.asarray(x, np.float32)[0, order.argsort()] for x in compiled(*shards))

    memory: Any = compiled.memory_analysis()
    print(f"{length} tokens on {len(devices)} devices, with the needle at {needle}")
    print(f"temporaries on each device: {memory.temp_size_in_bytes / 2**20:.0f} MiB")
    print(f"all the scores would take:  {HEADS * length**2 * 4 / 2**20:.0f} MiB")
    distances = np.linalg.norm(arrays[2][0, :, 0].astype(np.float32) - out[-1, 0], axis=-1)
    print(f"the last output is the value at {distances.argmin()}")
    print(f"its gradient reaches the value at {np.abs(d_value).sum((1, 2)).argmax()}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    search(jax.devices())
