import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from examples import language_model as lm


@pytest.fixture(autouse=True)
def _in_full_float32():
    with jax.default_matmul_precision("highest"):
        yield


def answers_to(model, prompts, most_tokens, **settings):
    server = lm.Server(model, **settings)
    free = sorted(server.free_pages)
    answers = dict(lm.serve(server, prompts, most_tokens))
    assert sorted(server.free_pages) == free
    return [answers[index] for index in range(len(prompts))]


def small_model():
    return lm.Model(lm.Config(50, 64, 48, 2, 4, 2, 1e-5, 1e4, eos_token_id=0), nnx.Rngs(0))


def random_texts(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(1, 50, length).tolist() for length in lengths]


def test_batching_chunks_and_a_shared_prefix_change_no_answer():
    """The pool is too small for all requests at once, so later ones get used pages."""
    model, (prefix, *prompts) = small_model(), random_texts(37, 7, 30, 1, 60, 12)
    crowded = {"step_tokens": 8, "most_requests": 3, "most_pages": 8, "pool_pages": 11}
    answers = answers_to(model, prompts, 20, prefix=prefix, **crowded)
    alone = {"attention": lm.stock_attention, "step_tokens": 128, "most_requests": 1}
    assert answers == answers_to(model, [prefix + x for x in prompts], 20, **alone)
    assert len({tuple(answer) for answer in answers}) == len(prompts)


@pytest.mark.parametrize(("format", "bound"), [("fp8", 0.01), ("int8", 0.003), ("nvfp4", 0.05)])
def test_a_quantised_cache_changes_the_perplexity_a_little(format, bound):
    model, texts = small_model(), jnp.array(random_texts(40, 40))
    assert (
        0 < abs(lm.perplexity(model, texts, format) / lm.perplexity(model, texts, None) - 1) < bound
    )


def test_a_request_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="room for an answer of 29 tokens"):
        lm.Server(small_model(), most_pages=2).submit([1, 2, 3], 30)


@pytest.mark.parametrize("format", [None, "fp8"])
def test_a_step_updates_the_cache_in_place(format):
    model, batch = small_model(), lm.Batch(np.int32([[1, 2]]), np.int32([5]), np.int32([0, 3]))
    arguments = np.int32([1, 2, 3, 0]), model.empty_cache(999, format), batch, lm.our_attention
    program = lm.choose_tokens.lower(model, *arguments).compile().as_text()
    assert program.count('"jax_attn_append_v1"') == 4
    assert not re.search(r"\[999,16,2,\d+\]\S* (copy|fusion)\(", program)


@pytest.mark.thorough
def test_pretrained_model(monkeypatch, capsys):
    try:
        folder = lm.download()
    except OSError as error:
        pytest.skip(f"{lm.MODEL} cannot be downloaded: {error}")
    load = lm.load
    monkeypatch.setattr(lm, "load", lambda folder, _: load(folder, jnp.float32))
    questions = "What is the capital of France?", "What is the capital of Japan?"

    def printed(*options):
        monkeypatch.setattr(
            sys, "argv", ["", *questions, "--tokens=14", f"--folder={folder}", *options]
        )
        lm.main()
        text, _, rate = capsys.readouterr().out.rpartition("\n\n")
        assert "tokens a second" in rate
        return text

    text = printed()
    assert "Paris" in text
    assert "Tokyo" in text
    assert text == printed("--stock")
