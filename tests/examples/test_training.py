import math
import re

import jax
import pytest

from examples import flax_step, long_context, packed_training


def test_packed_training_learns_and_gathers_nothing(capsys):
    packed_training.train(packed_training.mesh_of(jax.devices("cpu")))
    output = capsys.readouterr().out
    assert "{'data': 2, 'heads': 2}, collectives in a step: ['all-reduce']" in output
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < 0.5 * math.log(packed_training.VOCABULARY) < losses[0]


def test_ring_finds_the_needle_and_so_does_its_gradient(capsys):
    long_context.search(jax.devices("cpu"))
    assert re.findall(r" at (\d+)", capsys.readouterr().out) == ["2730"] * 3


def test_flax_step_trains_alike_on_every_attention(capsys, monkeypatch):
    monkeypatch.setattr(flax_step, "ROUNDS", 1)
    flax_step.main()
    rows = re.findall(r"ms a step +(\d+) MiB +third loss (\S+)", capsys.readouterr().out)
    (ours, ours_loss), _, (stock, _), *_ = rows
    assert int(ours) < int(stock)
    assert [float(loss) for _, loss in rows] == pytest.approx([float(ours_loss)] * len(rows), 1e-3)
