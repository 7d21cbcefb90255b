"""Read a cubin with the tools that come with Triton."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*(.*?)\s*;")


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str
    is_predicated: bool


@dataclass
class MachineCode:
    instructions: list[Instruction]
    registers: int
    stack_bytes: int
    """For each thread. A Triton kernel has a stack only to spill registers to."""

    @classmethod
    def read(cls, cubin: bytes) -> "MachineCode":
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            listing = _run(triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", file.name)
            usage = _run(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name)
        resources = dict(re.findall(r"(\w+):(\d+)", usage))
        return cls(parse(listing), int(resources["REG"]), int(resources["STACK"]))

    def main_loop(self) -> list[Instruction]:
        """The loop with the most matrix instructions, from a backward branch to its target."""
        loops = []
        for branch in matching(self.instructions, "BRA"):
            target = re.search(r"0x([0-9a-f]+)$", branch.operands)
            if target and int(target[1], 16) < branch.address:
                span = range(int(target[1], 16), branch.address + 1)
                loops.append([each for each in self.instructions if each.address in span])
        return max(loops, key=lambda loop: len(matching(loop, r"\w+MMA")))

    def faults(self) -> dict[str, int]:
        """Counts of what a kernel that is bound by memory should have none of."""
        loop, float_atomic = self.main_loop(), r"(ATOM|RED)\w*\..*F(16|32|64)"
        return {
            "spill_bytes": self.stack_bytes,
            "loop_conversions": len(matching(loop, "I2F")),
            "loop_blocking_loads": len(matching(loop, r"LDG(\.|$)")),
            "float_atomics": len(matching(self.instructions, float_atomic)),
        }


def parse(listing: str) -> list[Instruction]:
    """The instructions in nvdisasm's listing, without those that only pad it."""
    return [
        Instruction(int(address, 16), opcode, operands, bool(guard))
        for address, guard, opcode, operands in _INSTRUCTION.findall(_with_addresses(listing))
        if opcode != "NOP"
    ]


def matching(instructions: list[Instruction], pattern: str) -> list[Instruction]:
    """The instructions whose opcode starts with a match of `pattern`."""
    return [each for each in instructions if re.match(pattern, each.opcode)]


def _with_addresses(listing: str) -> str:
    """Replace each reference to a label by the address of the instruction after that label."""
    labels = dict(re.findall(r"(?ms)^(\.L_\w+):(?=.*?/\*([0-9a-f]{4,})\*/)", listing))
    return re.sub(r"`\((\.L_\w+)\)", lambda use: f"0x{labels.get(use[1], 'ffffff')}", listing)


def _run(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
