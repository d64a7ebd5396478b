"""Records what users may have stored with a release, or written against it.

Run `python -m tests.release.record FOLDER` in a checkout of the release, built for all platforms.
The results of its GPU programs come from the simulator and the interpreter.
"""

import argparse
import functools
import inspect
import json
import sys
from pathlib import Path

import jax
import numpy as np

import jax_attn
from jax_attn import FallbackWarning
from jax_attn._cli import check
from jax_attn._cli.bench import command as bench
from tests.cases import normal
from tests.sim.backend import simulated_gpu
from tests.sim.cdna.backend import interpreted_gpu

FORMATS = ("fp8", "mxfp8", "nvfp4")
CACHE_FORMATS = ("fp8", "int8", "nvfp4")

# A device's platform, and the context in which this machine runs its kernels.
DEVICES = {
    "cpu": ("cpu", lambda: jax.default_device(jax.devices("cpu")[0])),
    "sm90": ("cuda", simulated_gpu),
    "sm100": ("cuda", functools.partial(simulated_gpu, compute_capability=100)),
    "gfx942": ("rocm", interpreted_gpu),
}


def tokens(queries, keys, dtype="bfloat16", batch=(1,)):
    shapes = [(*batch, queries, 2, 8), (*batch, keys, 1, 8), (*batch, keys, 1, 8)]
    return [normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]


def training(attention, differentiated=3):
    def step(*arrays):
        fixed = arrays[differentiated:]
        results, pull_back = jax.vjp(lambda *x: attention(*x, *fixed), *arrays[:differentiated])
        return jax.tree.leaves((results, pull_back(results)))

    return step


def causal(query, key, value):
    return jax_attn.dot_product_attention(query, key, value, is_causal=True)


def patterns(query, key, value, scale, sinks, mask, ids, lengths):
    options = {"scale": scale, "sinks": sinks, "mask": mask, "segment_ids": ids}
    return jax_attn.attention_with_lse(
        query, key, value, key_value_seq_lengths=lengths, reproducible=True, **options
    )


def score_options(query, key, value, bias):
    options = {"logits_soft_cap": 4.0, "dropout_rate": 0.25, "dropout_rng": jax.random.key(0)}
    return jax_attn.dot_product_attention(query, key, value, bias, **options)


def in_fp8(query, key, value, offsets):
    return [jax_attn.varlen_attention(query, key, value, offsets, quantize="fp8")]


def decoding(query, key, value, position):
    options = {"is_causal": True, "query_offset": position, "local_window_size": (150, 0)}
    return [jax_attn.dot_product_attention(query, key, value, **options)]


def paged(query, key, value, table, lengths):
    pools = (x.reshape(-1, 16, 1, 8) for x in (key, value))
    return [jax_attn.paged_attention(query, *pools, table, lengths)]


def serving(query, key, value, table, lengths, offsets):
    pools = (jax_attn.quantize_cache(x.reshape(-1, 4, 1, 8), "fp8") for x in (key, value))
    written = (jax_attn.append_to_pages(x, query[0, :, :1], table, lengths, offsets) for x in pools)
    return [jax_attn.ragged_paged_attention(query[0], *written, table, lengths, offsets)]


def mlp_inputs():
    shapes = [(5, 64), (64,), (64,), (64,), (64, 128)]
    return [normal(seed, shape, "bfloat16") for seed, shape in enumerate(shapes)]


def quantised(weight, format):
    amax = {"activation_amax": 16.0} if format == "nvfp4" else {}
    return jax_attn.quantize_weight(weight, format, **amax)


def mlp(format):
    def call(*arrays):
        weight = quantised(arrays[-1], format) if format else arrays[-1]
        return [jax_attn.adaln_swiglu(*arrays[:-1], weight)]

    return call, mlp_inputs()


