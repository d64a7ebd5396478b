"""Generates text with a pretrained SmolLM2, written in Flax NNX, from a paged cache.

    pip install ".[examples]"
    python examples/language_model.py "What is the capital of France?" "Name three fruits."

All questions are answered in one batch. The model is SmolLM2-135M-Instruct (Hugging Face,
Apache 2.0), a download of 270 MB.
"""

import argparse
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import snapshot_download
from jax import Array
from safetensors.flax import load_file
from tokenizers import Tokenizer

import jax_attn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 16

Pools = tuple[Array, Array]  # a layer's pages of keys and of values


class Chunk(NamedTuple):
    """Where a pass's tokens belong. Sequence b has `counts[b]` of them, and then padding."""

    page_table: Array
    starts: Array
    counts: Array

    def positions(self, tokens: int) -> Array:
        return self.starts[:, None] + jnp.arange(tokens)

    def write(self, pool: Array, new: Array) -> Array:
        positions = self.positions(new.shape[1])
        pages = jnp.take_along_axis(self.page_table, positions // PAGE_SIZE, axis=1)
        pages = jnp.where(positions < (self.starts + self.counts)[:, None], pages, len(pool))
        return pool.at[pages, positions % PAGE_SIZE].set(new, mode="drop")


Attention = Callable[[Array, Pools, Chunk], Array]


def our_attention(query: Array, pools: Pools, chunk: Chunk) -> Array:
    lengths = chunk.starts + chunk.counts
    return jax_attn.paged_attention(
        query, *pools, chunk.page_table, lengths, query_seq_lengths=chunk.counts
    )


def stock_attention(query: Array, pools: Pools, chunk: Chunk) -> Array:
    keys, values = (jax.lax.collapse(pool[chunk.page_table], 1, 3) for pool in pools)
    mask = jnp.arange(keys.shape[1]) <= chunk.positions(query.shape[1])[:, None, :, None]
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


def rotate(x: Array, positions: Array, theta: float) -> Array:
    """Rotary embedding, which pairs each channel of a head's first half with one of its second."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    frequencies = theta ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = positions[:, :, None, None] * frequencies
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
        self, x: Array, pools: Pools, chunk: Chunk, attention: Attention
    ) -> tuple[Array, Pools]:
        normed = self.input_layernorm(x)
        query, key, value = (
            project(normed).reshape(*x.shape[:2], -1, self.config.head_size)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        positions = chunk.positions(x.shape[1])
        query, key = (rotate(heads, positions, self.config.rope_theta) for heads in (query, key))
        pools = chunk.write(pools[0], key), chunk.write(pools[1], value)
        x += self.o_proj(attention(query, pools, chunk).reshape(x.shape))

        normed = self.post_attention_layernorm(x)
        x += self.down_proj(jax.nn.silu(self.gate_proj(normed)) * self.up_proj(normed))
        return x, pools


class Model(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.layers = nnx.List([Layer(config, rngs) for _ in range(config.num_hidden_layers)])
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)

    def empty_cache(self, pages: int) -> list[Pools]:
        shape = (pages, PAGE_SIZE, self.config.num_key_value_heads, self.config.head_size)
        dtype = self.embed_tokens.embedding.dtype
        return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in self.layers]

    def __call__(
        self, tokens: Array, cache: list[Pools], chunk: Chunk, attention: Attention
    ) -> tuple[Array, list[Pools]]:
        """The logits after each of `tokens`, and the cache with them in it."""
        x, filled = self.embed_tokens(tokens), []
        for layer, pools in zip(self.layers, cache, strict=True):
            x, pools = layer(x, pools, chunk, attention)
            filled.append(pools)
        return self.embed_tokens.attend(self.norm(x)), filled


def download() -> Path:
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    return Path(snapshot_download(MODEL, allow_patterns=files))


def load(folder: Path, dtype: Any) -> tuple[Model, Any]:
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
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return model, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since 1.0


def chat_prompt(tokenizer: Any, question: str) -> list[int]:
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return list(tokenizer.encode(text).ids)


def batch_of(prompts: Sequence[Sequence[int]], most_tokens: int) -> tuple[Array, Chunk, int]:
    """The padded tokens, where they belong, and how many pages all need to grow by so many."""
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    tokens = [[*prompt, *[0] * (lengths.max() - len(prompt))] for prompt in prompts]
    pages = -(-(lengths + most_tokens) // PAGE_SIZE)
    table = (pages.cumsum() - pages)[:, None] + np.arange(pages.max())
    chunk = Chunk(jnp.asarray(table, jnp.int32), jnp.zeros_like(lengths), jnp.asarray(lengths))
    return jnp.array(tokens, jnp.int32), chunk, int(pages.sum())


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def generate(
    model: Model, prompts: Array, chunk: Chunk, pages: int, most_tokens: int, attention: Attention
) -> Array:
    """The likeliest token at each step. After the end of a text, the end token repeats."""
    batch, end = len(prompts), model.config.eos_token_id

    def goes_on(state: tuple[Array, Array, list[Pools]]) -> Array:
        count, answers, _ = state
        return (count < most_tokens) & jnp.any(answers[:, count - 1] != end)

    def step(state: tuple[Array, Array, list[Pools]]) -> tuple[Array, Array, list[Pools]]:
        count, answers, cache = state
        last = answers[:, count - 1]
        # A sequence that has ended has no query, and so reads nothing.
        latest = Chunk(chunk.page_table, chunk.counts + count - 1, jnp.int32(last != end))
        logits, cache = model(last[:, None], cache, latest, attention)
        chosen = jnp.where(last == end, end, logits[:, 0].argmax(-1))
        return count + 1, answers.at[:, count].set(chosen), cache

    logits, cache = model(prompts, model.empty_cache(pages), chunk, attention)
    first = logits[jnp.arange(batch), chunk.counts - 1].argmax(-1)
    answers = jnp.full((batch, most_tokens), end).at[:, 0].set(first)
    return jax.lax.while_loop(goes_on, step, (jnp.int32(1), answers, cache))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    examples = ["What is attention in a transformer?", "Name three fruits."]
    parser.add_argument("questions", nargs="*", default=examples)
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--folder", type=Path, help="the model's files, instead of a download")
    parser.add_argument("--stock", action="store_true", help="use jax.nn's attention")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    model, tokenizer = load(options.folder or download(), dtype)
    attention = stock_attention if options.stock else our_attention
    prompts = [chat_prompt(tokenizer, question) for question in options.questions]
    answers = generate(model, *batch_of(prompts, options.tokens), options.tokens, attention)
    for question, answer in zip(options.questions, answers.tolist(), strict=True):
        print(f"> {question}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
