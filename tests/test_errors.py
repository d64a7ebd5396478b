"""Bad input gets an error that names the argument, what came and what is allowed."""

import jax
import numpy as np
import pytest

import jax_attn


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


GOOD = {"query": zeros(2, 5, 4, 8), "key": zeros(2, 7, 2, 8), "value": zeros(2, 7, 2, 8)}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"query": zeros(1, 2, 5, 4, 8)}, ValueError, r"query must have at most 4 axes.*1, 2, 5"),
        ({"query": "text"}, TypeError, "query must be an array, got str"),
        ({"value": None}, TypeError, "value must be an array, got NoneType"),
        ({"query": zeros(2, 5, 4, 8, dtype="int32")}, TypeError, "floating-point dtype, got int32"),
        (
            {"key": zeros(2, 7, 2, 8, dtype="float32")},
            TypeError,
            "key must .* float16, got float32",
        ),
        ({"key": zeros(3, 7, 2, 8)}, ValueError, r"key must have shape \(2, S, K, 8\)"),
        ({"key": zeros(2, 7, 2, 9)}, ValueError, r"key must have .* got \(2, 7, 2, 9\)"),
        ({"value": zeros(2, 6, 2, 8)}, ValueError, r"value must have .* got \(2, 6, 2, 8\)"),
        ({"query": zeros(2, 5, 3, 8)}, ValueError, "multiple of .* got 3 in query and 2 in key"),
        ({"mask": zeros(5, 7)}, TypeError, "mask must be boolean, got float16"),
        (
            {"mask": zeros(2, 5, 7, dtype=bool)},
            ValueError,
            r"mask must .* \(2, 4, 5, 7\), got \(2, 5",
        ),
        ({"bias": zeros(7, 5)}, ValueError, r"bias must broadcast .* got \(7, 5\)"),
        ({"bias": zeros(5, 7, dtype="complex64")}, TypeError, "bias must be real"),
        ({"query_seq_lengths": [1, 2, 3]}, ValueError, r"query_seq_lengths .* \(2,\), got \(3,\)"),
        ({"key_value_seq_lengths": [1.5, 2]}, TypeError, "key_value_seq_lengths .* integer dtype"),
        ({"query_offset": 1.5}, TypeError, "query_offset must have an integer dtype"),
        ({"query_offset": [1, 2, 3]}, ValueError, r"query_offset must have shape \(\) or \(2,\)"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size .* got 3 values"),
        ({"local_window_size": (None, 2)}, TypeError, "local_window_size must be an array"),
        ({"local_window_size": ([1, 2], 2)}, ValueError, "local_window_size must be one number"),
        ({"local_window_size": float("nan")}, ValueError, "local_window_size must not be NaN"),
        ({"scale": float("inf")}, ValueError, "scale must be finite"),
        ({"scale": 1e39}, ValueError, "scale must be finite"),
        ({"scale": zeros(3)}, ValueError, r"scale must broadcast .* got \(3,\)"),
        ({"is_causal": "no"}, TypeError, "is_causal must be a bool, got 'no'"),
        ({"return_residual": [True]}, TypeError, "return_residual must be a bool"),
        ({"implementation": "flash"}, ValueError, "implementation must be one of .* got 'flash'"),
        ({"implementation": "fused", "bias": 0.0}, ValueError, "fused .* no kernel takes a bias"),
        ({"implementation": "cudnn", "mask": True}, ValueError, "fused .* no kernel takes a mask"),
    ],
)
def test_bad_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jax_attn.dot_product_attention(**GOOD | arguments))


def test_traced_flag():
    with pytest.raises(TypeError, match="is_causal must be a Python bool, got a traced value"):
        jax.jit(lambda flag: jax_attn.dot_product_attention(**GOOD, is_causal=flag))(True)


def test_falling_back_warns_on_a_gpu_only(monkeypatch):
    jax_attn._backends._warn_once.cache_clear()
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    jax.eval_shape(lambda: jax_attn.dot_product_attention(**GOOD, mask=True))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.warns(UserWarning, match="plain JAX, because no kernel takes a mask"):
        jax.eval_shape(lambda: jax_attn.dot_product_attention(**GOOD, mask=True))
