"""Trains a small causal transformer on jax_attn, and times its step beside stock attention.

Each sequence repeats a random phrase, so only attention can tell which tokens it uses.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_attn

Attention = Callable[..., Array]
Tree = Any


@dataclasses.dataclass(frozen=True)
class Config:
    batch: int
    length: int
    heads: int
    head_size: int
    steps: int
    dtype: Any
    layers: int = 2
    vocabulary: int = 32
    phrase: int = 4

    @property
    def width(self) -> int:
        return self.heads * self.head_size


ON_GPU = Config(batch=4, length=4096, heads=4, head_size=128, steps=200, dtype=jnp.bfloat16)
ON_CPU = Config(batch=4, length=512, heads=2, head_size=32, steps=200, dtype=jnp.float32)


def initialise(config: Config) -> Tree:
    keys = iter(jax.random.split(jax.random.key(0), 2 + 4 * config.layers))

    def matrix(rows: int, columns: int, gain: float = 1.0) -> Array:
        return jax.random.normal(next(keys), (rows, columns)) * gain / rows**0.5

    width = config.width
    return {
        "embedding": matrix(config.vocabulary, width, gain=config.vocabulary**0.5),
        "layers": [
            {
                "qkv": matrix(width, 3 * width),
                "projection": matrix(width, width),
                "up": matrix(width, 2 * width),
                "down": matrix(2 * width, width, gain=0.1),
            }
            for _ in range(config.layers)
        ],
        "head": matrix(width, config.vocabulary),
    }


def normalise(x: Array) -> Array:
    mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + 1e-6)).astype(x.dtype)


def loss_of(parameters: Tree, tokens: Array, config: Config, attention: Attention) -> Array:
    parameters = jax.tree.map(lambda x: x.astype(config.dtype), parameters)
    # With so few words, indexing would make the gradient a scatter of colliding atomics.
    x = (
        jax.nn.one_hot(tokens[:, :-1], config.vocabulary, dtype=config.dtype)
        @ parameters["embedding"]
    )
    for layer in parameters["layers"]:
        qkv = (normalise(x) @ layer["qkv"]).reshape(*x.shape[:2], 3, config.heads, -1)
        mixed = attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += mixed.reshape(x.shape) @ layer["projection"]
        x += jax.nn.gelu(normalise(x) @ layer["up"]) @ layer["down"]
    log_probabilities = jax.nn.log_softmax((normalise(x) @ parameters["head"]).astype(jnp.float32))
    return -jnp.take_along_axis(log_probabilities, tokens[:, 1:, None], axis=-1).mean()


def draw_tokens(step: Array, config: Config) -> Array:
    key = jax.random.fold_in(jax.random.key(1), step)
    phrases = jax.random.randint(key, (config.batch, config.phrase), 0, config.vocabulary)
    return phrases[:, jnp.arange(config.length + 1) % config.phrase]


@functools.partial(jax.jit, static_argnums=(2, 3))
def train_step(
    state: Tree, step: Array, config: Config, attention: Attention
) -> tuple[Tree, Array]:
    """One step of Adam."""
    parameters, mean, variance = state
    tokens = draw_tokens(step, config)
    loss, gradients = jax.value_and_grad(loss_of)(parameters, tokens, config, attention)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
    variance = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, variance, gradients)
    unbias = jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
    rate = 0.4 / config.width * (1 - step / config.steps) * unbias
    parameters = jax.tree.map(
        lambda p, m, v: p - rate * m / (jnp.sqrt(v) + 1e-8), parameters, mean, variance
    )
    return (parameters, mean, variance), loss


def milliseconds_per_step(state: Tree, config: Config, attention: Attention) -> float:
    def run(steps: int) -> float:
        start = time.perf_counter()
        jax.block_until_ready([train_step(state, 1, config, attention)[1] for _ in range(steps)])
        return (time.perf_counter() - start) / steps

    run(1)  # compiles
    return 1e3 * run(max(5, int(0.5 / run(3))))


def main() -> None:
    device = jax.devices()[0]
    config = ON_CPU if device.platform == "cpu" else ON_GPU
    print(f"Training on {device.device_kind}: {config.batch} sequences of {config.length} tokens")

    parameters = initialise(config)
    zeros = jax.tree.map(jnp.zeros_like, parameters)
    state = (parameters, zeros, zeros)
    for step in range(1, config.steps + 1):
        state, loss = train_step(state, step, config, jax_attn.dot_product_attention)
        if step == 1 or step % (config.steps // 10) == 0:
            print(f"step {step:3}  loss {loss:.3f}", flush=True)

    stock: dict[str, Attention] = {"jax.nn": jax.nn.dot_product_attention}
    if device.platform == "gpu" and float(getattr(device, "compute_capability", 0)) >= 8:
        stock["jax.nn, cuDNN"] = functools.partial(stock["jax.nn"], implementation="cudnn")
    ours = milliseconds_per_step(state, config, jax_attn.dot_product_attention)
    print(f"\n{'jax_attn':14}{ours:8.2f} ms a step")
    for name, attention in stock.items():
        theirs = milliseconds_per_step(state, config, attention)
        print(f"{name:14}{theirs:8.2f} ms a step, {theirs / ours:.2f} times as long")


if __name__ == "__main__":
    main()
