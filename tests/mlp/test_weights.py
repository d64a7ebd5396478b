"""Quantised weights, which users store."""

import jax
import numpy as np
import pytest
from flax import serialization

import jax_attn
from tests.cases import normal
from tests.mlp import oracle

pytestmark = pytest.mark.filterwarnings("ignore:jax_attn is using plain JAX")


def with_weight(weight, channels=4):
    x = np.float32([[1, 0, 0, 0, *[0] * (channels - 4)]])
    return jax_attn.adaln_swiglu(x, np.full(channels, 0.5), None, None, weight, eps=0)


def test_bits_are_those_of_exact_arithmetic():
    weight = normal(0, (3, 512, 256), "bfloat16")
    (stored,) = jax.jit(jax_attn.quantize_weight, static_argnums=1)(weight, "fp8").values()
    values, scales = oracle.quantise(weight.astype(np.float64).mT)
    np.testing.assert_array_equal(stored["values"], values.view(np.uint8))
    np.testing.assert_allclose(stored["scales"], scales[..., 0], rtol=2e-7)


def test_gains_are_rounded_alike_on_every_device():
    drawn = 2 ** np.random.default_rng(0).uniform(-39, 127, 5000)
    largest = np.float32([*drawn, 1, 7, 21, 2688, 2 - 2**-23, 3.4e38, np.inf, np.nan])
    (stored,) = jax_attn.quantize_weight(
        np.broadcast_to(largest[:, None, None], (len(largest), 1, 2)), "nvfp4", activation_amax=7
    ).values()
    np.testing.assert_array_equal(stored["gains"][:, 1], np.float32(2688) / largest)


def test_version_1_is_frozen():
    """Its gate is 448 / 224 for the first channel, and its up projection -1.5 * 2."""
    values = np.uint8([[0x7E, 0x30, 0, 0], [0xBC, 0x7E, 0, 0]])
    stored = {"fp8_v1": {"values": values, "scales": np.float32([1 / 224, 2])}}
    np.testing.assert_allclose(with_weight(stored), [[2 / (1 + np.exp(-2)) * -3]], rtol=1e-6)
    weight = np.float32([[2, -3], [0.5 / 224, 896], [0, 0], [0, 0]])
    jax.tree.map(np.testing.assert_allclose, jax_attn.quantize_weight(weight, "fp8"), stored)


def scale_tiles(gate, up):
    tiles = np.zeros((2, 1, 1, 512), np.uint8)
    tiles[:, 0, 0, 0] = gate, up
    return tiles


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_version_1_of_the_block_formats_is_frozen(format):
    """In both, the first channel's gate is 2 and its up projection -3."""
    if format == "mxfp8":
        values, amax = np.zeros((2, 32), np.uint8), None
        values[:, :2] = [[0x78, 0x68], [0xE4, 0x7E]]  # 256, 64; -48, 448
        parts = {"values": values, "scales": scale_tiles(127 - 7, 127 - 4)}
        weight = [[2, -3], [0.5, 28], [0, 0], [0, 0]]
    else:
        values, amax = np.zeros((2, 8), np.uint8), 7
        values[:, 0] = [0x74, 0x7B]  # 2, 6; -1.5, 6
        parts = {"values": values, "scales": scale_tiles(0x76, 0x7E)}  # 224; 448
        parts["gains"], weight = np.float32([384, 224]), [[2, -3], [6, 12], [0, 0], [0, 0]]
    stored = {f"{format}_v1": parts}
    np.testing.assert_allclose(with_weight(stored), [[2 / (1 + np.exp(-2)) * -3]], rtol=1e-6)
    made = jax_attn.quantize_weight(np.float32(weight), format, activation_amax=amax)
    jax.tree.map(np.testing.assert_array_equal, made, stored)


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "nvfp4"])
def test_it_survives_a_checkpoint_without_a_template(format):
    amax = 4 if format == "nvfp4" else None
    weight = jax_attn.quantize_weight(normal(0, (4, 6), "float32"), format, activation_amax=amax)
    restored = serialization.msgpack_restore(serialization.to_bytes(weight))
    np.testing.assert_array_equal(with_weight(restored), with_weight(weight))


def test_a_damaged_or_later_weight_is_refused():
    (parts,) = jax_attn.quantize_weight(np.ones((4, 6)), "fp8").values()
    with pytest.raises(ValueError, match=r"\['fp8_v2'\]; a later format needs a later jax_attn"):
        with_weight({"fp8_v2": parts})
    with pytest.raises(TypeError, match="values must be uint8, got bfloat16"):
        with_weight({"fp8_v1": jax.tree.map(lambda x: x.astype("bfloat16"), parts)})
    with pytest.raises(ValueError, match=r"values must have shape \(2F, 8\)"):
        with_weight({"fp8_v1": parts}, channels=8)


def test_bad_arguments_of_the_quantiser_are_named():
    with pytest.raises(ValueError, match=r"format must be one of \('fp8', .*, got 'int4'"):
        jax_attn.quantize_weight(np.ones((4, 6)), "int4")
    with pytest.raises(ValueError, match=r"weight must have shape \(\.\.\., D, 2F\)"):
        jax_attn.quantize_weight(np.ones((4, 5)), "fp8")


@pytest.mark.parametrize(
    ("format", "amax", "message"),
    [
        ("nvfp4", None, "must be given for 'nvfp4' and only for it"),
        ("mxfp8", 1.0, "must be given for 'nvfp4' and only for it"),
        *[("nvfp4", x, "must be positive and finite") for x in (0, -1.0, np.inf, np.nan, "8")],
        ("nvfp4", np.ones(3), r"must broadcast to \(2,\), got \(3,\)"),
    ],
)
def test_a_bad_activation_amax_is_named(format, amax, message):
    with pytest.raises(ValueError, match=f"activation_amax {message}"):
        jax_attn.quantize_weight(np.ones((2, 4, 6)), format, activation_amax=amax)


def test_a_gradient_through_the_quantiser_is_an_error_and_not_zero():
    with pytest.raises(TypeError, match="quantize_weight has no derivative"):
        jax.grad(lambda w: with_weight(jax_attn.quantize_weight(w, "fp8")).sum())(np.ones((4, 6)))
