"""Attention in FP8, beside our own in 16 bits, cuDNN's and FlashAttention-3's."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._cli.bench import accuracy, contestants
from jax_attn._cli.bench.contestants import OURS, Runner
from jax_attn._cli.bench.races import Entrant, Race
from jax_attn._cli.bench.workloads import GPU_WORKLOADS, Inputs, Workload

_LARGEST_E4M3 = 448.0


@dataclasses.dataclass(frozen=True)
class Fp8Attention(Race):
    plain: Workload

    @property
    def flops(self) -> float:
        return self.plain.flops("forward")

    def entrants(self, peers: dict[str, Any]) -> dict[str, Callable[[], Entrant]]:
        quantised = dataclasses.replace(self.plain, quantize="fp8")
        inputs = self.plain.draw()
        expected = accuracy.expected_sample(self.plain, inputs, "forward")

        def enter(build: Callable[[Workload, Inputs], Runner], workload: Workload) -> Entrant:
            runner = build(workload, inputs)
            errors = contestants.errors(runner, workload, expected)
            return Entrant(
                runner, errors, accuracy.largest_error(workload.quantize or workload.dtype)
            )

        builders = {
            OURS: (_ours, quantised),
            "in 16 bits": (_ours, self.plain),
        }
        if "cudnn" in peers:
            builders["cudnn"] = (_cudnn, quantised)
        if "fa3" in peers:
            builders["fa3"] = (functools.partial(_flash_attention, peers["fa3"]), quantised)
        return {label: functools.partial(enter, *pair) for label, pair in builders.items()}


def _ours(workload: Workload, inputs: Inputs) -> Runner:
    return contestants.in_jax(contestants.ours, None, workload, "forward", inputs)


def _cudnn(workload: Workload, inputs: Inputs) -> Runner:
    """It takes FP8 with one scale for each array, and gives FP8. Neither conversion is timed."""
    cudnn = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")

    def scale_of(array: Array) -> Array:
        return jnp.abs(array).max(keepdims=True).astype(jnp.float32) / _LARGEST_E4M3

    tokens = contestants.tokens(inputs.trained)
    scales = [scale_of(x) for x in tokens]
    quantised = [(x / s).astype(jnp.float8_e4m3fn) for x, s in zip(tokens, scales, strict=True)]
    out_scale = scale_of(_ours(dataclasses.replace(workload, quantize=None), inputs).start()["out"])
    one = jnp.ones((1, 1, 1, 1), jnp.float32)
    parameters = dict.fromkeys(cudnn.fp8_params_keys, one) | {
        **dict(zip(("descale_q", "descale_k", "descale_v"), scales, strict=True)),
        "scale_s": one * _LARGEST_E4M3,
        "descale_s": one / _LARGEST_E4M3,
        "scale_o": 1 / out_scale,
    }

    def attend(arguments: Any) -> dict[str, Array]:
        out, *_ = cudnn.dot_product_attention(
            *arguments[0],
            fp8_params=arguments[1],
            scale=workload.head_size**-0.5,
            mask_type=cudnn.MaskType.CAUSAL if workload.causal else cudnn.MaskType.NO_MASK,
            use_fp8=True,
        )
        return {"out": out}

    runner = contestants.compiled_runner(attend, (quantised, parameters))
    return dataclasses.replace(
        runner, to_numpy=lambda x: np.asarray(x.astype(jnp.float32) * out_scale)
    )


def _flash_attention(module: Any, workload: Workload, inputs: Inputs) -> Runner:
    """It takes FP8, with a scale for each key head. Making that is not timed."""
    torch = importlib.import_module("torch")

    @functools.cache
    def quantise(tensor: Any) -> tuple[Any, Any]:
        grouped = tensor.float().unflatten(2, (workload.key_heads, -1))
        scales = grouped.abs().amax((1, 3, 4), keepdim=True) / _LARGEST_E4M3
        return (grouped / scales).flatten(2, 3).to(torch.float8_e4m3fn), scales.flatten(1)

    def attend(module: Any, workload: Workload, given: Any, trained: Any) -> Any:
        values, scales = zip(*map(quantise, contestants.tokens(trained)), strict=True)
        descales = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
        return module.flash_attn_func(*values, causal=workload.causal, **descales)

    return contestants.in_torch(attend, module, workload, "forward", inputs)


_CAUSAL = Workload("causal-8k", 2, 8192, 32, 32, 128, causal=True)
GPU_FP8 = tuple(
    Fp8Attention(f"{workload.name}-fp8", workload)
    for workload in (*GPU_WORKLOADS, _CAUSAL)
    if workload.name in ("wan-480p", "dit-8k", "causal-8k", "llama-8k", "causal-1k", "d64-4k")
)
