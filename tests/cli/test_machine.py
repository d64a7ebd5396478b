"""`check` on a machine whose GPU JAX does not see."""

import jaxlib
import pytest

from jax_attn._backends import cuda, native
from jax_attn._cli import machine, main

NOW = jaxlib.__version__


@pytest.mark.parametrize(
    ("file", "driver", "plugins", "environment", "cause"),
    [
        ("nvidia0", 13000, {}, {}, "with its extra [cuda13]"),
        ("nvidia3", 12020, {}, {}, "with its extra [cuda12]"),
        ("nvidia0", 12080, {"jax-cuda13-plugin": NOW}, {}, 'newer driver; use "jax[cuda12]"'),
        ("nvidia0", 13000, {"jax-cuda12-plugin": "0.9.0"}, {}, "is version 0.9.0, and jaxlib"),
        ("nvidia0", 13000, {"jax-cuda12-plugin": NOW}, {}, "with JAX_PLATFORMS=cuda, JAX says"),
        ("nvidia0", 11080, {}, {}, "older than 525"),
        ("nvidia0", None, {}, {}, "libcuda.so.1, cannot be loaded"),
        ("nvidia0", 13000, {}, {"JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS is 'cpu'"),
        ("nvidia0", 13000, {}, {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES is ''"),
        ("kfd", None, {}, {}, "with its extra [rocm7]"),
    ],
)
def test_check_fails_with_the_likely_cause(
    monkeypatch, tmp_path, capsys, file, driver, plugins, environment, cause
):
    (tmp_path / file).touch()
    monkeypatch.setattr(machine, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(machine, "local_devices", lambda _: [])
    monkeypatch.setattr(machine, "_plugins", lambda _: plugins)
    monkeypatch.setattr(cuda, "driver_version", lambda: driver)
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert main(["check"]) == 1
    assert cause in capsys.readouterr().out


def test_the_description_names_the_driver_and_each_part_of_the_build(monkeypatch):
    monkeypatch.setattr(cuda, "driver_version", lambda: 12020)
    driver, _, build = machine.describe()
    assert driver.endswith("CUDA up to 12.2")
    assert ("by NVRTC 1" in build) == bool(native.cuda)
    assert ("clang version" in build) == bool(native.rocm)
