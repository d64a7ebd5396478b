"""Which cases of the slow back ends a run takes. The choice changes with each commit."""

import collections
import functools
import math
import os
import random
import subprocess

from tests import toolchain


@functools.cache
def seed():
    """`SAMPLE_SEED` repeats the sample of another commit."""
    command = ["git", "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(
        command, cwd=toolchain.ROOT, capture_output=True, text=True, check=False
    )
    return os.environ.get("SAMPLE_SEED") or commit.stdout.strip()


def left_out(items, share_of):
    """`share_of(item)` names its group, and the share of that group which runs."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[share_of(item)].append(item)
    left = set()
    for (name, share), members in groups.items():
        rng = random.Random(f"{seed()} {name}")
        # Rounded at random, so that a small group gets its share over many commits.
        kept = math.floor(share * len(members) + rng.random())
        left |= set(rng.sample(members, len(members) - kept))
    return left
