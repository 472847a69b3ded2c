"""A kernel's source file, with the constants that specialise it and the grid it runs on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from convforge_engine.cuda.geometry import divide_up
from convforge_engine.cuda.target import Target

Structs = dict[str, Any]


@dataclass(frozen=True)
class Block:
    threads: int
    count_x: int
    count_y: int = 1
    shared_bytes: int = 0
    reserved_bytes: int = 0  # shared memory to ask for even if it goes unused

    def spread_over(self, target: Target) -> "Block":
        """Reserves enough shared memory that no multiprocessor can take more than its share.

        A kernel that starts early would otherwise pile its blocks on the first ones to come free.
        """
        if not target.overlaps_kernels:
            return self
        share = divide_up(self.count_x * self.count_y, target.multiprocessors)
        return replace(self, reserved_bytes=(target.shared_bytes + 1024) // (share + 1))


@dataclass(frozen=True)
class Kernel:
    name: str  # of its function, and of its file in kernels/
    block: Block
    source: str
    part_bytes: int = 0  # of scratch in device memory, for teams of blocks

    @classmethod
    def specialise(cls, name: str, target: Target, block: Block, structs: Structs) -> "Kernel":
        """Each entry becomes a struct of constants, such as `Cells::height`. A list becomes a
        template with a specialisation for each item, such as `Layer<0>`, and `LAYER_COUNT`."""
        shared: Structs = {
            "Target": {"capability": target.capability},
            "Block": {"threads": block.threads, "shared_bytes": block.shared_bytes},
        }
        lines = [_declaration(*named) for named in (shared | structs).items()]
        return cls(name, block, "\n".join([*lines, f"#include <{name}.cu>\n"]))


def _declaration(name: str, value: Any) -> str:
    if isinstance(value, list):
        items = (
            f"template <> {_declaration(f'{name}<{i}>', each)}" for i, each in enumerate(value)
        )
        count = _declaration(f"{name.upper()}_COUNT", len(value))
        return "\n".join([count, f"template <int> struct {name};", *items])
    if isinstance(value, Mapping):
        return f"struct {name} {{ {' '.join(_declaration(*named) for named in value.items())} }};"
    if isinstance(value, float):
        return f"static constexpr float {name} = {value};"
    return f"static constexpr int {name} = {int(value)};"
