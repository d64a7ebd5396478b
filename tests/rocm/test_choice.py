"""Which calls take AMD's kernels, and what is said of the others."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn import _backends
from jax_attn._backends import native
from tests.cases import Case, assert_right
from tests.primitives.test_lowering import lower
from tests.sim.cdna.backend import ARCHITECTURES, built_module, interpreted_gpu

pytestmark = pytest.mark.usefixtures("fresh_warnings")

TAKEN = {
    "plain": {},
    "float16": {"dtype": "float16"},
    "head size 128": {"head_size": 128},
    "head size 77": {"head_size": 77},
    "band": {"is_causal": True, "local_window_size": 9, "query_offset": np.array([3, 4])},
    "lengths": dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), np.array([3, 4])),
    "segment ids": {"segment_ids": np.zeros((2, 200), np.int32)},
    "mask": {"mask": np.ones((200, 200), bool)},
    "sinks": {"sinks": np.zeros(4, np.float32)},
    "traced scale": {"scale": jnp.float32(2)},
    "reproducible": {"reproducible": True},
    "head size 256": {"head_size": 256},
    "bias": {"bias": np.zeros((200, 200), np.float32)},
    "soft cap": {"logits_soft_cap": 5.0},
    "dropout": {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)},
}
REFUSED = {
    "no float32": {"dtype": "float32"},
    "head sizes up to 256, not 257": {"head_size": 257},
    "no score function": {"score_mod": lambda score, *_: score * score},
}


def pretend_amd_gpu(monkeypatch, architecture, built="gfx942 gfx950"):
    device = types.SimpleNamespace(compute_capability=architecture, device_kind="AMD Instinct")
    monkeypatch.setattr(_backends.rocm, "local_devices", lambda _: [device])
    monkeypatch.setattr(
        native,
        "rocm",
        built and types.SimpleNamespace(architectures=built, compiler="clang version 19"),
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", TAKEN)
def test_call_takes_the_kernels_with_one_warning(monkeypatch, name, architecture):
    pretend_amd_gpu(monkeypatch, f"{architecture}:sramecc+:xnack-")
    with pytest.warns(
        UserWarning, match=f"'s {architecture} kernels.*not yet on an AMD GPU"
    ) as warnings:
        text = lower("rocm", **TAKEN[name])
    assert len(warnings) == 1
    assert text.count("@jax_attn_forward_v1") == text.count("@jax_attn_backward_v1") == 1


@pytest.mark.parametrize("reason", REFUSED)
def test_other_call_takes_plain_jax_and_says_why(reason):
    with pytest.warns(UserWarning, match=f"plain JAX, because the gfx942 kernels take {reason}"):
        assert "@jax_attn_" not in lower("rocm", **REFUSED[reason])
    with pytest.raises(ValueError, match=reason):
        lower("rocm", implementation="fused", **REFUSED[reason])


@pytest.mark.parametrize(
    ("architecture", "built", "reason"),
    [
        ("gfx90a", "gfx942", "the GPU is a gfx90a"),
        ("gfx950", "gfx942", "clang version 19, does not know gfx950"),
        ("gfx1100", None, "the GPU is a gfx1100"),
        ("gfx942", None, "JAX_ATTN_PLATFORM=rocm"),
    ],
)
def test_other_gpu_or_build_takes_plain_jax(monkeypatch, architecture, built, reason):
    pretend_amd_gpu(monkeypatch, architecture, built)
    with pytest.warns(UserWarning, match=reason):
        assert "@jax_attn_" not in lower("rocm")


@pytest.mark.filterwarnings("ignore:jax_attn's gfx942")
def test_fp8_runs_in_16_bits():
    with pytest.warns(UserWarning, match="not quantising to FP8"):
        text = lower("rocm", quantize="fp8")
    assert "@jax_attn_forward_v1" in text
    assert "fp8 = true" not in text


@pytest.mark.filterwarnings("ignore:jax_attn's gfx942")
def test_rounding_is_stored_only_where_it_says_something():
    assert "rounding = 1" in lower("rocm", rounding="rtna")
    assert "rounding = 2" in lower("rocm", rounding="rtz")
    assert "rounding" not in lower("rocm") + lower("rocm", rounding="rtz", dtype="float16")


@pytest.mark.parametrize("rounding", ["RTZ", None, 2, ["rtz"]])
def test_unknown_rounding(rounding):
    with pytest.raises(ValueError, match="rounding must be one of"):
        lower("cpu", rounding=rounding)
    with pytest.raises(ValueError, match="rounding must be one of"):
        jax_attn.flax.attention_fn(rounding=rounding)


def test_other_back_ends_round_to_nearest_whatever_is_permitted():
    case = Case.draw(reproducible=True)
    jax.tree.map(np.testing.assert_array_equal, case.with_options(rounding="rtz").run(), case.run())


def test_simulated_refused_call_is_right_in_plain_jax():
    case = Case.draw(1, 70, 90, dtype="float32")
    with interpreted_gpu():
        assert_right(case, case.run(implementation=None))


def test_targets_of_attention_are_those_of_the_other_platforms():
    in_plain_jax = {"jax_attn_append_v1", "jax_attn_tangent_v1"}
    assert built_module().targets.keys() == native.cpu.targets.keys() - in_plain_jax
