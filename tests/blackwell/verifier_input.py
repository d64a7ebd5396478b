"""Describes to sentryward a launch that the real launch code made in the simulator."""

import struct

from tests.sim import backend as simulator

# The simulator's DecodedMap: a mark, flags, the data, sizes, strides, the box, and the swizzle.
TENSOR_MAP, TENSOR_MAP_BYTES, MARK = struct.Struct("8s8xQ4q4q4i?"), 128, b"ensormap"


def main_launch_of(call, multiprocessors=1):
    """The last that takes most of the shared memory."""
    with simulator.simulated_gpu(compute_capability=100, multiprocessors=multiprocessors):
        launches = simulator.launches_of(call)
    return [launch for launch in launches if launch["shared_bytes"] > 2**17][-1]


def _buffer_at(launch, address):
    for name, (begin, size) in launch["allocations"].items():
        if begin <= address < begin + size:
            return name.replace(" ", "") + (f"at{address - begin}" if address > begin else "")
    return None


def _fields(launch):
    """Gives each tensor map, pointer and number of the parameters, with its offset."""
    params, offset = bytes(launch["params"]), 0
    while offset < len(params):
        if params.startswith(MARK, offset):
            _, data, *numbers, is_swizzled = TENSOR_MAP.unpack_from(params, offset)
            name = {"object": _buffer_at(launch, data)}
            layout = {"element_type": "bf16", "rank": 4, "base_byte_offset": 0}
            layout |= {"global_shape": numbers[:4], "coordinate_strides_bytes": numbers[4:8]}
            layout |= {"box_shape": numbers[8:], "element_strides": [1] * 4, "oob_fill": "zero"}
            layout |= {"swizzle": "128B" if is_swizzled else "none", "interleave": "none"}
            yield "declarations", offset, name | {"type": "tensor_map"}
            yield "tma_descriptors", offset, name | layout
            offset += TENSOR_MAP_BYTES
            continue
        (word,) = struct.unpack_from("Q", params, offset)
        if name := _buffer_at(launch, word):
            yield "declarations", offset, {"type": "pointer", "space": "global", "object": name}
        elif word == 0:  # which may be a pointer
            yield "arguments", offset, {"type": "b64", "value": 0}
        else:
            yield "arguments", offset, {"type": "b32", "value": word % 2**32}
            yield "arguments", offset + 4, {"type": "b32", "value": word >> 32}
        offset += 8


def kernel_input(launch):
    description = {"schema": "spverify.kernel-input/v1"}
    description["launch"] = {
        "grid_dim": [launch["blocks"], 1, 1],
        "block_dim": [launch["threads"], 1, 1],
        "cluster_dim": [launch["cluster_blocks"], 1, 1],
        "dynamic_shared_bytes": launch["shared_bytes"],
    }
    for kind, offset, field in _fields(launch):
        description.setdefault(kind, []).append({"parameter": 0, "offset": offset} | field)
    return description


def without_workspace(launch):
    """A 16-bit forward block then takes the items in turn, and not by an atomic counter."""
    workspace, _ = launch["allocations"][max(launch["allocations"])]
    params = bytes(launch["params"]).replace(struct.pack("Q", workspace), bytes(8))
    return launch | {"params": params}


def forward_binding(queries, keys, head_size, factor):
    """Of reference.py's arguments and result to the buffers of a call with one head."""
    strides = [2 * head_size, 2]
    inputs = {"query": queries, "key": keys, "value": keys}
    names = {name: f"6:global8:operand{i}" for i, name in enumerate(inputs)}
    layout = {"source_offset": 0, "target_offset": 0, "element_bytes": 2}
    layout |= {"source_strides_bytes": strides, "target_strides_bytes": strides}
    side = {
        "allocations": {names[name]: name for name in inputs},
        "layouts": {names[x]: layout | {"shape": [rows, head_size]} for x, rows in inputs.items()},
        "parameters": {},
    }
    output = {"kind": "dense_tensor", "element_bytes": 2, "shape": [queries, head_size]}
    for hand in ("left", "right"):
        output |= {f"{hand}_allocation": "6:global7:result0", f"{hand}_offset": 0}
        output |= {f"{hand}_strides_bytes": strides}
    tensors = [{"name": name, "allocation": names[name], "dtype": "bfloat16"} for name in inputs]
    return {
        "schema": "spverify.equivalence-mapping.v1",
        "left_inputs": side,
        "right_inputs": side,
        "outputs": output,
        "output_value_semantics": "ideal_real",
        "reference": {"arguments": [*tensors, {"name": "factor", "value": factor}]},
    }
