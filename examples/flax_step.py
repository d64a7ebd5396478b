"""Times a whole training step of a Flax NNX transformer on jax_attn, stock attention and cuDNN.

Only `attention_fn` differs between the models.
"""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

import jax_attn

Attention = Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class Config:
    length: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    dtype: Any

    @property
    def width(self) -> int:
        return self.heads * self.head_size


ON_GPU = Config(8192, 4, heads=16, key_heads=4, head_size=128, vocabulary=32768, dtype=jnp.bfloat16)
ON_CPU = Config(1024, 1, heads=2, key_heads=1, head_size=32, vocabulary=64, dtype=jnp.float32)
OPTIMISER = optax.adamw(1e-4)
ROUNDS, SECONDS_A_ROUND = 3, 0.4


class Block(nnx.Module):
    def __init__(self, config: Config, attention: Attention, rngs: nnx.Rngs) -> None:
        common: dict[str, Any] = {"dtype": config.dtype, "rngs": rngs}
        self.norms = nnx.List([nnx.RMSNorm(config.width, **common) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(
            config.heads,
            config.width,
            num_kv_heads=config.key_heads,
            attention_fn=attention,
            use_bias=False,
            decode=False,
            **common,
        )
        self.up = nnx.Linear(config.width, 4 * config.width, use_bias=False, **common)
        self.down = nnx.Linear(4 * config.width, config.width, use_bias=False, **common)

    def __call__(self, x: Array, mask: Array | None) -> Array:
        x += self.attention(self.norms[0](x), mask=mask, is_causal=mask is None)
        return x + self.down(jax.nn.gelu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, config: Config, attention: Attention, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(config.vocabulary, config.width, dtype=config.dtype, rngs=rngs)
        self.blocks = nnx.List([Block(config, attention, rngs) for _ in range(config.layers)])
        self.norm = nnx.RMSNorm(config.width, dtype=config.dtype, rngs=rngs)

    def loss(self, tokens: Array, with_mask: bool) -> Array:
        x = self.embed(tokens[:, :-1])
        mask = nnx.make_causal_mask(tokens[:, :-1]) if with_mask else None
        for block in self.blocks:
            x = block(x, mask)
        logits = self.embed.attend(self.norm(x)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train_step(structure: Any, with_mask: bool, state: Any, tokens: Array) -> tuple[Any, Array]:
    parameters, moments = state
    loss, gradients = jax.value_and_grad(
        lambda parameters: nnx.merge(structure, parameters).loss(tokens, with_mask)
    )(parameters)
    updates, moments = OPTIMISER.update(gradients, moments, parameters)
    return (optax.apply_updates(parameters, updates), moments), loss


def cudnn_attention(*inputs: Array, is_causal: bool, **_: Any) -> Array:
    query, key, value = inputs
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=is_causal, implementation="cudnn"
    )


class Trainer:
    def __init__(self, config: Config, attention: Attention, with_mask: bool = False) -> None:
        structure, parameters = nnx.split(Transformer(config, attention, nnx.Rngs(0)))
        self.state = parameters, OPTIMISER.init(parameters)
        shape = (1, config.length + 1)
        self.tokens = jax.random.randint(jax.random.key(1), shape, 0, config.vocabulary)
        step = jax.jit(functools.partial(train_step, structure, with_mask), donate_argnums=0)
        self.step = step.lower(self.state, self.tokens).compile()
        self.third_loss = self.run(3)

    def run(self, steps: int) -> float:
        for _ in range(steps):
            self.state, loss = self.step(self.state, self.tokens)
        return float(loss)

    def seconds_a_step(self, steps: int) -> float:
        start = time.perf_counter()
        self.run(steps)
        return (time.perf_counter() - start) / steps

    def peak_bytes(self) -> int:
        """What the compiled step holds: weights, moments and temporaries."""
        memory: Any = self.step.memory_analysis()
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results


def main() -> None:
    device = jax.devices()[0]
    config = ON_CPU if device.platform == "cpu" else ON_GPU
    print(f"{device.device_kind}: {config.length} tokens, {config.layers} x {config.width} wide")
    trainers = {
        "jax_attn": Trainer(config, jax_attn.flax.attention_fn()),
        "jax_attn, given a mask": Trainer(config, jax_attn.flax.attention_fn(), with_mask=True),
        "stock": Trainer(config, nnx.dot_product_attention),
    }
    if device.platform == "gpu":
        trainers["cuDNN"] = Trainer(config, cudnn_attention)

    # A GPU inherits its clock from what ran before, so each is run as long as it is then timed.
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(ROUNDS):
        for name, trainer in trainers.items():
            steps = max(1, round(SECONDS_A_ROUND / trainer.seconds_a_step(1)))
            trainer.run(steps)
            times[name].append(trainer.seconds_a_step(steps))
    for name, trainer in trainers.items():
        print(
            f"{name:24}{1e3 * statistics.median(times[name]):8.2f} ms a step"
            f"{trainer.peak_bytes() / 2**20:8.0f} MiB   third loss {trainer.third_loss:.4f}"
        )


if __name__ == "__main__":
    main()
