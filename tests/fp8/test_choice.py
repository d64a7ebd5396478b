"""Which calls run in FP8, what the others say, and what a stored program holds."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jax_attn
from tests.cases import Case
from tests.devices import pretend_gpu
from tests.meshes import collectives_in, cpu_mesh
from tests.sim.backend import simulated_gpu

pytestmark = pytest.mark.usefixtures("fresh_warnings")


def lower(platform="cuda", queries=200, head_size=64, dtype="bfloat16", **options):
    attention = functools.partial(jax_attn.dot_product_attention, quantize="fp8", **options)
    inputs = [
        jax.ShapeDtypeStruct((2, length, 2, head_size), dtype) for length in (queries, 200, 200)
    ]
    return jax.jit(attention).trace(*inputs).lower(lowering_platforms=(platform,)).as_text()


def test_calling_convention_is_frozen(monkeypatch):
    pretend_gpu(monkeypatch, 90)
    assert "{fp8 = true, lower = -2147483647 : i32, optional_operands = 0 : ui32, " in lower()


UNSERVED = {
    "no float32": {"dtype": "float32"},
    "up to 128, not 136": {"head_size": 136},
    "up to 16 queries": {"queries": 16},
    "no bias": {"bias": np.zeros(200, np.float32)},
    "no score function": {"score_mod": jax_attn.scores.alibi(2)},
    "no soft cap": {"logits_soft_cap": 30.0},
    "no dropout": {"dropout_rate": 0.1, "dropout_rng": np.zeros(2, np.uint32)},
    "the CPU kernels take no FP8": {"platform": "cpu"},
    "compute capability 8.9": {"gpu": 89},
    "set JAX_ATTN_KERNELS=sm120": {"gpu": 120},
}


@pytest.mark.parametrize("reason", UNSERVED)
def test_without_a_kernel_the_call_warns_once_and_is_not_quantised(reason, monkeypatch):
    call = dict(UNSERVED[reason])
    pretend_gpu(monkeypatch, call.pop("gpu", 90), ("80", "90", "120"))
    with pytest.warns(UserWarning, match=f"not quantising to FP8, because .*{reason}") as caught:
        texts = [lower(is_causal=x, implementation="fused", **call) for x in (False, True)]
    assert len(caught) == 1
    assert all("jax_attn_forward_v1" in text and "fp8" not in text for text in texts)


@pytest.mark.parametrize("implementation", ["fused", "xla"])
def test_and_gives_the_results_of_the_plain_call(implementation):
    case = Case.draw(1, 40, 50, 1, is_causal=True)
    with jax.default_device(jax.devices("cpu")[0]):
        with pytest.warns(UserWarning, match="not quantising"):
            got = case.with_options(quantize="fp8").run(implementation)
        jax.tree.map(np.testing.assert_array_equal, got, case.run(implementation))


@pytest.mark.parametrize(
    ("queries", "keys", "group", "head_size", "options", "is_in_fp8"),
    [
        (3072, 3072, 1, 128, {}, True),
        (3072, 3072, 1, 64, {}, False),
        (4096, 4096, 1, 128, {"is_causal": True}, False),
        (4096, 4096, 4, 128, {"is_causal": True}, True),
        (32768, 512, 1, 128, {}, False),
        (32768, 32768, 4, 128, {"local_window_size": 512}, False),
        (200, 200, 1, 128, {"reproducible": True}, True),
    ],
)
def test_hopper_takes_16_bits_where_those_are_faster(
    queries, keys, group, head_size, options, is_in_fp8
):
    query, key = (
        jax.ShapeDtypeStruct((1, *own, head_size), "bfloat16")
        for own in ((queries, group), (keys, 1))
    )
    attention = functools.partial(jax_attn.dot_product_attention, quantize="fp8", **options)
    (record,) = jax_attn.explain(attention, query, key, key, device="sm90")
    assert record.kernel == ("sm90 FP8 forward" if is_in_fp8 else "sm90 forward")


def test_the_sm120_kernel_is_chosen_by_hand(monkeypatch):
    monkeypatch.setenv("JAX_ATTN_KERNELS", "sm120")
    pretend_gpu(monkeypatch, 120, ["120"])
    assert "family = 120 : i32, fp8 = true" in lower()
    pretend_gpu(monkeypatch, 120, ["80", "ptx"])
    with pytest.raises(ValueError, match="JAX_ATTN_ARCHS=120"):
        lower(is_causal=True)
    pretend_gpu(monkeypatch, 89)
    with pytest.raises(ValueError, match=r"need compute capability 12\.0 or 9\.0"):
        lower(scale=2.0)


@pytest.mark.parametrize("value", ["int8", True, 8, np.ones(2)], ids=repr)
def test_another_format_is_refused(value):
    with pytest.raises(ValueError, match="quantize must be 'fp8' or None"):
        jax_attn.dot_product_attention(*Case.draw().inputs, quantize=value)


def test_simulated_program_lowered_for_another_gpu_is_an_error():
    with (
        simulated_gpu(compute_capability=86, lowered_for=90),
        pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"capability 8\.6; lower"),
    ):
        Case.draw(quantize="fp8").run_forward()


def test_export_with_any_sizes(monkeypatch):
    pretend_gpu(monkeypatch, 90)
    attention = jax.jit(functools.partial(jax_attn.varlen_attention, quantize="fp8"))
    tokens, offsets = jax.export.symbolic_shape("t, o")
    stored = jax.export.export(
        attention, platforms=["cuda"], disabled_checks=jax_attn.EXPORT_DISABLED_CHECKS
    )(
        *[jax.ShapeDtypeStruct((tokens, 2, 64), "bfloat16")] * 3,
        jax.ShapeDtypeStruct((offsets,), "int32"),
    )
    assert "fp8 = true" in stored.mlir_module()


def test_simulated_shards_give_the_bits_of_one_device(monkeypatch):
    monkeypatch.setenv("JAX_ATTN_KERNELS", "sm90")
    inputs = Case.draw(2, 40, 70, 2).inputs
    attention = jax.jit(functools.partial(jax_attn.dot_product_attention, quantize="fp8"))
    with simulated_gpu():
        sharded = jax.device_put(inputs, NamedSharding(cpu_mesh(), PartitionSpec("x", None, "y")))
        compiled = attention.lower(*sharded).compile()
        np.testing.assert_array_equal(compiled(*sharded), attention(*inputs))
    assert collectives_in(compiled) == set()
