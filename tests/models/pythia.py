"""EleutherAI's Pythia-70m in plain JAX, with any function for its attention.

Its keys share offsets of up to about 65, many times their spread. That makes it a hard case for the
gradients of a fused attention kernel.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

NAME = "EleutherAI/pythia-70m"

PROSE = """\
The harbour town woke slowly in winter. Before dawn the bakers lit their ovens, and the smell of \
bread drifted down the narrow streets to the quay, where the fishermen were already mending nets \
by lamplight. Nobody hurried. The tide would not turn for another two hours, and the ferry from \
the mainland was always late in bad weather. At the top of the hill stood a school with a single \
classroom, in which one teacher taught arithmetic, history and music to children of every age. \
She had come for a year, meaning to save a little money and move on, and had stayed for thirty. \
When visitors asked her why, she pointed at the window, where the light was rising over the \
water, and said that she had not yet seen it do the same thing twice.
"""


class Pythia:
    def __init__(self):
        """Raises OSError if the model cannot be downloaded."""
        self.config = json.loads(Path(hf_hub_download(NAME, "config.json")).read_text())
        tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # 1.0
        stored = load_file(hf_hub_download(NAME, "model.safetensors"))
        self.parameters = {
            name.removeprefix("gpt_neox."): x
            for name, x in stored.items()
            if name.endswith((".weight", ".bias")) and not name.endswith("attention.bias")
        }

    def tokens(self, count, text=PROSE):
        ids = self.tokenizer.encode(text).ids
        assert len(ids) >= count
        return np.array([ids[:count]])

    def loss(self, parameters, tokens, attention):
        """`attention(query, key, value)` is causal. The rest has the parameters' dtype."""

        def linear(name, x):
            return x @ parameters[f"{name}.weight"].T + parameters.get(f"{name}.bias", 0)

        def norm(name, x):
            normed = jax.nn.standardize(x, epsilon=self.config["layer_norm_eps"])
            return normed * parameters[f"{name}.weight"] + parameters[f"{name}.bias"]

        x = parameters["embed_in.weight"][tokens[:, :-1]]
        for layer in range(self.config["num_hidden_layers"]):
            own = f"layers.{layer}"
            fused = linear(f"{own}.attention.query_key_value", norm(f"{own}.input_layernorm", x))
            heads = fused.reshape(*x.shape[:2], self.config["num_attention_heads"], -1)
            query, key, value = jnp.split(heads, 3, axis=-1)
            attended = attention(self._rotated(query), self._rotated(key), value)
            hidden = linear(f"{own}.mlp.dense_h_to_4h", norm(f"{own}.post_attention_layernorm", x))
            x += linear(f"{own}.mlp.dense_4h_to_h", jax.nn.gelu(hidden, approximate=False))
            x += linear(f"{own}.attention.dense", attended.reshape(x.shape))
        log_odds = jax.nn.log_softmax(linear("embed_out", norm("final_layer_norm", x)))
        return -jnp.take_along_axis(log_odds, tokens[:, 1:, None], axis=-1).mean()

    def _rotated(self, x):
        half = int(x.shape[-1] * self.config["rotary_pct"]) // 2
        frequencies = self.config["rotary_emb_base"] ** (-np.arange(half) / half)
        angles = (np.arange(x.shape[1])[:, None, None] * frequencies).astype(x.dtype)
        first, second, rest = jnp.split(x, (half, 2 * half), axis=-1)
        cos, sin = np.cos(angles), np.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)
