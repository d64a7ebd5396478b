"""Our kernels and their peers, behind one interface."""

import dataclasses
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api.attention import dot_product_attention
from jax_attn._api.varlen import varlen_attention
from jax_attn._cli.bench import accuracy
from jax_attn._cli.bench.accuracy import Arrays
from jax_attn._cli.bench.workloads import Inputs, Workload

OURS = "jax_attn"
FA3_PAGED = "fa3-paged"
FLASH_MLA = "flash-mla"

_MOST_LOGITS_IN_MEMORY = 2**30


@dataclasses.dataclass(frozen=True)
class Runner:
    start: Callable[[], dict[str, Any]]  # may return before the work is done
    wait: Callable[[dict[str, Any]], object]
    to_numpy: Callable[[Any], Any]
    temporary_bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class Contestant:
    name: str
    platforms: tuple[str, ...]
    module: str
    # Takes the imported module, the workload, the mode and the inputs. Raises to refuse. None for
    # a peer that is raced only with a cache; see decoding.py and latent.py.
    build: Callable[[Any, Workload, str, Inputs], Runner] | None

    def load(self) -> Any:
        return importlib.import_module(self.module)


def compiled_runner(function: Callable[[Any], Arrays], inputs: Any) -> Runner:
    compiled = jax.jit(function).lower(inputs).compile()
    temporaries = getattr(compiled.memory_analysis(), "temp_size_in_bytes", None)
    return Runner(lambda: compiled(inputs), jax.block_until_ready, np.asarray, temporaries)


def errors(runner: Runner, workload: Workload, expected: Arrays) -> list[float]:
    samples = {
        name: runner.to_numpy(accuracy.sample(name, array, workload))
        for name, array in runner.start().items()
    }
    return accuracy.relative_errors(samples, expected)


def in_jax(
    attend: Callable[..., Array], module: Any, workload: Workload, mode: str, inputs: Inputs
) -> Runner:
    if workload.pattern and attend is not ours:
        raise NotImplementedError("takes no functions")

    def function(inputs: Inputs) -> Arrays:
        attention = functools.partial(attend, module, workload, inputs.given)
        if mode == "step":
            return accuracy.training_step(attention, inputs.trained, inputs.d_out)
        return {"out": attention(inputs.trained)}

    chosen = {"JAX_ATTN_KERNELS": workload.kernels} if workload.kernels else {}
    with mock.patch.dict(os.environ, chosen):
        return compiled_runner(function, inputs)


def in_torch(
    attend: Callable[..., Any], module: Any, workload: Workload, mode: str, inputs: Inputs
) -> Runner:
    if workload.bias:
        raise NotImplementedError("has no bias")
    if workload.pattern and attend is not _flex_attention:
        raise NotImplementedError("takes no functions")
    torch = importlib.import_module("torch")
    jax.block_until_ready(inputs)
    trained = {
        name: torch.from_dlpack(x).requires_grad_(mode == "step")
        for name, x in inputs.trained.items()
    }
    given = {
        name: torch.from_dlpack(x)
        for name, x in inputs.given.items()
        if name in ("offsets", "slopes")
    }
    d_out = torch.from_dlpack(inputs.d_out)

    def start() -> dict[str, Any]:
        out = attend(module, workload, given, trained)
        if mode != "step":
            return {"out": out}
        gradients = torch.autograd.grad(out, list(trained.values()), d_out)
        return {"out": out} | dict(zip(trained, gradients, strict=True))

    return torch_runner(torch, start, in_graph=d_out.is_cuda and mode != "step")


def torch_runner(torch: Any, start: Callable[[], dict[str, Any]], *, in_graph: bool) -> Runner:
    return Runner(
        _as_cuda_graph(torch, start) if in_graph else start,
        lambda results: results["out"].is_cuda and torch.cuda.synchronize(),
        lambda tensor: tensor.detach().float().cpu().numpy(),
    )


def _as_cuda_graph(torch: Any, start: Callable[[], dict[str, Any]]) -> Callable[[], dict[str, Any]]:
    """PyTorch can take longer to launch a short call than the GPU takes to run it."""
    start()  # loads the kernels, which a capture cannot
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = start()

    # The graph knows its inputs only by their addresses, and `start` keeps them alive.
    def replay(_: object = start) -> dict[str, Any]:
        graph.replay()
        return results

    return replay


def tokens(trained: dict[str, Any]) -> tuple[Any, Any, Any]:
    return trained["query"], trained["key"], trained["value"]


def _packed_tokens(trained: dict[str, Any]) -> tuple[Any, Any, Any]:
    query, key, value = tokens(trained)
    return query[0], key[0], value[0]


def ours(_: Any, workload: Workload, given: Arrays, trained: Arrays) -> Array:
    options: dict[str, Any] = workload.own_options | {
        "implementation": "fused",
        "sinks": trained.get("sinks"),
        "dropout_rng": given["dropout_rng"],
    }
    if workload.sequences and workload.packed_as == "offsets":
        query, key, value = _packed_tokens(trained)
        return varlen_attention(query, key, value, given["offsets"], **options)[None]
    if workload.sequences:
        argument = "mask" if workload.packed_as == "mask" else "segment_ids"
        options[argument] = given[workload.packed_as]
    if workload.pattern:
        options |= {
            "mask": given.get("block_mask"),
            "score_mod": workload.functions(jnp, given | trained)[1],
        }
    return dot_product_attention(*tokens(trained), trained.get("bias"), **options)


