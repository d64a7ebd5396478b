"""Trains a Flax Linen model on packed documents, with the batch and the heads sharded over a mesh.

Each document repeats a phrase of its own, so a model learns most if it looks at no other document.
On a machine without accelerators, four CPU devices stand in for them.
"""

import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax import Array
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_attn

ROWS_A_SHARD, LENGTH, MEAN_DOCUMENT, PHRASE = 4, 256, 64, 3
VOCABULARY, WIDTH, HEADS, STEPS = 32, 64, 4, 150


class Model(linen.Module):
    @linen.compact
    def __call__(self, tokens: Array, documents: Array) -> Array:
        # No mask of size T x T is made: the kernels compare ids, and skip what no pair shares.
        attention = jax_attn.flax.attention_fn(is_causal=True, segment_ids=documents)
        x = linen.Dense(WIDTH)(jax.nn.one_hot(tokens, VOCABULARY))
        layer = linen.MultiHeadDotProductAttention(HEADS, attention_fn=attention, use_bias=False)
        x += layer(linen.RMSNorm()(x))
        return linen.Dense(VOCABULARY)(linen.RMSNorm()(x))


def draw_packs(random: np.random.Generator, rows: int) -> tuple[Any, Any]:
    """Tokens, and the number of each one's document within its row."""
    documents = np.cumsum(random.random((rows, LENGTH)) < 1 / MEAN_DOCUMENT, 1, dtype=np.int32)
    phrases = random.integers(0, VOCABULARY, (rows, LENGTH + 1, PHRASE), np.int32)
    return phrases[np.arange(rows)[:, None], documents, np.arange(LENGTH) % PHRASE], documents


def loss_of(parameters: Any, tokens: Array, documents: Array) -> Array:
    logits = jnp.asarray(Model().apply(parameters, tokens, documents))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    return jnp.mean(losses, where=documents[:, :-1] == documents[:, 1:])


def train_step(
    optimiser: optax.GradientTransformation, state: Any, tokens: Array, documents: Array
) -> tuple[Any, Array]:
    parameters, moments = state
    loss, gradients = jax.value_and_grad(loss_of)(parameters, tokens, documents)
    updates, moments = optimiser.update(gradients, moments)
    return (optax.apply_updates(parameters, updates), moments), loss


def shard_over_heads(path: Any, parameter: Array) -> Array:
    """The attention layer's projections are (width, heads, size) and (heads, size, width)."""
    is_out = path[-2].key == "out"
    spec = P() if parameter.ndim != 3 else P("heads") if is_out else P(None, "heads")
    return jax.device_put(parameter, spec)


def train(mesh: Mesh) -> None:
    random, rows = np.random.default_rng(0), ROWS_A_SHARD * mesh.shape["data"]
    optimiser = optax.adam(optax.linear_schedule(1e-2, 0, STEPS))
    with jax.set_mesh(mesh):
        packs = jax.device_put(draw_packs(random, rows), P("data"))
        parameters = jax.jit(Model().init)(jax.random.key(0), *packs)
        parameters = jax.tree.map_with_path(shard_over_heads, parameters)
        state = parameters, optimiser.init(parameters)

        step = jax.jit(functools.partial(train_step, optimiser))
        program = step.lower(state, *packs).compile().as_text() or ""
        collectives = set(re.findall(r" (all-gather|all-reduce|all-to-all)(?:-start)?\(", program))
        print(f"mesh {dict(mesh.shape)}, collectives in a step: {sorted(collectives)}")
        for number in range(STEPS + 1):
            state, loss = step(state, *jax.device_put(draw_packs(random, rows), P("data")))
            value = float(loss)  # waits, so that steps do not queue up
            if number % (STEPS // 5) == 0:
                print(f"step {number:3}  loss {value:.3f}", flush=True)


def mesh_of(devices: list[Any]) -> Mesh:
    heads = math.gcd(len(devices), 2)
    shape = (len(devices) // heads, heads)
    return jax.make_mesh(shape, ("data", "heads"), (AxisType.Auto,) * 2, devices=devices)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    train(mesh_of(jax.devices()))
