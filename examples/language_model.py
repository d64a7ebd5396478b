"""A small server for a pretrained SmolLM2, written in Flax NNX, with continuous batching.

    pip install ".[examples]"
    python examples/language_model.py "What is the capital of France?" "Name three fruits."

Requests come and go. Each step is one flat batch of decoding tokens and chunks of prompts, and all
steps run one compiled program. The cache is paged, may be quantised, and holds the instructions
that all requests begin with only once. The model is SmolLM2-135M-Instruct (Hugging Face, Apache
2.0), a download of 270 MB.
"""

import argparse
import collections
import dataclasses
import functools
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import snapshot_download
from jax import Array
from jax.typing import ArrayLike
from safetensors.flax import load_file
from tokenizers import Tokenizer

import jax_attn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 16
INSTRUCTIONS = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"

Pools = tuple[Any, Any]  # a layer's pages of keys and of values: arrays, or QuantizedArrays


class Batch(NamedTuple):
    """Where a step's tokens belong. Those past the last offset are padding."""

    page_table: ArrayLike
    lengths: ArrayLike
    offsets: ArrayLike

    def places(self, tokens: int) -> tuple[Array, Array]:
        """Each token's sequence, and its position in that."""
        ends, index = jnp.asarray(self.offsets)[1:], jnp.arange(tokens)
        sequences = jnp.searchsorted(ends, index, side="right").clip(max=len(ends) - 1)
        return sequences, (self.lengths - ends)[sequences] + index


Attention = Callable[[Array, Pools, Batch], Array]


def our_attention(query: Array, pools: Pools, batch: Batch) -> Array:
    return jax_attn.ragged_paged_attention(query, *pools, *batch)


def stock_attention(query: Array, pools: Pools, batch: Batch) -> Array:
    """Every token against the whole pool, with a mask for what is its own."""
    sequences, positions = batch.places(len(query))
    table = jnp.asarray(batch.page_table)[sequences]
    slots = jax.lax.collapse(table[:, :, None] * PAGE_SIZE + jnp.arange(PAGE_SIZE), 1)
    keys, values = (jax.lax.collapse(pool, 0, 2) for pool in pools)
    is_seen = jnp.arange(slots.shape[1]) <= positions[:, None]
    rows = jnp.arange(len(query))[:, None]
    mask = jnp.zeros((len(query), len(keys)), bool).at[rows, slots].max(is_seen)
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
    angles = positions[:, None, None] * frequencies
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
        self, x: Array, pools: Pools, batch: Batch, attention: Attention
    ) -> tuple[Array, Pools]:
        normed = self.input_layernorm(x)
        query, key, value = (
            project(normed).reshape(len(x), -1, self.config.head_size)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        _, positions = batch.places(len(x))
        query, key = (rotate(heads, positions, self.config.rope_theta) for heads in (query, key))
        pools = (
            jax_attn.append_to_pages(pools[0], key, *batch),
            jax_attn.append_to_pages(pools[1], value, *batch),
        )
        x += self.o_proj(attention(query, pools, batch).reshape(x.shape))

        normed = self.post_attention_layernorm(x)
        x += self.down_proj(jax.nn.silu(self.gate_proj(normed)) * self.up_proj(normed))
        return x, pools


class Model(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.layers = nnx.List([Layer(config, rngs) for _ in range(config.num_hidden_layers)])
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)

    def empty_cache(self, pages: int, format: Any = None) -> list[Pools]:
        def pool() -> Any:
            shape = (pages, PAGE_SIZE, self.config.num_key_value_heads, self.config.head_size)
            zeros = jnp.zeros(shape, self.embed_tokens.embedding.dtype)
            return jax_attn.quantize_cache(zeros, format) if format else zeros

        return [(pool(), pool()) for _ in self.layers]

    def __call__(
        self, tokens: Array, cache: list[Pools], batch: Batch, attention: Attention
    ) -> tuple[Array, list[Pools]]:
        """The state after each of `tokens`, and the cache with them in it."""
        x, filled = self.embed_tokens(tokens), []
        for layer, pools in zip(self.layers, cache, strict=True):
            x, pools = layer(x, pools, batch, attention)
            filled.append(pools)
        return self.norm(x), filled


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


@functools.partial(jax.jit, static_argnames="attention", donate_argnames="cache")
def choose_tokens(
    model: Model, tokens: ArrayLike, cache: list[Pools], batch: Batch, attention: Attention
) -> tuple[Array, list[Pools]]:
    """The likeliest token to follow each sequence."""
    states, cache = model(jnp.asarray(tokens), cache, batch, attention)
    return model.embed_tokens.attend(states[jnp.asarray(batch.offsets)[1:] - 1]).argmax(-1), cache


@dataclasses.dataclass(eq=False)
class Request:
    tokens: list[int]  # the prefix, the prompt and the answer so far
    answer_begins: int
    most_tokens: int  # of all those
    cached: int  # so many of them are in the cache
    pages: list[int]

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.answer_begins :]


