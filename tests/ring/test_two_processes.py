"""A ring of four devices, two in each of two processes that `jax.distributed` joins on loopback."""

import socket
import subprocess
import sys

from tests.toolchain import ROOT

PROGRAM = """
import functools, sys, jax, numpy as np, jax_attn

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(
    address, 2, int(sys.argv[2]), cluster_detection_method="deactivate",
    coordinator_bind_address=address,
)
from tests.cases import Case, assert_close  # which starts the back end

def step(attention, segment_ids, *inputs):
    attention = functools.partial(attention, segment_ids=segment_ids, is_causal=True)
    out, pull_back = jax.vjp(attention, *inputs)
    return out, *pull_back(out)

ids = np.arange(2 * 128, dtype=np.int32).reshape(2, 128) // 90
arrays = (ids, *Case.draw(2, 128, 128, 4, 2, 16, dtype="float32").inputs)
expected = step(jax_attn.dot_product_attention, *arrays)
mesh = jax.make_mesh((4,), ("ring",), (jax.sharding.AxisType.Auto,))

def compare(function, spec, order):
    place = jax.NamedSharding(mesh, spec)
    sharded = [jax.device_put(x[:, order], place) for x in arrays]
    for got, want in zip(jax.jit(function)(*sharded), expected, strict=True):
        assert not got.is_fully_addressable
        for shard in got.addressable_shards:
            assert_close(shard.data, np.asarray(want)[:, order][shard.index], "float32")
            print("shard is right")

tokens = jax.P(None, "ring")
for layout, order in (("contiguous", np.arange(128)), ("zigzag", jax_attn.zigzag_order(128, 4))):
    ring = functools.partial(jax_attn.ring_attention, axis_name="ring", layout=layout)
    on_shard = functools.partial(step, ring)
    compare(jax.shard_map(on_shard, mesh=mesh, in_specs=tokens, out_specs=tokens), tokens, order)

# And a batch on an auto mesh, which XLA partitions by calling back into each process.
arrays, expected = ([np.concatenate([x, x]) for x in group] for group in (arrays, expected))
compare(functools.partial(step, jax_attn.dot_product_attention), jax.P("ring"), np.arange(128))
"""


def test_each_process_gets_its_shards_of_the_unsharded_results():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    commands = [[sys.executable, "-c", PROGRAM, str(port), str(rank)] for rank in range(2)]
    processes = [subprocess.Popen(x, cwd=ROOT, stdout=subprocess.PIPE, text=True) for x in commands]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    calls, results, shards = 3, 4, 2
    assert [output.count("shard is right") for output in outputs] == [calls * results * shards] * 2
