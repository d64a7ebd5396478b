"""What a BlockMask holds and prints, what it spares, and the ready-made functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn import BlockMask, block_mask, masks, scores
from jax_attn._spec import functions
from tests import oracle
from tests.cases import Case, assert_right
from tests.sim import backend as simulator


def dense(mask_mod, length, batch=1):
    return np.asarray(oracle.on_grid(mask_mod, *oracle.indices_of((batch, 1, length, length))))[
        :, 0
    ]


def test_prefix_chunks_and_blocks():
    causal = np.tri(6, dtype=bool)
    np.testing.assert_array_equal(
        dense(masks.prefix_lm([0, 4]), 6, 2), [causal, causal | (np.arange(6) < 4)]
    )
    chunks = np.kron(np.eye(2, dtype=bool), np.ones((3, 3), bool))
    np.testing.assert_array_equal(dense(masks.chunked(3), 6)[0], chunks & causal)
    np.testing.assert_array_equal(dense(masks.chunked(3, is_causal=False), 6)[0], chunks)
    np.testing.assert_array_equal(dense(masks.block_causal(3), 6)[0], chunks | causal)
    both = masks.chunked(3, is_causal=False), masks.prefix_lm(0)
    np.testing.assert_array_equal(dense(masks.all_of(*both), 6)[0], chunks & causal)
    np.testing.assert_array_equal(dense(masks.any_of(*both), 6)[0], chunks | causal)


def test_a_window_stays_inside_its_grid():
    seen = dense(masks.neighbourhood((4, 5), (3, 2)), 20)[0].reshape(4, 5, 4, 5)
    assert (seen.sum((2, 3)) == 6).all()
    assert seen[0, 0, :3, :2].all()
    assert seen[2, 2, 1:, 1:3].all()
    assert seen[3, 4, 1:, 3:].all()
    tiles = dense(masks.sliding_tiles((4, 5), (3, 2), 2), 40)[0]
    np.testing.assert_array_equal(tiles, seen.reshape(20, 20).repeat(2, 0).repeat(2, 1))


def test_alibi_has_the_slopes_of_its_paper():
    def slopes(heads):
        return [
            -float(scores.alibi(heads)(jnp.float32(0), 0, h, jnp.int32(0), 1)) for h in range(heads)
        ]

    assert slopes(8) == [2.0**-n for n in range(1, 9)]
    np.testing.assert_allclose(slopes(6), [2.0**-n for n in (2, 4, 6, 8, 1, 3)])


def test_relative_bias_holds_its_ends():
    bias = scores.relative_bias(np.float32([[1, 2, 3]]), min_distance=-1)
    assert [bias(jnp.float32(0), 0, 0, 5, j) for j in (9, 6, 5, 4, 0)] == [1, 1, 2, 3, 3]


@pytest.mark.parametrize("chunk_scores", [1, 64 * 3 * 300 * 2, 2**26])
def test_the_summary_is_exact_whatever_its_chunks(chunk_scores, monkeypatch):
    monkeypatch.setattr(functions, "_CHUNK_SCORES", chunk_scores)
    mask_mod = masks.prefix_lm([200, 10])
    shown, full = (
        block_mask(mask_mod, (2, 7, 300, 300))._arrays[x][:, 0]
        for x in ("shown_blocks", "full_blocks")
    )
    blocks = np.pad(dense(mask_mod, 300, 2), ((0, 0), (0, 20), (0, 20)), "edge").reshape(
        2, 5, 64, 5, 64
    )
    np.testing.assert_array_equal(shown, blocks.any((2, 4)))
    np.testing.assert_array_equal(full, blocks.all((2, 4)))


def test_summarising_holds_no_array_of_all_scores():
    make = jax.jit(lambda: block_mask(masks.chunked(4096), (1, 1, 2**17, 2**17)))
    assert make.lower().compile().memory_analysis().temp_size_in_bytes < 2**34 / 32


def test_blocks_of_a_long_video_take_little_memory():
    """As a Hopper GPU would run a training step."""
    tokens = jax.ShapeDtypeStruct((1, 594 * 128, 40, 128), jnp.bfloat16)

    def temporaries(blocks):
        def loss(query, key, value, blocks):
            mask = None if blocks is None else BlockMask.from_blocks(blocks)
            return jax_attn.dot_product_attention(query, key, value, mask=mask).sum()

        step = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(tokens, tokens, tokens, blocks)
        return step.compile().memory_analysis().temp_size_in_bytes

    with simulator.simulated_gpu(multiprocessors=132):
        assert (
            temporaries(jax.ShapeDtypeStruct((1, 40, 594, 594), bool)) - temporaries(None) < 100e6
        )


def test_printing():
    picture = "██░░\n██░░"
    assert (
        str(block_mask(lambda b, h, i, j: j < 70, (1, 1, 100, 128)))
        == f"BlockMask((1, 1, 2, 2) blocks of 64 x 64, density 100.0%)\n{picture}"
    )
    diagonal = BlockMask.from_blocks(np.eye(64, dtype=bool))
    assert str(diagonal).splitlines()[:3] == [
        "BlockMask((1, 1, 64, 64) blocks of 128 x 128, density 1.6%)",
        "░░" + "· " * 30 + "·",
        "· ░░" + "· " * 29 + "·",
    ]
    assert diagonal.density == 1 / 64
    assert str(jax.eval_shape(lambda: diagonal)) == "BlockMask((1, 1, 64, 64) blocks of 128 x 128)"


@pytest.mark.parametrize("capability", [86, 90])
def test_simulated_empty_blocks_are_never_read(capability):
    """A NaN would spread from any tile that is visited, and no compiler is at hand."""
    blocks = np.array([[1, 0, 0, 1], [1, 0, 0, 0]], bool)
    case = Case.draw(1, 256, 512, head_size=128, mask=blocks.repeat(128, 0).repeat(128, 1))
    is_unseen = (~blocks.any(0)).repeat(128)[:, None, None]
    dirty = case.replace(
        key=np.where(is_unseen, np.nan, case.key), value=np.where(is_unseen, np.nan, case.value)
    )
    with simulator.simulated_gpu(compute_capability=capability) as gpu:
        gpu.compiler_refusal = lambda: "there is no compiler"
        assert_right(case, dirty.with_options(mask=BlockMask.from_blocks(blocks)).run())
        by_function = dirty.with_options(
            mask=lambda b, h, i, j: jnp.asarray(blocks)[i // 128, j // 128]
        )
        assert_right(case, by_function.run())
        assert not any(plan.sources for plan in gpu.planned)


def _attend(mask, batch=2):
    return jax_attn.dot_product_attention(*Case.draw(batch, 200, 300).inputs, mask=mask)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: BlockMask.from_blocks(np.ones((2, 2))), TypeError, "blocks must be boolean"),
        (lambda: BlockMask.from_blocks(np.ones(2, bool)), ValueError, "blocks must have shape"),
        (
            lambda: BlockMask.from_blocks(np.ones((2, 2), bool), (0, 8)),
            ValueError,
            "block_shape must",
        ),
        (
            lambda: block_mask(np.ones(2, bool), (1, 1, 2, 2)),
            TypeError,
            "mask_mod must be a function",
        ),
        (lambda: block_mask(masks.chunked(4), (8, 8)), ValueError, "shape must be four sizes"),
        (
            lambda: _attend(BlockMask.from_blocks(np.ones((2, 2), bool))),
            ValueError,
            r"needs \(2, 2, 2, 3\)",
        ),
        (
            lambda: _attend(block_mask(masks.chunked(4), (1, 1, 200, 200))),
            ValueError,
            "was made for",
        ),
        (
            lambda: _attend(block_mask(masks.prefix_lm([1, 2]), (1, 1, 200, 300))),
            ValueError,
            "depends on the batch",
        ),
        (
            lambda: jax_attn.varlen_attention(
                *np.ones((3, 4, 1, 8)), [0, 4], mask=np.ones(4, bool)
            ),
            TypeError,
            "a function or a BlockMask",
        ),
        (lambda: masks.chunked(0), ValueError, "size must be from 1"),
        (lambda: masks.neighbourhood((4, 4), (3,)), ValueError, "one size for each axis"),
        (lambda: masks.all_of(None), TypeError, "must be functions"),
        (lambda: scores.relative_bias(np.ones(4)), ValueError, r"shape \(N, distances\)"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
