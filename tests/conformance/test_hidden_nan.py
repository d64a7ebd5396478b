"""The table of docs/usage.md that says which ways of hiding a key keep its NaN out.

Lengths and pages have their tests in test_hard_inputs.py, test_decoding.py and test_paged.py.
"""

import numpy as np
import pytest

from tests.cases import Case, assert_close

OFFSETS = np.int32([3, 70, 75, 75, 202, 290])
DIRTY = slice(70, 75)


def with_dirt(case, name, rows, dirt=np.nan):
    array = getattr(case, name).copy()
    array[:, rows] = dirt
    return case.replace(**{name: array})


def assert_other_sequences_are_untouched(case, name, dirt, run):
    clean, dirty = run(case), run(with_dirt(case, name, DIRTY, dirt))
    others = np.r_[: DIRTY.start, DIRTY.stop : case.query.shape[1]]
    assert_close([x[:, others] for x in dirty], [x[:, others] for x in clean])
    assert not all(np.isfinite(x[:, DIRTY].astype(np.float32)).all() for x in dirty)


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize(
    ("name", "dirt"), [("key", np.nan), ("value", np.inf), ("query", np.nan), ("d_out", np.nan)]
)
def test_another_packed_sequence(backend, name, dirt, reproducible):
    case = Case.draw(1, 300, 300, 2, 1, cu_seqlens_q=OFFSETS, reproducible=reproducible)
    assert_other_sequences_are_untouched(case, name, dirt, lambda x: x.run()[:5])


IS_SHOWN = np.arange(200) != 20
HIDING_KEY_20 = {
    "mask": lambda _: {"mask": IS_SHOWN},
    "segment ids": lambda rows: {"segment_ids": (np.ones((1, rows), int), 1 * IS_SHOWN[None])},
    "window": lambda _: {"local_window_size": (100, 0), "query_offset": 121},
    "causality": lambda rows: {"is_causal": True, "query_offset": 20 - rows},
}


@pytest.mark.parametrize("queries", [4, 40])
@pytest.mark.parametrize("way", HIDING_KEY_20)
def test_hidden_key_does_not_reach_the_output(backend, way, queries):
    case = Case.draw(1, queries, 200, **HIDING_KEY_20[way](queries))
    assert_close(with_dirt(case, "key", 20).run_forward(), case.run_forward())
