"""Our kernels and their peers, behind one interface."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

import jax_attn
from jax_attn._cli import accuracy
from jax_attn._cli.workloads import Workload

OURS = "jax_attn"


@dataclasses.dataclass(frozen=True)
class Runner:
    start: Callable[[], Sequence[Any]]  # may return before the work is done
    wait: Callable[[Sequence[Any]], object]
    to_numpy: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Contestant:
    name: str
    platforms: tuple[str, ...]
    module: str
    # Takes the imported module, the workload, the mode and the inputs. Raises to refuse.
    build: Callable[[Any, Workload, str, Sequence[Array]], Runner]

    def load(self) -> Any:
        return importlib.import_module(self.module)


def _in_jax(
    attend: Callable[..., Array],
    module: Any,
    workload: Workload,
    mode: str,
    inputs: Sequence[Array],
) -> Runner:
    attention = functools.partial(attend, module, workload)
    if mode == "step":
        function = jax.jit(functools.partial(accuracy.training_step, attention))
    else:
        function, inputs = jax.jit(lambda *arrays: (attention(*arrays),)), inputs[:3]
    compiled = function.lower(*inputs).compile()
    return Runner(lambda: compiled(*inputs), jax.block_until_ready, np.asarray)


def _in_torch(
    attend: Callable[..., Any], module: Any, workload: Workload, mode: str, inputs: Sequence[Array]
) -> Runner:
    torch = importlib.import_module("torch")
    *tensors, d_out = (torch.from_dlpack(array) for array in jax.block_until_ready(inputs))
    for tensor in tensors:
        tensor.requires_grad_(mode == "step")

    def start() -> Sequence[Any]:
        out = attend(module, workload, *tensors)
        return (out, *torch.autograd.grad(out, tensors, d_out)) if mode == "step" else (out,)

    return Runner(
        start,
        lambda _: d_out.is_cuda and torch.cuda.synchronize(),
        lambda tensor: tensor.detach().float().cpu().numpy(),
    )


def _ours(_: Any, workload: Workload, *arrays: Array) -> Array:
    query, key, value = arrays
    return jax_attn.dot_product_attention(
        query, key, value, implementation="fused", **workload.options
    )


def _stock(implementation: str, module: Any, workload: Workload, *arrays: Array) -> Array:
    return module.dot_product_attention(*arrays, implementation=implementation, **workload.options)


def _tokamax(module: Any, workload: Workload, *arrays: Array) -> Array:
    return module.dot_product_attention(*arrays, **workload.options)


def _flash_attention_jax(module: Any, workload: Workload, *arrays: Array) -> Array:
    if workload.head_size != 128:
        raise NotImplementedError("built for head size 128 only")
    window = workload.window or (-1, -1)
    return module.flash_mha(*arrays, is_causal=workload.causal, window_size=window)


def _flash_attention_torch(module: Any, workload: Workload, *tensors: Any) -> Any:
    if tensors[0].requires_grad or workload.window:
        raise NotImplementedError("built for the forward pass without windows")
    return module.flash_attn_func(*tensors, causal=workload.causal)


def _torch(module: Any, workload: Workload, *tensors: Any) -> Any:
    if workload.window:
        raise NotImplementedError("has no windows")
    return module.nn.functional.scaled_dot_product_attention(
        *(tensor.transpose(1, 2) for tensor in tensors),
        is_causal=workload.causal,
        enable_gqa=workload.heads != workload.key_heads,
    ).transpose(1, 2)


CONTESTANTS = tuple(
    Contestant(name, platforms, module, functools.partial(framework, attend))
    for name, platforms, module, framework, attend in (
        (OURS, ("gpu", "cpu"), "jax_attn", _in_jax, _ours),
        ("cudnn", ("gpu",), "jax.nn", _in_jax, functools.partial(_stock, "cudnn")),
        ("fa3", ("gpu",), "fa3_fwd_interface", _in_torch, _flash_attention_torch),
        ("fa3-jax", ("gpu",), "flash_attn3_jax", _in_jax, _flash_attention_jax),
        ("tokamax", ("gpu",), "tokamax", _in_jax, _tokamax),
        ("jax.nn", ("cpu",), "jax.nn", _in_jax, functools.partial(_stock, "xla")),
        ("torch", ("cpu",), "torch", _in_torch, _torch),
    )
)
