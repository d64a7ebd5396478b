"""The kernels that are compiled for their calls: their source, NVRTC and the cache."""

import functools
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jax_attn
from jax_attn._backends import NoKernelError, compiler, convention, native, nvrtc
from tests import toolchain
from tests.cases import Case
from tests.functions.drawing import SCORE_MODS
from tests.sim.backend import planning_gpu

CHUNKS = jax_attn.masks.chunked(100)


def sources_of(function, *arguments, capability=90):
    with planning_gpu(capability) as gpu:
        jax.jit(function).lower(*arguments)
    return [source for plan in gpu.planned for source in plan.sources]


def step_sources(score_mod=None, capability=90, head_size=128, **options):
    def loss(inputs, score_mod):
        return jax_attn.dot_product_attention(
            *inputs, score_mod=score_mod, implementation="fused", **options
        ).sum()

    inputs = Case.draw(2, 300, 300, 4, 2, head_size).inputs
    return sources_of(jax.value_and_grad(loss, (0, 1)), inputs, score_mod, capability=capability)


def compiled(source, architecture):
    headers = toolchain.ROOT / "cpp"
    return nvrtc.compile_source(source + compiler._ENTRY, "call.cu", headers, architecture, 12)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    if not native.cuda or compiler.refusal():
        toolchain.unavailable("the CUDA module with NVRTC")
    monkeypatch.setenv("JAX_ATTN_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(compiler, "_started", {})
    return tmp_path / "kernels"


@functools.cache
def small_source():
    return next(x for x in step_sources(mask=CHUNKS) if "FindCentres" in x)


def test_plain_calls_and_blocks_compile_nothing():
    blocks = jax_attn.BlockMask.from_blocks(np.ones((5, 5), bool), (64, 64))
    assert step_sources() == step_sources(mask=blocks) == []


def test_all_layers_and_all_captured_values_share_their_kernels():
    def model(x, slopes):
        for layer in range(32):
            x = jax_attn.dot_product_attention(
                x, x, x, score_mod=jax_attn.scores.alibi(slopes * layer), query_offset=layer
            )
        return x

    sources = sources_of(model, Case.draw().query, np.float32([1, 2]))
    assert len(set(sources)) == 1


def test_no_name_of_the_users_reaches_the_source():
    @jax.jit
    def secret_helper(secret_argument):
        with jax.named_scope("secret */ #error"):
            return jax.ad_checkpoint.checkpoint_name(secret_argument * 2, "secret")

    def secret_mod(secret_score, b, h, i, j):
        return secret_helper(secret_score)

    sources = step_sources(jax.tree_util.Partial(secret_mod))
    assert sources
    assert not any("secret" in source for source in sources)


def test_without_nvrtc_a_score_function_takes_plain_jax(monkeypatch):
    monkeypatch.setattr(compiler, "_installed", lambda: None)
    with planning_gpu(90) as gpu:
        gpu.compiler_refusal = compiler.refusal
        with pytest.raises(NoKernelError, match=r"need NVRTC 12\.9 or later"):
            Case.draw(score_mod=SCORE_MODS["alibi"]).run()


POWER_AND_SINE = jax.tree_util.Partial(lambda score, b, h, i, j: (2 + jax.numpy.sin(score)) ** 1.5)
CALLS = {
    "mask": {"mask": CHUNKS},
    "alibi": {"score_mod": SCORE_MODS["alibi"], "is_causal": True},
    "both, narrow": {"score_mod": SCORE_MODS["temperature"], "mask": CHUNKS, "head_size": 64},
    "power and sine": {"score_mod": POWER_AND_SINE, "head_size": 64},
    "portable": {"score_mod": SCORE_MODS["table"], "mask": CHUNKS, "capability": 80},
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CALLS)
def test_nvrtc_compiles_a_training_step_with_no_serialised_product(name, cache):
    architecture = compiler.architecture_of(CALLS[name].get("capability", 90))
    for source in step_sources(**CALLS[name]):
        log = compiled(source, architecture).log
        assert not re.search("serializ|warning", log), log


@pytest.mark.thorough
def test_long_operations_are_called_and_not_copied(cache):
    """A copy for each score takes a backward kernel's compilation from seconds to minutes."""
    source = next(x for x in step_sources(POWER_AND_SINE, head_size=64) if "::Forward<" in x)
    ptx = compiled(source, "90a").ptx
    assert set(re.findall(r"\.func .*?(\w{3})_f32", ptx)) == {"pow", "sin"}


def test_a_second_process_finds_it_on_disk(cache, monkeypatch):
    image = compiler.image_of(small_source(), 90)
    assert image.symbol.encode() in image.cubin
    assert image.storage_bytes == 64 * 8
    compiler._started.clear()
    monkeypatch.delattr(nvrtc, "compile_source")
    assert compiler.image_of(small_source(), 90) == image


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "another kernel's", "a folder"])
def test_a_damaged_file_is_compiled_again(cache, damage):
    image = compiler.image_of(small_source(), 90)
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    if damage == "another kernel's":
        compiler.image_of(small_source(), 80)
        next(x for x in cache.iterdir() if x != path).replace(path)
    elif damage == "a folder":
        path.unlink(), path.mkdir()
    else:
        path.write_bytes(
            {"empty": b"", "cut": whole[:-9], "flipped": whole[:-9] + b"?" + whole[-8:]}[damage]
        )
    compiler._started.clear()
    assert compiler.image_of(small_source(), 90) == image
    assert damage == "a folder" or path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.write_text("a file stands in the folder's place")
    assert compiler.image_of(small_source(), 90).cubin


@pytest.mark.thorough
def test_several_processes_at_once(cache):
    code = (
        "import sys; from jax_attn._backends import compiler; "
        "print(hash(tuple(compiler.image_of(sys.argv[1], 90).cubin)))"
    )
    runs = [
        subprocess.Popen([sys.executable, "-c", code, small_source()], stdout=subprocess.PIPE)
        for _ in range(3)
    ]
    printed = {int(run.communicate()[0]) for run in runs}
    assert len(list(cache.iterdir())) == 1
    assert printed == {hash(tuple(compiler.image_of(small_source(), 90).cubin))}


def _with_word(index, word):
    return lambda words: np.int32([*words[:index], word, *words[index + 1 :]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_with_word(0, 2), "program is newer"),
        (_with_word(1, 600), "malformed"),
        (_with_word(3, 99), "malformed"),  # the result
        (_with_word(5, 999), "operation that this version does not know"),
        (_with_word(-3, 99), "malformed"),  # an operand of the last instruction
        (lambda words: words[:-1], "malformed"),
        (lambda words: words[:2], "malformed"),
    ],
)
def test_a_damaged_program_is_rejected(change, message, monkeypatch):
    encoded = convention._encoded
    monkeypatch.setattr(convention, "_encoded", lambda program: change(encoded(program)))
    with pytest.raises(ValueError, match=message):
        Case.draw(score_mod=SCORE_MODS["alibi"]).run_forward()


def test_the_opcodes_that_programs_store_keep_their_numbers():
    stored = (toolchain.ROOT / "tests/release/program_v1/opcodes.txt").read_text().split()
    assert list(native.plan.program_operations[: len(stored)]) == stored
