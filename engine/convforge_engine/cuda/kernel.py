"""A kernel's source file, with the constants that specialise it, its grid and its arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
    sharing: int = 0  # how many blocks must find registers on one multiprocessor; 0 for no rule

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
    workers: int = 0  # blocks that each leave a part of a channel's moments

    @classmethod
    def specialise(
        cls, name: str, target: Target, block: Block, structs: Structs, loop: str | None = None
    ) -> "Kernel":
        """Each entry becomes a struct of constants, such as `Cells::height`. A list becomes a
        template with a specialisation for each item, such as `Layer<0>`, and `LAYER_COUNT`.
        `loop` is the header with the main loop, for a kernel that has a choice of them."""
        shared: Structs = {
            "Target": {"capability": target.capability},
            "Block": {
                "threads": block.threads,
                "shared_bytes": block.shared_bytes,
                "sharing": block.sharing,
            },
        }
        lines = [_declaration(*named) for named in (shared | structs).items()]
        lines += [f"#include <{file}>\n" for file in (loop, f"{name}.cu") if file]
        return cls(name, block, "\n".join(lines))


class Pointer(NamedTuple):
    """A kernel's argument. graphs.py binds `step`, `batch` and `labels` anew for each step."""

    buffer: str
    offset: int = 0  # bytes


@dataclass(frozen=True)
class Launch:
    label: str
    kernel: Kernel
    arguments: tuple[Pointer | None, ...]

    @classmethod
    def of(cls, label: str, kernel: Kernel, *arguments: str | Pointer | None) -> "Launch":
        pointers = (Pointer(each) if isinstance(each, str) else each for each in arguments)
        return cls(label, kernel, tuple(pointers))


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
