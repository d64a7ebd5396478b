"""Calls by their sizes and features: as a plan is asked about them, and as cases to run."""

import dataclasses
import functools
import random

import jax
import numpy as np

from jax_attn._backends import convention, workspace
from jax_attn._primitives import kernel_call, selection
from jax_attn._spec import cache
from jax_attn._spec.operands import ceil_div, result_type
from jax_attn._spec.options import Options
from tests.cases import Case, normal

FEATURES = ("segments", "mask", "bias", "cap", "dropout", "reproducible", "packed", "causal")
CACHES = ("fp8-cache", "int8-cache", "nvfp4-cache")
PAGE_SIZE, SEQUENCES = 32, 5


@functools.cache
def _quantised(array, format):
    return jax.eval_shape(functools.partial(cache.quantise, format=format), array)


@dataclasses.dataclass(frozen=True)
class Shapes:
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    dtype: str
    # Of FEATURES and CACHES, and "fp8", "pages", "latent", "selected", "tangent" and "highest".
    features: tuple[str, ...] = ()
    trains: bool = True

    def __str__(self):
        sizes = "x".join(map(str, dataclasses.astuple(self)[:7]))
        return "-".join((self.dtype, sizes, *self.features))

    @classmethod
    def drawn(cls, seed, longest, features=FEATURES):
        rng = random.Random(seed)
        chosen = [name for name in features if rng.random() < 0.2]
        if "packed" in chosen or "pages" in chosen:
            excluded = ("segments", "mask", "bias", *("packed", "dropout") * ("pages" in chosen))
            chosen = [name for name in chosen if name not in excluded]
        key_heads, head_size = rng.choice([1, 2, 3]), rng.choice([32, 64, 96, 128, 192, 256])
        return cls(
            batch=1 if "packed" in chosen else rng.choice([1, 2]),
            queries=rng.choice([1, 5, rng.randint(17, 300), rng.randint(17, longest)]),
            keys=rng.choice([rng.randint(17, longest), 8 * rng.randint(3, longest // 8)]),
            heads=key_heads * rng.choice([1, 4]),
            key_heads=key_heads,
            head_size=head_size,
            value_size=rng.choice([head_size, 64]),
            dtype=rng.choice(["bfloat16", "bfloat16", "float16", "float32"]),
            features=tuple(chosen),
            trains=not {"fp8", "pages"} & set(chosen) and rng.random() < 0.5,
        )

    @property
    def sizes(self):
        """As `Case.draw` takes them."""
        return dataclasses.astuple(self)[:8]

    @property
    def options(self):
        return Options(
            upper=self.keys - self.queries if "causal" in self.features else Options.upper,
            soft_cap=3.0 if "cap" in self.features else None,
            dropout_rate=0.25 if "dropout" in self.features else 0.0,
            precision=jax.lax.Precision.HIGHEST if "highest" in self.features else None,
            reproducible="reproducible" in self.features,
            quantize="fp8" if "fp8" in self.features else None,
            value_size=self.value_size if "latent" in self.features else None,
        )

    @property
    def cache_format(self):
        return next((x.removesuffix("-cache") for x in self.features if x in CACHES), "")

    def operands(self, operation):
        batch, queries, keys, heads = self.batch, self.queries, self.keys, self.heads
        pages = ceil_div(keys, PAGE_SIZE)
        tokens = (pages, PAGE_SIZE) if "pages" in self.features else (batch, keys)
        types = {
            "query": ((batch, queries, heads, self.head_size), self.dtype),
            "key": ((*tokens, self.key_heads, self.head_size), self.dtype),
            "value": ((*tokens, self.key_heads, self.value_size), self.dtype),
        }
        of_features = {
            "segments": {
                "query_segments": ((batch, queries), "int32"),
                "key_segments": ((batch, keys), "int32"),
            },
            "mask": {"mask": ((1, 1, queries, ceil_div(keys, 32)), "uint32")},
            "bias": {"bias": ((1, 1, queries, keys), self.dtype)},
            "dropout": {
                "query_words": ((batch, heads, queries), "uint32"),
                "key_words": ((batch, keys), "uint32"),
            },
            "packed": dict.fromkeys(
                ("query_offsets", "key_offsets"), ((1, SEQUENCES + 1), "int32")
            ),
            "pages": {"page_table": ((batch, pages), "int32")},
        }
        for feature in self.features:
            types |= of_features.get(feature, {})
        operands = {name: jax.ShapeDtypeStruct(*x) for name, x in types.items()}
        for side in ("key", "value") * bool(self.cache_format):
            operands[side], operands[f"{side}_scales"] = _quantised(
                operands[side], self.cache_format
            )
        if "latent" in self.features:
            operands = {name: x for name, x in operands.items() if not name.startswith("value")}
        if operation == "backward":
            residuals = ("out", "lse", "d_out", *self._remainder)
            operands |= {name: result_type(name, operands) for name in residuals}
        if operation == "tangent":
            given = ("lse", "d_query", "d_key", "d_value")
            operands |= {name: result_type(name, operands) for name in given}
        return operands

    def call(self, operation):
        if "selected" in self.features:
            return self._as_lists(operation)
        operands, options = self.operands(operation), self.options
        if operation == "forward":
            names = ("out", "lse", *self._remainder)
            results = {x: result_type(x, operands, self.value_size) for x in names}
        elif operation == "tangent":
            results = {x: result_type(x, operands) for x in ("d_out", "d_lse")}
        else:
            results = {x: result_type(x, operands) for x in ("d_query", "d_key", "d_value")}
            if "bias" in operands:
                results["d_bias"] = kernel_call._bias_gradient_parts(operands, 1)
            results |= kernel_call._centring_arrays(operands, options)
        return convention.attention_call(operation, operands, results, options)

    def _as_lists(self, operation):
        """Every query lists as many keys as there are."""
        operands = self.operands(operation)
        operands["indices"] = jax.ShapeDtypeStruct(
            (self.batch, self.queries, 1, self.keys), "int32"
        )
        given = jax.eval_shape(selection._by_lists, operands, np.arange(self.batch))
        wanted = ("out", "lse") if operation == "forward" else ("d_query", "d_key", "d_value")
        return selection._call_of(operation, given, wanted, Options(value_size=self.value_size))

    def workspace_bound(self, operation):
        operands = self.operands(operation)
        if "selected" in self.features:
            query = self.batch * self.queries, 1, self.heads, self.head_size
            sizes = self.keys, self.key_heads, self.value_size
            return workspace.selection_floats(operation, query, *sizes)
        if "pages" not in self.features and not self.cache_format:
            return workspace.attention_floats(operation, operands, self.options)
        keys = ceil_div(self.keys, PAGE_SIZE) * PAGE_SIZE
        return workspace.split_floats(
            operands["query"].shape, keys, self.key_heads, self.value_size
        )

    @property
    def operations(self):
        return ("forward", *["backward"] * self.trains, *["tangent"] * ("tangent" in self.features))

    def case(self):
        """Of any but a paged call."""
        queries, keys = self.queries, self.keys
        ids = [np.arange(n)[None].repeat(self.batch, 0) * 3 // n for n in (queries, keys)]
        offsets = [np.arange(SEQUENCES + 1) * n // SEQUENCES for n in (queries, keys)]
        of_features = {
            "segments": lambda: {"segment_ids": tuple(ids)},
            "mask": lambda: {"mask": normal(7, (queries, keys), "float32") < 1},
            "bias": lambda: {"bias": normal(8, (queries, keys), self.dtype)},
            "cap": lambda: {"logits_soft_cap": self.options.soft_cap},
            "dropout": lambda: {"dropout_rate": 0.25, "dropout_rng": np.uint32([1, 2])},
            "reproducible": lambda: {"reproducible": True},
            "packed": lambda: dict(zip(("cu_seqlens_q", "cu_seqlens_k"), offsets, strict=True)),
            "causal": lambda: {"is_causal": True},
            "highest": lambda: {"precision": "highest"},
        } | dict.fromkeys(("fp8", "tangent", *CACHES), dict)  # their judges ask for those
        options = {
            name: x for feature in self.features for name, x in of_features[feature]().items()
        }
        if "causal" in self.features and "packed" not in self.features:
            options["query_offset"] = keys - queries
        return Case.draw(*self.sizes, **options)

    @property
    def _remainder(self):
        return ("lse_remainder",) * ("bias" in self.features)
