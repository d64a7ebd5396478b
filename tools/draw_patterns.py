"""Draws the pictures of docs/patterns.md, from the expressions that stand beside them."""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from matplotlib import image

from jax_attn import masks, scores

DOCS = Path(__file__).parent.parent / "docs"
TOKENS, PIXELS = 48, 3  # pixels along the side of one score


def main() -> None:
    i, j = jnp.ogrid[:TOKENS, :TOKENS]
    rows = re.findall(r"^\| `(.+)` \| !\[\]\((.+?)\)", (DOCS / "patterns.md").read_text(), re.M)
    for expression, path in rows:
        function = eval(expression, {"masks": masks, "scores": scores, "jnp": jnp})
        score = [jnp.float32(0)] if expression.startswith("scores") else []
        values = np.kron(np.asarray(function(*score, 0, 0, i, j), float), np.ones((PIXELS, PIXELS)))
        image.imsave(DOCS / path, values, cmap="Blues", metadata={"Software": "matplotlib"})


if __name__ == "__main__":
    main()
