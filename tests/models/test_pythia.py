"""Gradients on a real model whose keys have large offsets. This downloads 166 MB."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests import oracle
from tests.models.pythia import Pythia
from tests.sim.backend import simulated_gpu

TOKENS = 128

ours = functools.partial(jax_attn.dot_product_attention, is_causal=True, implementation="fused")
stock = functools.partial(jax.nn.dot_product_attention, is_causal=True)


@pytest.fixture(scope="module")
def model():
    try:
        return Pythia()
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")


@pytest.fixture(params=["native", "simulated-sm90", "simulated-sm90-long"])
def _backend(request, monkeypatch):
    if request.param.endswith("long"):  # so few keys have a kernel of their own otherwise
        monkeypatch.setenv("JAX_ATTN_KERNELS", "sm90")
    if request.param == "native":
        yield
    else:
        with simulated_gpu():
            yield


def exact_gradients(query, key, value, d_out):
    rules = oracle.Logits(oracle.visible_pairs(1, TOKENS, TOKENS, is_causal=True), 64**-0.5)
    return oracle.attention(query, key, value, d_out, np.zeros(query.shape[:3]), rules)[0][2:5]


def gradients_of(attention, query, key, value, d_out):
    return jax.jit(lambda *x: jax.vjp(attention, *x[:3])[1](x[3]))(query, key, value, d_out)


def parameter_gradients(model, attention_gradients):
    """The model is in float32, and its attention in bfloat16.

    The forward pass is always ours. Logits reach 10^5 in the last layers, so that another rounding
    of one output gives other weights further on, and the gradients of another function.
    """

    @jax.custom_vjp
    def attention(*inputs):
        return ours(*(x.astype(jnp.bfloat16) for x in inputs)).astype(jnp.float32)

    def backward(inputs, d_out):
        rounded = [np.asarray(x.astype(jnp.bfloat16)) for x in (*inputs, d_out)]
        return tuple(np.asarray(x, np.float32) for x in attention_gradients(*rounded))

    attention.defvjp(lambda *inputs: (attention(*inputs), inputs), backward)
    parameters = {name: jnp.asarray(x, jnp.float32) for name, x in model.parameters.items()}
    with jax.default_matmul_precision("float32"):
        return jax.grad(model.loss)(parameters, model.tokens(TOKENS + 1), attention)


def relative_error(got, want):
    def norm(arrays):
        return np.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in arrays))

    got, want = ([np.asarray(x) for x in jax.tree.leaves(tree)] for tree in (got, want))
    return norm(a.astype(b.dtype) - b for a, b in zip(got, want, strict=True)) / norm(want)


@pytest.mark.thorough
@pytest.mark.usefixtures("_backend")
def test_gradients(model):
    layers = []

    def exact_and_recorded(*arrays):
        layers.insert(0, arrays)
        return exact_gradients(*arrays)

    want = parameter_gradients(model, exact_and_recorded)
    error = relative_error(parameter_gradients(model, functools.partial(gradients_of, ours)), want)
    print(f"parameters: {error:.2%}")
    assert error < 0.02

    contestants = {"jax_attn": ours, "jax.nn": stock}
    if (jax.config.jax_default_device or jax.devices()[0]).platform == "gpu":
        contestants["cudnn"] = functools.partial(stock, implementation="cudnn")
    for index, arrays in enumerate(layers):
        d_query = exact_gradients(*arrays)[0]
        errors = {
            name: relative_error(gradients_of(attention, *arrays)[0], d_query)
            for name, attention in contestants.items()
        }
        print(f"dq of layer {index}:", *(f"{name} {x:.2%}" for name, x in errors.items()))
        # On a CPU, XLA keeps dS in float32, and so is no measure for a kernel that rounds it.
        assert errors["jax_attn"] <= (errors["jax.nn"] if "cudnn" in errors else 0.03)
