"""The Blackwell kernels are opt-in, and the portable family serves what they lack."""

import functools

import jax
import numpy as np
import pytest

import jax_attn
from tests.cases import Case, assert_right
from tests.devices import pretend_gpu
from tests.mlp import oracle
from tests.sim import backend as simulator

pytestmark = pytest.mark.usefixtures("fresh_warnings")

BLACKWELL_THREADS = 512


def lower(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def lower_attention(**options):
    attention = functools.partial(jax_attn.dot_product_attention, **options)
    return lower(attention, *Case.draw(1, 100, 100).inputs)


def lower_mlp(format):
    *others, weight = oracle.draw((8,), 64, 64, ())
    amax = 1.0 if format == "nvfp4" else None
    weight = jax_attn.quantize_weight(weight, format, activation_amax=amax)
    return lower(lambda *arguments: jax_attn.adaln_swiglu(*arguments), *others, weight)


@pytest.mark.parametrize("capability", simulator.BLACKWELL)
def test_they_are_not_used_unasked(capability, monkeypatch):
    pretend_gpu(monkeypatch, capability, ["100"])
    lower_attention(logits_soft_cap=3.0)  # no tuned kernel would take this, so there is no warning
    with pytest.warns(UserWarning, match="slower than cuDNN.*JAX_ATTN_KERNELS=sm100") as caught:
        text, _ = lower_attention(), lower_attention(is_causal=True)
    assert len(caught) == 1
    assert "jax_attn_forward_v1" in text
    assert "family" not in text
    with pytest.warns(UserWarning, match="jax_attn check` and set JAX_ATTN_KERNELS=sm100"):
        assert "fp8" not in lower_attention(quantize="fp8")
    with pytest.warns(UserWarning, match="jax_attn check` and set JAX_ATTN_KERNELS=sm100"):
        assert "jax_attn_adaln_swiglu" not in lower_mlp("mxfp8")


def test_choosing_the_portable_family_silences_the_warning(monkeypatch):
    monkeypatch.setenv("JAX_ATTN_KERNELS", "sm80")
    pretend_gpu(monkeypatch, 100, ["100"])
    assert "family = 80" in lower_attention()


def test_calling_convention_is_frozen(monkeypatch):
    monkeypatch.setenv("JAX_ATTN_KERNELS", "sm100")
    pretend_gpu(monkeypatch, 100, ["100"])
    assert "family = 100 : i32, fp8 = true" in lower_attention(quantize="fp8")
    assert "family = 100 : i32, format = 2 : i32" in lower_mlp("mxfp8")
    assert "family = 100 : i32, format = 3 : i32" in lower_mlp("nvfp4")


@pytest.mark.parametrize(
    ("capability", "built", "reason"),
    [(90, ["90", "100"], r"10\.0 or 10\.3"), (103, ["80", "ptx"], "JAX_ATTN_ARCHS=103")],
)
def test_asking_in_vain_is_an_error(capability, built, reason, monkeypatch):
    monkeypatch.setenv("JAX_ATTN_KERNELS", "sm100")
    pretend_gpu(monkeypatch, capability, built)
    with pytest.raises(ValueError, match=reason):
        lower_attention()
    with pytest.raises(ValueError, match=reason):
        lower_mlp("nvfp4")


CALLS = {
    "plain": ({}, True),
    "segments": ({"segment_ids": np.arange(100)[None] // 30}, True),
    "float32": ({"dtype": "float32"}, False),
    "wide heads": ({"head_size": 136}, False),
    "mask": ({"mask": np.arange(100) % 3 > 0}, False),
    "bias": ({"bias": np.arange(100, dtype=np.float32) / 50}, False),
    "soft cap": ({"logits_soft_cap": 3.0}, False),
}


@pytest.mark.parametrize("call", CALLS)
def test_simulated_calls_reach_their_family(call):
    options, is_served = CALLS[call]
    case = Case.draw(1, 100, 100, **options)
    with simulator.simulated_gpu(compute_capability=100):
        launches = simulator.launches_of(lambda: assert_right(case))
    large = [launch["threads"] for launch in launches if launch["shared_bytes"] > 2**17]
    assert large.count(BLACKWELL_THREADS) == 2 * is_served
