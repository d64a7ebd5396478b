"""The conformance suite's judge must be able to say no."""

import numpy as np
import pytest

from tests.cases import Case, assert_right, normal
from tests.functions.drawing import SCORE_MODS
from tests.oracle import Results


@pytest.fixture(scope="module")
def case_and_results():
    trained = {"bias": normal(0, (1, 300, 300), "float32"), "sinks": np.zeros(2, np.float32)}
    case = Case.draw(
        queries=300, keys=300, is_causal=True, query_seq_lengths=np.array([290]), **trained
    )
    return case, case.run()


def scaled_by_two_percent(x):
    x *= x.dtype.type(1.02)


def one_row_lost(x):
    x[0, 200] = 0


def one_nan(x):
    x[0, 5, 0] = np.nan


def padding_unwritten(x):
    x[0, 295] = 1e-6


@pytest.mark.parametrize("field", Results._fields[:-2])
@pytest.mark.parametrize("spoil", [scaled_by_two_percent, one_row_lost, one_nan, padding_unwritten])
def test_rejects(case_and_results, field, spoil):
    case, results = case_and_results
    spoilt = getattr(results, field).copy()
    spoil(spoilt)
    with pytest.raises(AssertionError, match=field):
        assert_right(case, results._replace(**{field: spoilt}))


def test_rejects_a_wrong_gradient_of_the_sinks(case_and_results):
    case, results = case_and_results
    assert_right(case, results)
    with pytest.raises(AssertionError, match="d_sinks"):
        assert_right(case, results._replace(d_sinks=results.d_sinks * 1.05))


def test_rejects_a_wrong_gradient_of_a_capture():
    case = Case.draw(1, 150, 150, score_mod=SCORE_MODS["table"])
    results = case.run("xla")
    assert_right(case, results)
    with pytest.raises(AssertionError, match="d_captures"):
        assert_right(case, results._replace(d_captures=results.d_captures * 1.05))