def programs():
    """Each name's devices, function and inputs."""
    mask, ids = normal(5, (40, 40), "float32") > -1, np.arange(40, dtype=np.int32) // 25
    of_patterns = [np.float32(0.3), np.float32([0, 1]), mask, ids, np.int32([33])]
    packed = [*tokens(70, 70, batch=()), np.int32([0, 9, 9, 66])]
    pages = [np.int32([[2, 0, 3]]), np.int32([41])]
    return {
        "causal": (DEVICES, training(causal), tokens(70, 70)),
        "symbolic": (("cpu", "sm90"), training(causal), tokens(33, 33)),
        "float32": (("cpu", "sm90"), training(causal), tokens(20, 20, "float32")),
        "patterns": (DEVICES, training(patterns, 5), tokens(40, 40, "float16") + of_patterns),
        "score_options": (
            ("cpu", "sm90"),
            training(score_options, 4),
            [*tokens(24, 24), normal(6, (24, 24), "bfloat16")],
        ),
        "packed": (DEVICES, training(jax_attn.varlen_attention), packed),
        "fp8": (("sm90", "sm100"), in_fp8, packed),
        "decoding": (("cpu", "sm90", "gfx942"), decoding, [*tokens(1, 200), np.int32(190)]),
        "paged": (("cpu", "sm90", "gfx942"), paged, tokens(2, 64) + pages),
        "serving": (("cpu", "sm90"), serving, [*tokens(2, 64), *pages, np.int32([0, 2])]),
        "mlp": (("sm90",), *mlp(None)),
        "mlp_fp8": (("sm90",), *mlp("fp8")),
        "mlp_mxfp8": (("sm100",), *mlp("mxfp8")),
        "mlp_nvfp4": (("sm100",), *mlp("nvfp4")),
    }


def numbered(prefix, arrays):
    """NumPy's files have no bfloat16."""
    arrays = [np.asarray(x) for x in arrays]
    widened = [x.astype(np.float32) if x.dtype.name == "bfloat16" else x for x in arrays]
    return {f"{prefix}/{index}": x for index, x in enumerate(widened)}


def exported(function, inputs, platform, *, symbolic):
    types = jax.export.symbolic_args_specs(inputs, "batch, tokens, ..." if symbolic else "...")
    export = jax.export.export(
        jax.jit(function), platforms=[platform], disabled_checks=jax_attn.EXPORT_DISABLED_CHECKS
    )
    return np.frombuffer(export(*types).serialize(), np.uint8)


def record_programs():
    arrays = {}
    for name, (devices, function, inputs) in programs().items():
        arrays |= numbered(f"{name}/inputs", inputs)
        for device in devices:
            platform, running = DEVICES[device]
            with running():
                arrays |= numbered(f"{name}/{device}/results", jax.jit(function)(*inputs))
                program = exported(function, inputs, platform, symbolic=name == "symbolic")
            arrays[f"{name}/{device}/program"] = program
    return arrays


def record_weights():
    *others, weight = mlp_inputs()
    arrays = numbered("inputs", [*others, weight])
    for format in FORMATS:
        stored = quantised(weight, format)
        ((key, parts),) = stored.items()
        arrays |= {f"{key}/{name}": x for name, x in parts.items()}
        arrays |= numbered(f"{format}/results", [jax_attn.adaln_swiglu(*others, stored)])
    return arrays


def record_caches():
    """NumPy's files have no E4M3 either, so those arrays are bytes."""
    query, key, value = normal(0, (3, 1, 24, 2, 32), "bfloat16")
    arrays = numbered("inputs", [query, 3 * key + 5, value])
    for format in CACHE_FORMATS:
        stored = [jax_attn.quantize_cache(arrays[f"inputs/{i}"], format) for i in (1, 2)]
        parts = [np.asarray(x) for x in jax.tree.leaves(stored)]
        arrays |= numbered(
            f"{format}/parts", [x.view(np.uint8) if x.itemsize == 1 else x for x in parts]
        )
        arrays |= numbered(f"{format}/results", [jax_attn.dot_product_attention(query, *stored)])
    return arrays


def parameters_of(function):
    """Each as "KIND name" or "KIND name=default"."""
    return [
        f"{x.kind.name} {x.name}" + ("" if x.default is x.empty else f"={x.default!r}")
        for x in inspect.signature(function).parameters.values()
    ]


def signatures():
    """Of the public names. Those that are not functions of ours have no parameters."""
    return {
        f"{module.__name__}.{name}": (
            parameters_of(x)
            if getattr(x, "__module__", "").startswith("jax_attn") and x is not FallbackWarning
            else []
        )
        for module in (jax_attn, jax_attn.flax)
        for name in module.__all__
        for x in [getattr(module, name)]
    }


def flags():
    """Of the commands, each with the choices that it lists."""
    found = {}
    for name, command in {"check": check, "bench": bench}.items():
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                found[f"{name} {flag}"] = list(action.choices or ())
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or programs would hold local paths
    np.savez_compressed(folder / "programs.npz", **record_programs())
    np.savez_compressed(folder / "weights.npz", **record_weights())
    np.savez_compressed(folder / "caches.npz", **record_caches())
    (folder / "signatures.json").write_text(json.dumps(signatures(), indent=1) + "\n")
    (folder / "flags.json").write_text(json.dumps(flags(), indent=1) + "\n")
