import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from examples import language_model as lm

ATTENTIONS = (lm.our_attention, lm.stock_attention)


@pytest.fixture(autouse=True)
def _in_full_float32():
    with jax.default_matmul_precision("highest"):
        yield


@jax.jit(static_argnums=2)
def logits_of(model, tokens, attention):
    return model(tokens, model.empty_cache(*tokens.shape), jnp.int32(0), attention)[0]


def agreed_answer(model, prompt, most_tokens):
    """Generates with ours. One pass of stock attention over the text must choose the same."""
    answer = lm.generate(model, prompt, most_tokens, lm.our_attention)
    text = jnp.concatenate([prompt, answer], axis=1)
    ours, stock = (np.asarray(logits_of(model, text, attention)) for attention in ATTENTIONS)
    np.testing.assert_allclose(ours, stock, atol=2e-5 * np.abs(stock).max(), rtol=0)
    is_end = answer == model.config.eos_token_id
    is_chosen = np.cumsum(is_end, 1) - is_end == 0
    choices = stock[:, prompt.shape[1] - 1 : -1].argmax(-1)
    np.testing.assert_array_equal(answer[is_chosen], choices[is_chosen])
    return answer


def test_small_random_model():
    config = lm.Config(50, 32, 48, 2, 4, 2, 1e-5, 1e4, eos_token_id=0)
    model = lm.Model(config, nnx.Rngs(0))
    prompt = jax.random.randint(jax.random.key(0), (3, 7), 1, 50)
    stock = lm.generate(model, prompt, 20, lm.stock_attention)
    np.testing.assert_array_equal(agreed_answer(model, prompt, 20), stock)


def test_pretrained_model():
    try:
        folder = lm.download()
    except OSError as error:
        pytest.skip(f"{lm.MODEL} cannot be downloaded: {error}")
    model, tokenizer = lm.load(folder, jnp.float32)
    answer = agreed_answer(model, lm.chat_prompt(tokenizer, "What is the capital of France?"), 24)
    assert "Paris" in tokenizer.decode(answer[0].tolist())
