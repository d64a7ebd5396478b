"""`explain`, and the warnings that tell a user the same."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_attn
from jax_attn import FallbackWarning, dot_product_attention, explain
from tests.devices import pretend_gpu
from tests.meshes import cpu_mesh
from tests.plan.test_workspace import GPUS, affordable
from tests.sim import backend as simulator


def tokens(head_size=64, dtype="bfloat16", sharding=None):
    return jax.ShapeDtypeStruct((4, 512, 2, head_size), dtype, sharding=sharding)


def layer(x, **options):
    return dot_product_attention(x, x, x, **options)


LINE_OF_LAYER = f"{__file__}:{inspect.getsourcelines(layer)[1] + 1}"


@pytest.mark.parametrize("seed", range(12))
def test_simulated_launches_are_those_that_it_names(seed):
    case = affordable(f"explain {seed}", 2e7).case()
    capability, multiprocessors = GPUS[seed % len(GPUS)]
    step = jax.jit(functools.partial(case.step))
    with simulator.simulated_gpu(compute_capability=capability, multiprocessors=multiprocessors):
        records = explain(step, *case.arguments)
        launched = simulator.launches_of(lambda: step(*case.arguments))
    assert [record.operation for record in records] == ["forward", "backward"]
    assert [x for record in records for x in record.launches] == [x["name"] for x in launched]
    for record in records:
        family = record.kernel.partition(" ")[0]
        assert any(name.startswith(f"{family}::") for name in record.launches)


@pytest.mark.parametrize(
    ("device", "kernel"),
    [("cpu", "cpu"), ("sm86", "sm80 forward"), ("sm90", "sm90 forward"), ("gfx942", "gfx942")],
)
def test_any_device(device, kernel):
    (record,) = explain(layer, tokens(), device=device, is_causal=True)
    assert record.kernel.startswith(kernel)
    assert (record.reason, record.line) == (None, LINE_OF_LAYER)
    assert record.shapes["query"] == tokens().shape


def test_the_workspace_is_that_of_the_program(monkeypatch):
    step = jax.jit(jax.grad(lambda x: layer(x).sum(dtype=jnp.float32)))
    _, backward = explain(step, tokens(), device="sm90")
    pretend_gpu(monkeypatch, 90)
    text = step.trace(tokens()).lower(lowering_platforms=("cuda",)).as_text()
    assert backward.workspace_bytes > tokens().size * 4
    assert f"tensor<{backward.workspace_bytes // 4}xf32>" in text


@pytest.mark.parametrize(
    ("device", "x", "options", "reason"),
    [
        ("sm75", tokens(), {}, "compute capability 8.0"),
        (
            "gfx950",
            tokens(),
            {"score_mod": lambda x, *_: x * x, "implementation": "fused"},
            "score f",
        ),
        ("sm90", tokens(600), {}, "up to 576"),
        ("sm90", tokens(dtype="float8_e4m3fn"), {}, "no kernel takes float8_e4m3fn"),
        ("sm90", tokens(), {"implementation": "xla"}, "asked for"),
    ],
)
@pytest.mark.filterwarnings("ignore:jax_attn is using plain JAX, because no kernel takes float8")
def test_plain_jax_has_its_reason(device, x, options, reason):
    (record,) = records = explain(layer, x, device=device, **options)
    assert (record.kernel, record.workspace_bytes, record.line) == (None, 0, LINE_OF_LAYER)
    assert reason in record.reason
    assert all(x in str(records) for x in ("plain JAX", reason, "test_explain.py:", "(4, 512, 2,"))


@pytest.mark.parametrize(
    ("policy", "forwards"), [(None, 2), (jax_attn.checkpoint_policy, 1)], ids=["remat", "policy"]
)
def test_through_jit_scan_grad_and_remat(policy, forwards):
    def loss(x):
        block = jax.checkpoint(lambda x, _: (jax.jit(layer)(x), None), policy=policy)
        return jax.lax.scan(block, x, length=3)[0].sum(dtype=jnp.float32)

    records = explain(jax.jit(jax.grad(loss)), tokens(), device="sm90")
    assert [x.kernel for x in records] == ["sm90 forward"] * forwards + ["sm90 backward"]
    assert {x.line for x in records} == {LINE_OF_LAYER}


def test_each_layer_has_a_record_and_what_is_unused_has_none():
    x = tokens()
    assert len(explain(lambda model, x: (model(model(x)), model(x))[0], jax.jit(layer), x)) == 2
    assert str(explain(jnp.sin, x)) == "no call of jax_attn"


def test_other_operations():
    def step(x, pool, weight):
        sequences = np.zeros((4, 9), np.int32), np.int32([1, 2, 3, 4])
        pool = jax_attn.append_to_pages(pool, x[:, :1], *sequences)
        return (
            jax_attn.paged_attention(x[:, :1], pool, pool, *sequences),
            jax_attn.topk_attention(x, x, x, np.zeros((4, 512, 1, 8), np.int32)),
            jax_attn.adaln_swiglu(x, weight[:, 0], None, None, weight),
            jax.jvp(layer, (x,), (x,))[1],
        )

    records = explain(step, tokens(), tokens(), np.zeros((64, 128), jnp.bfloat16), device="sm90")
    assert [(x.operation, bool(x.kernel)) for x in records] == [
        (name, True)
        for name in ("append", "serve", "forward", "adaln_swiglu", "forward", "tangent")
    ]


def test_copies_and_warnings_are_notes():
    def attend(x, mask):
        return layer(x, mask=mask, quantize="fp8")

    (record,) = explain(attend, tokens(60), np.ones((512, 512), bool), device="sm86")
    for note in ("pads query from 60 to 64", "packs the mask", "not quantising to FP8"):
        assert any(note in x for x in record.notes)


@pytest.mark.parametrize(
    ("spec", "shard", "note"),
    [
        (P("x", None, "y"), (2, 512, 1, 64), ""),
        (P("x", "y"), (2, 256, 2, 64), "gathers the keys and values"),
        (P("x", None, None, "y"), (2, 512, 2, 64), "gathers query"),
    ],
)
def test_shards_of_an_explicit_mesh(spec, shard, note):
    x = tokens(sharding=NamedSharding(mesh := cpu_mesh(AxisType.Explicit), spec))
    with jax.set_mesh(mesh):
        (record,) = explain(layer, x, device="sm90")
    assert (record.kernel, record.shapes["query"]) == ("sm90 forward", shard)
    assert note in record.notes if note else not record.notes


@pytest.mark.parametrize("axis_types", [AxisType.Auto, AxisType.Explicit])
def test_through_shard_map(axis_types):
    mesh, spec = cpu_mesh(axis_types), P("x", None, "y")
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=spec, out_specs=spec)
    (record,) = explain(mapped, tokens(sharding=NamedSharding(mesh, spec)), device="sm90")
    assert (record.kernel, record.shapes["query"]) == ("sm90 forward", (2, 512, 1, 64))


def test_the_line_where_our_own_function_is_jitted():
    def outer(x):
        return jax.jit(dot_product_attention)(x, x, x)

    (nested,), (bare,) = explain(outer, tokens()), explain(dot_product_attention, *[tokens()] * 3)
    first = outer.__code__.co_firstlineno
    assert [nested.line, bare.line] == [f"{__file__}:{first + x}" for x in (1, 3)]


def test_an_unknown_device():
    with pytest.raises(ValueError, match=r"device must be .* got 'h100'"):
        explain(layer, tokens(), device="h100")


@pytest.mark.usefixtures("fresh_warnings")
def test_a_warning_from_lowering_points_at_the_call_even_after_explain(monkeypatch):
    pretend_gpu(monkeypatch, 90)
    function = jax.jit(jax.vmap(lambda x: layer(x)))
    explain(function, tokens(600), device="sm90")
    with pytest.warns(FallbackWarning, match="up to 576") as caught:
        function.trace(tokens(600)).lower(lowering_platforms=("cuda",))
    assert [f"{x.filename}:{x.lineno}" for x in caught] == [LINE_OF_LAYER]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"local_window_size": (-1, -1)}, "hides every key"),
        ({"local_window_size": -1}, "hides every key"),
        ({"local_window_size": [-1, 0]}, "for no bound, give None"),
        ({"bias": np.ones((512, 512), bool)}, "pass it as mask"),
    ],
)
def test_a_likely_slip_warns_at_the_call(options, message):
    with pytest.warns(FallbackWarning, match=message) as caught:
        jax.eval_shape(functools.partial(layer, **options), tokens())
    assert [f"{x.filename}:{x.lineno}" for x in caught] == [LINE_OF_LAYER]
