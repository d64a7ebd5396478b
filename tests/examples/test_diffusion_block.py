import contextlib
import dataclasses
import re

import jax
import pytest
from flax import nnx

from examples import diffusion_block
from tests.cases import Case, assert_close
from tests.sim.backend import simulated_gpu


def test_the_three_blocks_agree(capsys, monkeypatch):
    monkeypatch.setattr(diffusion_block, "ROUNDS", 1)
    monkeypatch.setattr(diffusion_block, "SECONDS_A_ROUND", 0)
    with simulated_gpu() if jax.default_backend() == "cpu" else contextlib.nullcontext():
        diffusion_block.main()
    _, fused, in_fp8 = map(
        float, re.findall(r"(\S+) of what the block adds", capsys.readouterr().out)
    )
    assert 0 < fused < 2e-2 < in_fp8 < 1e-1


@pytest.mark.parametrize("block", [diffusion_block.SlidingBlock, diffusion_block.TopTilesBlock])
def test_a_sparse_block_with_a_window_of_one_tile_keeps_tiles_apart(block):
    """Each tile's tokens share a direction, so that a tile's best match is itself."""
    config = dataclasses.replace(diffusion_block.ON_CPU, window=(1, 1, 1))
    case = Case.draw(1, 512, 512)
    directions = jax.numpy.eye(4, 64).repeat(128, 0)[:, None]
    case = case.replace(query=case.query + 3 * directions, key=case.key + 3 * directions)
    apart = jax.nn.dot_product_attention(*(x.reshape(4, 128, 2, 64) for x in case.inputs))
    assert_close(block(config, nnx.Rngs(0)).attend(*case.inputs), apart.reshape(1, 512, 2, 64))
