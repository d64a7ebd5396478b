"""Generates text with a pretrained SmolLM2, written in Flax NNX, through jax_attn.

    pip install ".[examples]"
    python examples/language_model.py "What is the capital of France?"

The model is SmolLM2-135M-Instruct (Hugging Face, Apache 2.0), a download of 270 MB.
"""

import argparse
import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import snapshot_download
from jax import Array
from safetensors.flax import load_file
from tokenizers import CompiledTokenizer, Tokenizer

import jax_attn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Takes queries, a whole cache of keys and of values, and the position of the first query.
Attention = Callable[[Array, Array, Array, Array], Array]
Cache = list[tuple[Array, Array]]  # keys and values for each layer


def our_attention(query: Array, keys: Array, values: Array, position: Array) -> Array:
    return jax_attn.dot_product_attention(
        query, keys, values, is_causal=True, query_offset=position
    )


def stock_attention(query: Array, keys: Array, values: Array, position: Array) -> Array:
    mask = jnp.arange(keys.shape[1]) <= position + jnp.arange(query.shape[1])[:, None]
    return jax.nn.dot_product_attention(query, keys, values, mask=mask)


@dataclasses.dataclass(frozen=True)
class Config:
    """Named as in the model's config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


def rotate(x: Array, position: Array, theta: float) -> Array:
    """Rotary embedding, which pairs each channel of a head's first half with one of its second."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    frequencies = theta ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = (position + jnp.arange(x.shape[1]))[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(
        x.dtype
    )


class Layer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        width, key_width = config.hidden_size, config.num_key_value_heads * config.head_size
        self.config = config
        self.input_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.q_proj = linear(width, width)
        self.k_proj = linear(width, key_width)
        self.v_proj = linear(width, key_width)
        self.o_proj = linear(width, width)
        self.post_attention_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.gate_proj = linear(width, config.intermediate_size)
        self.up_proj = linear(width, config.intermediate_size)
        self.down_proj = linear(config.intermediate_size, width)

    def __call__(
        self, x: Array, cache: tuple[Array, Array], position: Array, attention: Attention
    ) -> tuple[Array, tuple[Array, Array]]:
        normed = self.input_layernorm(x)
        query, key, value = (
            project(normed).reshape(*x.shape[:2], -1, self.config.head_size)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = (rotate(heads, position, self.config.rope_theta) for heads in (query, key))
        keys = jax.lax.dynamic_update_slice_in_dim(cache[0], key, position, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(cache[1], value, position, axis=1)
        x += self.o_proj(attention(query, keys, values, position).reshape(x.shape))

        normed = self.post_attention_layernorm(x)
        x += self.down_proj(jax.nn.silu(self.gate_proj(normed)) * self.up_proj(normed))
        return x, (keys, values)


class Model(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.layers = nnx.List([Layer(config, rngs) for _ in range(config.num_hidden_layers)])
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        shape = (batch, capacity, self.config.num_key_value_heads, self.config.head_size)
        zeros = jnp.zeros(shape, self.embed_tokens.embedding.dtype)
        return [(zeros, zeros) for _ in self.layers]

    def __call__(
        self, tokens: Array, cache: Cache, position: Array, attention: Attention
    ) -> tuple[Array, Cache]:
        """The logits after each of `tokens`, which begin at `position`, and the cache with them."""
        x, filled = self.embed_tokens(tokens), []
        for layer, own_cache in zip(self.layers, cache, strict=True):
            x, own_cache = layer(x, own_cache, position, attention)
            filled.append(own_cache)
        return self.embed_tokens.attend(self.norm(x)), filled


def download() -> Path:
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    return Path(snapshot_download(MODEL, allow_patterns=files))


def load(folder: Path, dtype: Any) -> tuple[Model, CompiledTokenizer]:
    settings = json.loads((folder / "config.json").read_text())
    config = Config(**{field.name: settings[field.name] for field in dataclasses.fields(Config)})
    stored = {
        name.replace("self_attn.", "").replace("mlp.", ""): weight
        for name, weight in load_file(folder / "model.safetensors").items()
    }
    model = nnx.eval_shape(lambda: Model(config, nnx.Rngs(0)))
    for (*owner, kind), parameter in nnx.to_flat_state(nnx.state(model)):
        weight = stored[".".join(map(str, ("model", *owner, "weight")))].astype(dtype)
        parameter.set_value(weight.T if kind == "kernel" else weight)
    return model, Tokenizer.from_file(str(folder / "tokenizer.json")).compile()


def chat_prompt(tokenizer: CompiledTokenizer, question: str) -> Array:
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return jnp.array([tokenizer.encode(text).ids], jnp.int32)


@functools.partial(jax.jit, static_argnums=(2, 3))
def generate(model: Model, prompt: Array, most_tokens: int, attention: Attention) -> Array:
    """The likeliest token at each step. After the end of the text, the end token repeats."""
    batch, length = prompt.shape
    end = model.config.eos_token_id

    def goes_on(state: tuple[Array, Array, Cache]) -> Array:
        count, answer, _ = state
        return (count < most_tokens) & jnp.any(answer[:, count - 1] != end)

    def step(state: tuple[Array, Array, Cache]) -> tuple[Array, Array, Cache]:
        count, answer, cache = state
        last = answer[:, count - 1]
        logits, cache = model(last[:, None], cache, length + count - 1, attention)
        chosen = jnp.where(last == end, end, logits[:, 0].argmax(-1))
        return count + 1, answer.at[:, count].set(chosen), cache

    cache = model.empty_cache(batch, length + most_tokens)
    logits, cache = model(prompt, cache, jnp.int32(0), attention)
    answer = jnp.full((batch, most_tokens), end).at[:, 0].set(logits[:, -1].argmax(-1))
    return jax.lax.while_loop(goes_on, step, (jnp.int32(1), answer, cache))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="What is attention in a transformer?")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--folder", type=Path, help="the model's files, instead of a download")
    parser.add_argument("--stock", action="store_true", help="use jax.nn's attention")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    model, tokenizer = load(options.folder or download(), dtype)
    attention = stock_attention if options.stock else our_attention
    answer = generate(model, chat_prompt(tokenizer, options.question), options.tokens, attention)
    print(tokenizer.decode(answer[0].tolist(), skip_special_tokens=True))


if __name__ == "__main__":
    main()