@dataclasses.dataclass
class Server:
    model: Model
    prefix: Sequence[int] = ()  # that every request begins with
    format: str | None = None
    attention: Attention = our_attention
    step_tokens: int = 64
    most_requests: int = 8  # in one step
    most_pages: int = 32  # of one request
    pool_pages: int = 128

    def __post_init__(self) -> None:
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []
        self.cache = self.model.empty_cache(self.pool_pages, self.format)
        self.processed_tokens = 0

        # Only whole pages can be shared, and they are filled once.
        self.shared_pages = list(range(len(self.prefix) // PAGE_SIZE))
        self.free_pages = list(range(len(self.shared_pages), self.pool_pages))
        shared = list(self.prefix[: len(self.shared_pages) * PAGE_SIZE])
        filling = Request(shared, len(shared), len(shared), 0, self.shared_pages)
        while filling.cached < len(shared):
            self._compute([filling])

    def submit(self, prompt: Sequence[int], most_tokens: int) -> Request:
        tokens, shared = [*self.prefix, *prompt], self.shared_pages
        room = min(self.most_pages, self.pool_pages) * PAGE_SIZE - len(tokens)
        if not prompt or not 0 < most_tokens <= room:
            raise ValueError(
                f"a request needs a prompt, and has room for an answer of {room} tokens"
            )
        request = Request(
            tokens, len(tokens), len(tokens) + most_tokens, len(shared) * PAGE_SIZE, list(shared)
        )
        self.waiting.append(request)
        return request

    def step(self) -> list[Request]:
        """Returns the requests that have ended."""
        self._admit()
        # Decoding goes first, and prompts share what is left of the step.
        self.running.sort(key=lambda request: not request.answer)
        ended = []
        for request, token in zip(self.running, self._compute(self.running), strict=False):
            if request.cached < len(request.tokens):
                continue
            request.tokens.append(token)
            if (
                token == self.model.config.eos_token_id
                or len(request.tokens) == request.most_tokens
            ):
                ended.append(request)
        for request in ended:
            self.running.remove(request)
            self.free_pages += request.pages[len(self.shared_pages) :]
        return ended

    def _admit(self) -> None:
        """A request gets all the pages that it may need, so that none has to be evicted."""
        while self.waiting and len(self.running) < self.most_requests:
            needed = math.ceil(self.waiting[0].most_tokens / PAGE_SIZE) - len(self.shared_pages)
            if needed > len(self.free_pages):
                return
            self.running.append(self.waiting.popleft())
            self.running[-1].pages += [self.free_pages.pop() for _ in range(needed)]

    def _compute(self, requests: Sequence[Request]) -> list[int]:
        """Puts as many of their tokens in the cache as a step has room for."""
        tokens: list[int] = []
        table = np.zeros((self.most_requests, self.most_pages), np.int32)
        lengths, offsets = np.zeros(len(table), np.int32), np.zeros(len(table) + 1, np.int32)
        for row, request in enumerate(requests):
            chunk = request.tokens[request.cached :][: self.step_tokens - len(tokens)]
            tokens += chunk
            request.cached += len(chunk)
            table[row, : len(request.pages)] = request.pages
            lengths[row], offsets[row + 1 :] = request.cached, len(tokens)
        self.processed_tokens += len(tokens)
        padded = np.pad(np.array(tokens, np.int32), (0, self.step_tokens - len(tokens)))
        batch = Batch(table, lengths, offsets)
        chosen, self.cache = choose_tokens(self.model, padded, self.cache, batch, self.attention)
        return list(chosen.tolist())


def serve(
    server: Server, prompts: Sequence[Sequence[int]], most_tokens: int
) -> Iterator[tuple[int, list[int]]]:
    """A prompt arrives with every step. Gives its index and its answer, as they end."""
    requests: list[Request] = []
    while len(requests) < len(prompts) or server.waiting or server.running:
        if len(requests) < len(prompts):
            requests.append(server.submit(prompts[len(requests)], most_tokens))
        for request in server.step():
            yield requests.index(request), request.answer


@functools.partial(jax.jit, static_argnames="format")
def perplexity(model: Model, texts: Array, format: str | None) -> Array:
    """Of (texts, tokens), each of which attends to what the cache has kept of those before it."""
    pages = math.ceil(texts.shape[1] / PAGE_SIZE)
    batch = Batch(
        jnp.arange(pages)[None], jnp.array([texts.shape[1]]), jnp.array([0, texts.shape[1]])
    )

    def loss(tokens: Array) -> Array:
        states, _ = model(tokens, model.empty_cache(pages, format), batch, our_attention)
        logits = model.embed_tokens.attend(states[:-1]).astype(jnp.float32)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, None], 1).mean()

    return jnp.exp(jax.lax.map(loss, texts).mean())


