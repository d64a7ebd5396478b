import math
import re

from examples import quickstart


def test_loss_falls_and_both_attentions_are_timed(capsys):
    quickstart.main()
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    # Without attention, nothing beats a uniform guess by much.
    assert losses[-1] < 0.7 * math.log(quickstart.ON_CPU.vocabulary) < losses[0]
    assert re.search(r"jax_attn +[\d.]+ ms a step\njax\.nn +[\d.]+ ms a step", output)
