"""From a function to its program: what compiles, what is shared, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn import _mods
from jax_attn._backends import NoKernelError, native
from jax_attn._spec import program
from jax_attn._spec.functions import Uncompiled
from tests import oracle
from tests.cases import Case, assert_right, normal
from tests.functions.drawing import SCORE_MODS, random_mask_mod, random_score_mod

INDICES = oracle.indices_of((2, 4, 30, 40), query_offset=-5)
GRID = jnp.asarray(np.random.default_rng(0).integers(0, 6, (40, 3), np.int32))
BITS = jnp.asarray(np.random.default_rng(1).integers(0, 256, (40, 5), np.uint8))

RECIPES = {
    "vectors": lambda b, h, i, j: jnp.all(
        jnp.abs(GRID[i] - GRID[j]) <= jnp.array([2, 3, 4], "int32")
    ),
    "a sum over channels": lambda b, h, i, j: ((GRID[i] - GRID[j]) ** 2).sum(dtype="int32") < 14,
    "packed bits": lambda b, h, i, j: (BITS[i, j >> 3] >> (j & 7)) & 1 == 1,
    "a computed array": lambda b, h, i, j: jnp.sort(GRID[:, 0]).cumsum(dtype="int32")[j] > i,
    "views": lambda b, h, i, j: GRID[i][::-1][1:][h] > GRID[j].reshape(3, 1).T[0, b],
    "take": lambda b, h, i, j: (
        jnp.take(GRID, 5 * i, mode="wrap") == jnp.take(GRID, 4 * j, fill_value=2)
    ),
    "a stack": lambda b, h, i, j: jnp.stack([i, j, i + j])[h] % 3 == 0,
    "a branch": lambda b, h, i, j: jax.lax.switch(h, [lambda: i > j, lambda: i < j, lambda: j < 9]),
    "a jitted helper": lambda b, h, i, j: (
        jax.jit(lambda x: jnp.arange(9, dtype="int32")[x] % 4)(i) < j // 16
    ),
    "divmod": lambda b, h, i, j: jnp.divmod(i, 8)[1] == jnp.divmod(j, -3)[0] + 9,
    "a constant": lambda b, h, i, j: False,
    **{f"random {seed}": random_mask_mod(seed) for seed in range(30)},
}


def dense(traced):
    captures = [x.ravel() for x in traced.captures]
    return np.broadcast_to(
        traced.function.mask(program.Indices(*map(jnp.asarray, INDICES)), captures), (2, 4, 30, 40)
    )


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_a_mask_compiles_to_what_jax_gives(name, x64):
    with jax.enable_x64(x64):
        traced = _mods.trace_mask(RECIPES[name], splits_off_band=False)
        assert isinstance(traced.function, program.Program), traced.function.reason
        np.testing.assert_array_equal(dense(traced), oracle.on_grid(RECIPES[name], *INDICES))


@pytest.mark.parametrize("seed", range(6))
def test_plain_jax_runs_the_program_with_its_derivatives(seed):
    case = Case.draw(
        2,
        40,
        50,
        4,
        2,
        8,
        dtype="float32",
        score_mod=random_score_mod(seed),
        mask=random_mask_mod(seed),
    )
    assert_right(case, case.run("xla"))


def test_plain_jax_has_every_operation():
    others = {"score", "distance", *program.Indices._fields}
    listed = {x for x in native.plan.program_operations if not x.startswith(("load_", "const_"))}
    assert listed - others == program._OPERATIONS.keys()


@pytest.mark.parametrize(
    ("mask_mod", "reach", "has_rest"),
    [
        (lambda b, h, i, j: i >= j, (None, 0), False),
        (lambda b, h, i, j: (j < i) & (i - j < 8), (-7, -1), False),
        (lambda b, h, i, j: abs(j - i) <= 3, (-3, 3), False),
        (lambda b, h, i, j: ~((j + 2 > i) | (j < i - 9)), (-9, -2), False),
        (jax_attn.masks.chunked(8), (None, 0), True),
        (lambda b, h, i, j: (j <= i) | (j < 4), (None, None), True),
        (lambda b, h, i, j: 2 * j <= i, (None, None), True),
    ],
)
def test_bounds_on_the_distance_become_the_band(mask_mod, reach, has_rest):
    traced = _mods.trace_mask(mask_mod, splits_off_band=True)
    assert (traced.reach, traced.function is not None) == (reach, has_rest)
    assert_right(
        Case.draw(
            2,
            30,
            40,
            head_size=8,
            mask=mask_mod,
            query_offset=np.int32([4, -3]),
            local_window_size=(8, 2),
        )
    )


def test_a_causal_function_is_a_causal_call():
    def text(**options):
        return (
            jax.jit(lambda x: jax_attn.dot_product_attention(x, x, x, **options))
            .lower(np.zeros((1, 99, 2, 64), "float32"))
            .as_text()
        )

    assert text(mask=lambda b, h, i, j: j <= i) == text(is_causal=True)


def test_the_program_depends_on_neither_names_nor_captured_values():
    def first(table, gain):
        return lambda score, b, h, i, j: gain * score + table[h]

    def second(bias, factor):
        return lambda s, batch, head, q, k: factor * s + bias[head]

    functions = first(jnp.ones(4), jnp.float32(2)), second(jnp.arange(4.0), jnp.float32(3))
    programs = [_mods.trace_score(x, np.float32).function for x in functions]
    assert programs[0] == programs[1]


@pytest.mark.parametrize(
    ("name", "is_additive"), [("alibi", True), ("buckets", True), ("temperature", False)]
)
def test_a_slope_of_one_is_found(name, is_additive):
    function = jax.tree.map(jnp.asarray, SCORE_MODS[name])
    assert (_mods.trace_score(function, np.float32).function.slope is None) == is_additive


def test_powers_of_two_divide_by_bits():
    traced = _mods.trace_mask(lambda b, h, i, j: i // 128 == j % 16, splits_off_band=False)
    used = {x.operation for x in traced.function.instructions}
    assert used == {"query", "key", "const_s32", "shr_s32", "and_s32", "eq_s32"}


def test_a_name_alone_does_not_make_a_division():
    @jax.jit
    def floor_divide(a, b):
        return jax.lax.div(a, b)

    def mask_mod(b, h, i, j):
        return floor_divide(i, 4) == 0

    np.testing.assert_array_equal(
        dense(_mods.trace_mask(mask_mod, splits_off_band=False)), oracle.on_grid(mask_mod, *INDICES)
    )


def test_a_custom_derivative_is_the_one_that_counts():
    @jax.custom_jvp
    def rounded(x):
        return jnp.floor(x)

    rounded.defjvp(lambda x, dx: (rounded(*x), *dx))

    def score_mod(table, score, b, h, i, j):
        return score + rounded(table[j]) * jax.lax.stop_gradient(table[i])

    table = np.arange(40, dtype=np.float32) / 16 + 0.01
    assert_right(
        Case.draw(1, 40, 40, dtype="float32", score_mod=jax.tree_util.Partial(score_mod, table))
    )


def _long(score, b, h, i, j):
    for _ in range(600):
        score = jnp.sin(score)
    return score


def _exponentially_long(score, b, h, i, j):
    function = jnp.sin
    for _ in range(30):
        function = jax.jit(lambda x, inner=function: inner(inner(x)))
    return function(score)


UNCOMPILABLE = {
    "uses atan2": lambda score, b, h, i, j: jnp.arctan2(score, 1.0 + h),
    "uses scan": lambda score, b, h, i, j: jax.lax.fori_loop(0, 2, lambda _, x: x / 2, score),
    "reads more than 12 arrays": lambda score, b, h, i, j: (
        score + sum(jnp.full(2, n / 9)[h] for n in range(13))
    ),
    "has more than 512 operations": _long,
}


@pytest.mark.parametrize("reason", UNCOMPILABLE)
def test_what_cannot_be_compiled_takes_plain_jax_and_is_named(reason, monkeypatch):
    case = Case.draw(
        2, 20, 30, dtype="float32", score_mod=jax.tree_util.Partial(UNCOMPILABLE[reason])
    )
    with pytest.raises(NoKernelError, match=f"score_mod {reason}"):
        case.run()
    if "operations" not in reason:
        monkeypatch.setattr(jax_attn._api.arguments, "on_gpu", lambda: True)
        with pytest.warns(UserWarning, match=f"plain JAX, because score_mod {reason}"):
            assert_right(case, case.run(None))


def test_gradients_reach_the_captures_of_an_uncompiled_function():
    def score_mod(table, score, b, h, i, j):
        return score + jnp.arctan2(table[h, j], 2.0)

    functions = {"score_mod": jax.tree_util.Partial(score_mod, normal(0, (2, 30), "float32"))}
    functions["mask"] = lambda b, h, i, j: jnp.arctan2(i + 0.5, j + 0.0) > 0.3 + b
    case = Case.draw(2, 20, 30, dtype="float32", **functions)
    assert_right(case, case.run("xla"))


def test_a_function_that_would_take_for_ever_to_unroll_is_refused():
    assert isinstance(_mods.trace_score(_exponentially_long, np.float32).function, Uncompiled)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score_mod": 3}, TypeError, "score_mod must be a function, got int"),
        ({"score_mod": lambda s, b, h, i, j: i}, TypeError, "must return a float, got int32"),
        ({"score_mod": lambda s, b, h, i, j: None}, TypeError, "must return one scalar, got None"),
        ({"mask": lambda b, h, i, j: i - j}, TypeError, "must return a bool, got int32"),
        ({"mask": lambda b, h, i, j: jnp.ones(2, bool)}, TypeError, "must return one scalar"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        jax_attn.dot_product_attention(*Case.draw().inputs, **options)