def chat_tokens(tokenizer: Any, role: str, text: str) -> list[int]:
    then = "<|im_start|>assistant\n" if role == "user" else ""
    return list(tokenizer.encode(f"<|im_start|>{role}\n{text}<|im_end|>\n{then}").ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    examples = ["What is attention in a transformer?", "Name three fruits.", "Who was Euclid?"]
    parser.add_argument("questions", nargs="*", default=examples)
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--cache", choices=["fp8", "int8", "nvfp4"], help="quantise it")
    parser.add_argument("--folder", type=Path, help="the model's files, instead of a download")
    parser.add_argument("--stock", action="store_true", help="use jax.nn's attention")
    parser.add_argument("--perplexity", type=Path, metavar="FILE", help="measure that on a text")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    if options.stock and options.cache:
        parser.error("jax.nn's attention takes no quantised cache")

    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    model, tokenizer = load(options.folder or download(), dtype)
    if options.perplexity:
        tokens = jnp.array(tokenizer.encode(options.perplexity.read_text()).ids, jnp.int32)
        if len(tokens) < 2:
            parser.error(f"{options.perplexity} has fewer than two tokens")
        size = min(len(tokens), 1024)
        texts = tokens[: len(tokens) // size * size].reshape(-1, size)
        print(f"perplexity {perplexity(model, texts, options.cache):.2f} on {texts.size} tokens")
        return

    prefix = chat_tokens(tokenizer, "system", INSTRUCTIONS)
    prompts = [chat_tokens(tokenizer, "user", question) for question in options.questions]
    pages = math.ceil((len(prefix) + max(map(len, prompts)) + options.tokens) / PAGE_SIZE)
    attention = stock_attention if options.stock else our_attention
    server = Server(model, prefix, options.cache, attention, most_pages=pages, pool_pages=8 * pages)

    # Filling the prefix has compiled the step.
    start, before, generated = time.perf_counter(), server.processed_tokens, 0
    for index, answer in serve(server, prompts, options.tokens):
        print(
            f"> {options.questions[index]}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n"
        )
        generated += len(answer)
    seconds = time.perf_counter() - start
    print(
        f"{generated / seconds:.1f} tokens a second generated, "
        f"{(server.processed_tokens - before) / seconds:.1f} with the prompts"
    )


if __name__ == "__main__":
    main()
