"""What was stored with a release, or written against it, still works. record.py made the files."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_attn
from jax_attn._backends import local_platform
from tests.cases import assert_close
from tests.devices import IS_BLACKWELL, IS_HOPPER
from tests.release import record
from tests.sim import backend as simulator
from tests.sim.cdna import backend as interpreter

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/programs.npz"))
PROGRAMS = [
    pytest.param(release, *key.split("/")[:2], id=f"{release.name}/{key}")
    for release in RELEASES
    for key in np.load(release / "programs.npz").files
    if key.endswith("/program")
]
for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def read(path):
    with np.load(path) as arrays:
        return dict(arrays)


def numbered(arrays, prefix):
    return [x for key, x in arrays.items() if key.startswith(f"{prefix}/")]


def assert_same_results(release, name, device, adapt=lambda program: program):
    arrays = read(release / "programs.npz")
    program = adapt(jax.export.deserialize(bytearray(arrays[f"{name}/{device}/program"])))
    inputs = zip(numbered(arrays, f"{name}/inputs"), program.in_avals, strict=True)
    results = program.call(*(x.astype(aval.dtype) for x, aval in inputs))
    is_exact = name == "float32" and device == "cpu"
    expected = numbered(arrays, f"{name}/{device}/results")
    assert_close(results, expected, "float32" if is_exact else "bfloat16")


def on_a_stand_in(program):
    """Renames a GPU program's targets. Names of the same length leave its bytecode valid."""
    (platform,) = program.platforms
    library, stand_in = {
        "cuda": (simulator.library, "simulated"),
        "rocm": (interpreter.library, "interpreted"),
    }[platform]
    module = program.mlir_module_serialized
    for operation in ("forward", "backward", "append", "adaln_swiglu"):
        old, new = f"jax_attn_{operation}_v1", f"was_{platform}_{operation}_v1"
        if old.encode() in module:
            handler = jax.ffi.pycapsule(getattr(library(), f"{stand_in}_{operation}"))
            jax.ffi.register_ffi_target(new, handler, platform="cpu")
            module = module.replace(old.encode(), new.encode())
    assert module != program.mlir_module_serialized
    return dataclasses.replace(program, platforms=("cpu",), mlir_module_serialized=module)


@pytest.mark.parametrize(("release", "name", "device"), PROGRAMS)
def test_exported_program_without_a_gpu(release, name, device):
    with record.DEVICES[device][1]():
        assert_same_results(release, name, device, *[on_a_stand_in] * (device != "cpu"))


@pytest.mark.parametrize(("release", "name", "device"), [x for x in PROGRAMS if x[2] == "gfx942"])
def test_program_exported_for_gfx942_on_a_simulated_gfx950(release, name, device):
    with interpreter.interpreted_gpu(architecture="gfx950"):
        assert_same_results(release, name, device, on_a_stand_in)


@pytest.mark.parametrize(("release", "name", "device"), PROGRAMS)
def test_exported_program_on_its_native_gpu(release, name, device):
    is_here = {"sm90": IS_HOPPER, "sm100": IS_BLACKWELL, "gfx942": local_platform() == "rocm"}
    if not is_here.get(device):
        pytest.skip("needs the GPU that the program is for")
    assert_same_results(release, name, device)


@for_each_release
@pytest.mark.parametrize("format", record.FORMATS)
@pytest.mark.filterwarnings("ignore:jax_attn is using plain JAX")
def test_stored_weight(release, format):
    arrays, key = read(release / "weights.npz"), f"{format}_v1"
    *inputs, weight = (x.astype(jax.numpy.bfloat16) for x in numbered(arrays, "inputs"))
    parts = {name.removeprefix(f"{key}/"): x for name, x in arrays.items() if name.startswith(key)}
    result = jax_attn.adaln_swiglu(*inputs, {key: parts})
    assert_close([result], numbered(arrays, f"{format}/results"))
    made_now = record.quantised(weight, format)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-7), made_now, {key: parts})


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("*/caches.npz")), ids=lambda x: x.parent.name
)
@pytest.mark.parametrize("format", record.CACHE_FORMATS)
def test_stored_cache(path, format):
    arrays = read(path)
    query, *inputs = numbered(arrays, "inputs")
    made_now, structure = jax.tree.flatten([jax_attn.quantize_cache(x, format) for x in inputs])
    e4m3 = jax.numpy.float8_e4m3fn
    dtypes = {"fp8": (e4m3, "float32"), "int8": ("int8", "float32"), "nvfp4": ("uint8", e4m3)}
    parts = [
        x.view(dtype)
        for x, dtype in zip(numbered(arrays, f"{format}/parts"), 2 * dtypes[format], strict=True)
    ]
    result = jax_attn.dot_product_attention(query.astype("bfloat16"), *structure.unflatten(parts))
    assert_close([result], numbered(arrays, f"{format}/results"))
    assert [np.asarray(x).tobytes() for x in made_now] == [x.tobytes() for x in parts]


@for_each_release
def test_public_signatures(release):
    """A function may gain parameters that have defaults, after its positional ones."""
    present = record.signatures()
    for name, old in json.loads((release / "signatures.json").read_text()).items():
        positional = [x for x in old if x.startswith("POSITIONAL")]
        assert present[name][: len(positional)] == positional, name
        assert set(old) <= set(present[name]), name
        assert all("=" in x for x in set(present[name]) - set(old)), name


@for_each_release
def test_flags_of_the_commands(release):
    present = record.flags()
    for flag, choices in json.loads((release / "flags.json").read_text()).items():
        assert set(choices) <= set(present[flag]), flag
