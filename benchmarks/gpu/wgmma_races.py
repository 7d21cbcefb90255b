"""Find writes to the registers that an unfinished `wgmma` may still read, in sm_90 machine code.

A `wgmma` can take its left operand from registers, and may read them at any time until a wait
covers its group. ptxas before 13.3 gives them to other values before that.
"""

import bisect
import re
from operator import attrgetter

from machine_code import Instruction, MachineCode

_WGMMA = re.compile(r"[BHIQ]GMMA")
_DESTINATION = re.compile(r"(?:P[\dT], )*R(\d+)\b")
_ONLY_READS = re.compile(r"\w+SETP|FCHK|PLOP3|BAR|WARPSYNC|NANOSLEEP")
"""Their first register is a source."""
_FRAGMENT = 4
"""The operand is four registers from a multiple of four, so no wider write straddles two."""

_InFlight = dict[int, int]
"""For each fragment that may still be read, how many groups were committed since its `wgmma`."""


def count_wgmmas(code: MachineCode) -> int:
    return sum(bool(_WGMMA.match(instruction.opcode)) for instruction in code.instructions)


def find(code: MachineCode) -> list[Instruction]:
    """The instructions that overwrite an operand in flight, on any path through the kernel."""
    in_flight = _in_flight_before(code.instructions)
    return [
        instruction
        for index, instruction in enumerate(code.instructions)
        if _written_fragment(instruction) in in_flight.get(index, {})
    ]


def _in_flight_before(instructions: list[Instruction]) -> dict[int, _InFlight]:
    """For the index of each instruction. Where paths meet, the most recent use counts."""
    states: dict[int, _InFlight] = {0: {}}
    pending = [0]
    while pending:
        index = pending.pop()
        after = _step(states[index], instructions[index])
        for successor in _successors(instructions, index):
            merged = dict(states.get(successor, {}))
            for fragment, commits in after.items():
                merged[fragment] = min(commits, merged.get(fragment, commits))
            if merged != states.get(successor):
                states[successor] = merged
                pending.append(successor)
    return states


def _step(in_flight: _InFlight, instruction: Instruction) -> _InFlight:
    operands = instruction.operands.split(", ")
    if _WGMMA.match(instruction.opcode):
        if operands[1].startswith("R"):
            fragment, misalignment = divmod(int(operands[1][1:]), _FRAGMENT)
            if misalignment:
                raise ValueError(f"{instruction} has an operand that is not aligned.")
            in_flight = in_flight | {fragment: 0}
        if operands[-1] == "gsb0" and not instruction.is_predicated:  # It commits the group.
            return {fragment: commits + 1 for fragment, commits in in_flight.items()}
    elif instruction.opcode.startswith("WARPGROUP.DEPBAR") and not instruction.is_predicated:
        unfinished = int(operands[-1], 16)
        return {
            fragment: commits for fragment, commits in in_flight.items() if commits <= unfinished
        }
    return in_flight


def _successors(instructions: list[Instruction], index: int) -> list[int]:
    instruction = instructions[index]
    name = instruction.opcode.partition(".")[0]
    following = [index + 1] if index + 1 < len(instructions) else []
    if name in ("BRX", "BRXU", "JMP", "JMX", "JMXU", "CALL", "RET"):
        raise ValueError(f"Cannot follow {instruction}.")
    if name == "EXIT" and not instruction.is_predicated:
        return []
    if name != "BRA":
        return following
    *conditions, address = instruction.operands.split(", ")
    target = bisect.bisect_left(instructions, int(address, 16), key=attrgetter("address"))
    if instruction.is_predicated or conditions:
        return [*following, target]
    return [target]


def _written_fragment(instruction: Instruction) -> int | None:
    destination = _DESTINATION.match(instruction.operands)
    if destination is None or _ONLY_READS.match(instruction.opcode):
        return None
    return int(destination[1]) // _FRAGMENT
