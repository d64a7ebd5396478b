"""Checks the SASS of every kernel for the compiler's faults: machine_code.py CUBIN...

ptxas 13.0 can give Blackwell a read of a descriptor that nothing has written. No test runs on every
GPU that a wheel is built for, so such code has to be found by reading it.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([\w.]+)\s*([^;]*);")
_PREDICATE = re.compile(r"!?U?P[T\d]")
# Descriptors have two words, but for that of a tensor-core instruction, `idesc`.
_UNIFORM = re.compile(r"((?<!i)desc\[)?\bUR(\d+)(\.64)?")

# These may have a uniform register for their first operand, and only read it.
_WITHOUT_RESULT = re.compile(r"U[IF]SETP|UR2UP|BRX|JMX|CALL|RET|NANOSLEEP|WARPSYNC|BAR")


class Kernel(NamedTuple):
    architecture: str
    name: str
    instructions: list[tuple[str, str]]  # opcodes with their operands


def kernels(binary: Path) -> Iterator[Kernel]:
    """Of a cubin. Takes NVIDIA's cuobjdump and nvdisasm from their wheels."""
    wheel = importlib.metadata.distribution("nvidia-cuda-cuobjdump")
    programs = Path(str(wheel.locate_file("nvidia/cu13/bin")))
    listing = subprocess.check_output(
        [programs / "cuobjdump", "--dump-sass", binary],
        env=os.environ | {"NVDISASM_PATH": str(programs)},
        text=True,
    )
    _, *cubins = re.split(r"code for (sm_\w+)", listing)
    for architecture, cubin in zip(cubins[::2], cubins[1::2], strict=True):
        _, *functions = re.split(r"Function : (\w+)", cubin)
        for name, code in zip(functions[::2], functions[1::2], strict=True):
            yield Kernel(architecture, name, _INSTRUCTION.findall(code))


def _result_width(opcode: str) -> int:
    if ".128" in opcode:
        return 4
    return 2 if re.search(r"\.(64|WIDE|[USF]64)\b|^CS2UR", opcode) and "USHF" not in opcode else 1


def faults_of(kernel: Kernel) -> list[str]:
    """Uniform registers that are read but never written, and descriptors that start at odd ones."""
    written: set[int] = set()
    read: dict[int, str] = {}
    faults = set()
    for opcode, text in kernel.instructions:
        operands = [x for x in map(str.strip, text.split(",")) if not _PREDICATE.fullmatch(x)]
        result = operands and re.fullmatch(r"UR(\d+)", operands[0])
        if result and not _WITHOUT_RESULT.match(opcode):
            written.update(range(int(result[1]), int(result[1]) + _result_width(opcode)))
            del operands[0]
        for operand in operands:
            for is_descriptor, number, is_pair in _UNIFORM.findall(operand):
                if is_descriptor and int(number) % 2:
                    faults.add(f"{opcode} has a descriptor at the odd UR{number}")
                # A product with one side in registers reads only the rest of its descriptors.
                if not operand.startswith("gdesc"):
                    for offset in range(2 if is_descriptor or is_pair else 1):
                        read[int(number) + offset] = opcode
    faults |= {f"{read[x]} reads UR{x}, which nothing writes" for x in read.keys() - written}
    return [f"{kernel.architecture} {kernel.name}: {fault}" for fault in sorted(faults)]


if __name__ == "__main__":
    found = [kernel for path in sys.argv[1:] for kernel in kernels(Path(path))]
    faults = [fault for kernel in found for fault in faults_of(kernel)]
    print(f"{len(found)} kernels for", *sorted({kernel.architecture for kernel in found}))
    sys.exit("\n".join(faults) or (None if found else "that is no CUDA binary"))
