"""Reads what nvdisasm prints with `-hex`, and holds the rules that `tools/build-ptx check` has for machine code."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

LINE = re.compile(r"^(\.L_\w+):|/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;\s*/\* 0x\w+ \*/\s*/\* 0x(\w+) \*/", re.MULTILINE)
NO_SCOREBOARD = 7


@dataclass(frozen=True)
class Instruction:
    address: str
    text: str
    # The second 64-bit word, which has the scheduling fields.
    control: int

    @property
    def is_guarded(self) -> bool:
        return self.text.startswith("@")

    @property
    def opcode(self) -> list[str]:
        """The name, then its modifiers."""
        return self.text.split()[self.is_guarded].split(".")

    @property
    def scoreboard(self) -> int:
        """The counter that tells when its result has come."""
        return self.control >> 46 & 7

    def waits_for(self, scoreboard: int) -> bool:
        return scoreboard != NO_SCOREBOARD and bool(self.control >> (52 + scoreboard) & 1)

    def __str__(self) -> str:
        return f"`{self.text}` at {self.address}"


class Kernel:
    def __init__(self, listing: str) -> None:
        self.code: list[Instruction] = []
        self.labels: dict[str, int] = {}
        for label, address, text, control in LINE.findall(listing):
            if label:
                self.labels[label] = len(self.code)
            else:
                self.code.append(Instruction(address, text, int(control, 16)))

    def has(self, *names: str) -> bool:
        return any(instruction.opcode[0] in names for instruction in self.code)

    def successors(self, at: int) -> list[int]:
        instruction = self.code[at]
        name = instruction.opcode[0]
        # The targets of an indirect branch are not listed.
        if name == "BRX":
            return [*self.labels.values(), at + 1]
        jumps = name in ("BRA", "CALL")
        targets = [self.labels[label] for label in re.findall(r"\.L_\w+", instruction.text) if jumps]
        always_leaves = name in ("EXIT", "RET") or re.fullmatch(r"BRA `\S+", instruction.text)
        return targets if always_leaves and not instruction.is_guarded else [*targets, at + 1]

    def before(self, name: str, starts: Iterable[int] = (0,)) -> Iterator[tuple[int, Instruction]]:
        """Whatever can run from `starts` on before an instruction of this name has, and that instruction."""
        pending = list(starts)
        seen = set()
        while pending:
            at = pending.pop()
            if at in seen or at == len(self.code):
                continue
            seen.add(at)
            instruction = self.code[at]
            yield at, instruction
            if instruction.opcode[0] != name or instruction.is_guarded:
                pending += self.successors(at)


def kernels(listing: str) -> dict[str, Kernel]:
    return {section.split(",")[0]: Kernel(section) for section in listing.split(".section\t.text.")[1:]}


def is_streamed(instruction: Instruction) -> bool:
    """A load that passes the L1 cache by: of weights, or of keys and values."""
    return instruction.opcode[0] == "LDG" and "NA" in instruction.opcode


def staging_faults(kernel: Kernel) -> Iterator[str]:
    """A decode kernel stages its activations before its first barrier, while what it streams is on its way."""
    staging = list(kernel.before("BAR"))
    for at, load in staging:
        if not is_streamed(load):
            continue
        for _, later in kernel.before("BAR", [at + 1]):
            if later.waits_for(load.scoreboard):
                yield f"waits for its weights while it stages: {later} waits for {load}"
                return
    if not any(is_streamed(early) or "PF2" in early.opcode for _, early in staging):
        yield "asks for no weights before it has staged"


def dependency_faults(kernel: Kernel) -> Iterator[str]:
    """`griddepcontrol.wait` is ACQBULK. A kernel that ends without it would let the next overtake the one before."""
    for _, early in kernel.before("ACQBULK"):
        name = early.opcode[0]
        is_constant = name == "LDG" and "CONSTANT" in early.opcode
        if name in ("LD", "LDG", "LDGSTS", "ST", "STG", "ATOM", "ATOMG", "RED", "REDG") and not is_constant:
            yield f"touches an activation before the dependency wait: {early}"
            return
        if name == "EXIT":
            yield f"can end without the dependency wait: {early}"
            return
