import re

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


@jax.jit(static_argnums=(3, 4))
def logits_of(model, tokens, chunk, pages, attention):
    return model(tokens, model.empty_cache(pages), chunk, attention)[0]


def answers_to(model, prompts, most_tokens, attention):
    return lm.generate(model, *lm.batch_of(prompts, most_tokens), most_tokens, attention).tolist()


def agreed_answers(model, prompts, most_tokens):
    """Generates with ours. One pass of stock attention over the texts must choose the same."""
    answers = answers_to(model, prompts, most_tokens, lm.our_attention)
    texts = lm.batch_of([a + b for a, b in zip(prompts, answers, strict=True)], 0)
    ours, stock = (np.asarray(logits_of(model, *texts, attention)) for attention in ATTENTIONS)
    end = model.config.eos_token_id
    for prompt, answer, own, expected in zip(prompts, answers, ours, stock, strict=True):
        own, expected = (x[: len(prompt) + most_tokens] for x in (own, expected))
        np.testing.assert_allclose(own, expected, atol=2e-5 * np.abs(expected).max(), rtol=0)
        chosen = answer[: answer.index(end) + 1] if end in answer else answer
        assert chosen == expected[len(prompt) - 1 :][: len(chosen)].argmax(-1).tolist()
    return answers


def small_model():
    return lm.Model(lm.Config(50, 32, 48, 2, 4, 2, 1e-5, 1e4, eos_token_id=0), nnx.Rngs(0))


def test_small_random_model():
    model, random = small_model(), np.random.default_rng(0)
    prompts = [random.integers(1, 50, length).tolist() for length in (7, 30, 1)]
    answers = agreed_answers(model, prompts, 20)
    assert answers == answers_to(model, prompts, 20, lm.stock_attention)
    assert answers[:1] == answers_to(model, prompts[:1], 20, lm.our_attention)


def inside_loops(program):
    """The text of the loops' bodies, and of all the computations that they call."""
    computations = dict(re.findall(r"^(%\S+) (.*?)^}", program, re.MULTILINE | re.DOTALL))

    def with_callees(name):
        callees = computations.keys() & re.findall(r"%[\w.-]+", computations[name])
        return computations[name] + "".join(map(with_callees, callees))

    return "".join(map(with_callees, re.findall(r"body=(%[\w.-]+)", program)))


def test_the_loop_updates_the_cache_in_place():
    model, batch = small_model(), lm.batch_of([[1, 2, 3], [4]], 1000)
    program = lm.generate.lower(model, *batch, 1000, lm.our_attention).compile().as_text()
    pool = ",".join(map(str, model.empty_cache(batch[2])[0][0].shape))
    makers = re.findall(rf"= f32\[{pool}\]\S* ([\w-]+)\(", inside_loops(program))
    assert {"scatter", "dynamic-update-slice"} & set(makers)  # XLA may expand one into the other
    assert "copy" not in makers


@pytest.mark.thorough
def test_pretrained_model():
    try:
        folder = lm.download()
    except OSError as error:
        pytest.skip(f"{lm.MODEL} cannot be downloaded: {error}")
    model, tokenizer = lm.load(folder, jnp.float32)
    questions = "What is the capital of France?", "Which planet do people live on? Answer briefly."
    prompts = [lm.chat_prompt(tokenizer, question) for question in questions]
    first, second = map(tokenizer.decode, agreed_answers(model, prompts, 24))
    assert "Paris" in first
    assert "Earth" in second