def _like_stock(
    module: Any, workload: Workload, given: Arrays, trained: Arrays, **more: Any
) -> Array:
    return module.dot_product_attention(
        *tokens(trained), trained.get("bias"), given.get("mask"), **workload.options, **more
    )


def _xla(module: Any, workload: Workload, given: Arrays, trained: Arrays) -> Array:
    if workload.batch * workload.heads * workload.length * workload.keys > _MOST_LOGITS_IN_MEMORY:
        raise NotImplementedError("would hold too many logits")
    return _like_stock(module, workload, given, trained, implementation="xla")


def _flash_attention_jax(module: Any, workload: Workload, given: Arrays, trained: Arrays) -> Array:
    if workload.head_size != 128:
        raise NotImplementedError("built for head size 128 only")
    options = {"is_causal": workload.causal, "window_size": workload.window or (-1, -1)}
    if not workload.sequences:
        return module.flash_mha(*tokens(trained), **options)
    longest = dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(workload.sequences))
    return module.flash_mha_varlen(
        *_packed_tokens(trained), given["offsets"], **longest, **options
    )[None]


def _flash_attention_torch(module: Any, workload: Workload, given: Any, trained: Any) -> Any:
    if trained["query"].requires_grad or workload.window:
        raise NotImplementedError("built for the forward pass without windows")
    if not workload.sequences:
        return module.flash_attn_func(*tokens(trained), causal=workload.causal)
    both_sides = (*[given["offsets"]] * 2, *[max(workload.sequences)] * 2)
    return module.flash_attn_varlen_func(
        *_packed_tokens(trained), *both_sides, causal=workload.causal
    )[None]


def _torch(module: Any, workload: Workload, _: Any, trained: Any) -> Any:
    if workload.window or workload.sequences:
        raise NotImplementedError("has no windows and no packed sequences")
    return module.nn.functional.scaled_dot_product_attention(
        *(tensor.transpose(1, 2) for tensor in tokens(trained)),
        is_causal=workload.causal,
        enable_gqa=workload.heads != workload.key_heads,
    ).transpose(1, 2)


def _torch_with(kernels: str, module: Any, *arguments: Any) -> Any:
    backends = importlib.import_module("torch.nn.attention")
    with backends.sdpa_kernel(getattr(backends.SDPBackend, kernels)):
        return _torch(module, *arguments)


def _flex_attention(module: Any, workload: Workload, given: Any, trained: Any) -> Any:
    """Its first call, which is not timed, compiles it and makes its block mask."""
    if not workload.pattern:
        raise NotImplementedError("is raced only on patterns")
    if "attend" not in given:
        torch = importlib.import_module("torch")
        torch.compiler.reset()
        mask_mod, score_mod = workload.functions(torch, given | trained)
        mask_mod = mask_mod or (workload.causal and (lambda b, h, i, j: j <= i))
        sizes = workload.batch, None, workload.length, workload.length
        # It counts a function's parameters, so a partial will not do.
        given["attend"] = functools.partial(
            torch.compile(module.flex_attention, dynamic=False),
            score_mod=score_mod and (lambda score, b, h, i, j: score_mod(score, b, h, i, j)),
            # Compiling this too takes more than eight minutes for a neighbourhood.
            block_mask=module.create_block_mask(lambda b, h, i, j: mask_mod(b, h, i, j), *sizes)
            if mask_mod
            else None,
        )
    return given["attend"](*(x.transpose(1, 2) for x in tokens(trained))).transpose(1, 2)


_cudnn = functools.partial(_like_stock, implementation="cudnn")

CONTESTANTS = tuple(
    Contestant(name, platforms, module, functools.partial(framework, attend))
    for name, platforms, module, framework, attend in (
        (OURS, ("gpu", "cpu"), "jax_attn", in_jax, ours),
        ("cudnn", ("gpu",), "jax.nn", in_jax, _cudnn),
        (
            "torch-cudnn",
            ("gpu",),
            "torch",
            in_torch,
            functools.partial(_torch_with, "CUDNN_ATTENTION"),
        ),
        ("fa3", ("gpu",), "fa3_fwd_interface", in_torch, _flash_attention_torch),
        ("fa3-jax", ("gpu",), "flash_attn3_jax", in_jax, _flash_attention_jax),
        ("tokamax", ("gpu",), "tokamax", in_jax, _like_stock),
        ("fa2", ("gpu",), "torch", in_torch, functools.partial(_torch_with, "FLASH_ATTENTION")),
        ("flex", ("gpu",), "torch.nn.attention.flex_attention", in_torch, _flex_attention),
        ("jax.nn", ("gpu", "cpu"), "jax.nn", in_jax, _xla),
        ("torch", ("cpu",), "torch", in_torch, _torch),
    )
)
CONTESTANTS += (
    Contestant(FA3_PAGED, ("gpu",), "flash_attn_interface", None),
    Contestant(FLASH_MLA, ("gpu",), "flash_mla", None),
)
