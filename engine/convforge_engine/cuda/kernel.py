"""A kernel's source file, with the constants that specialise it and the grid it runs on."""

from collections.abc import Mapping
from dataclasses import dataclass

from convforge_engine.cuda.geometry import Count
from convforge_engine.cuda.target import Target


@dataclass(frozen=True)
class Order:
    """See kernels/ordering.cuh."""

    beside: bool = False
    releases_early: bool = False
    weights_ready: bool = True  # false straight after the update


@dataclass(frozen=True)
class Block:
    threads: int
    count_x: int
    count_y: int = 1
    shared_bytes: int = 0


@dataclass(frozen=True)
class Kernel:
    name: str  # of its function, and of its file in kernels/
    block: Block
    source: str

    @classmethod
    def specialise(
        cls, name: str, target: Target, order: Order, block: Block, **structs: Mapping[str, Count]
    ) -> "Kernel":
        """Each keyword becomes a struct of constants, such as `Cells::height`."""
        shared = {
            "Target": {"capability": target.capability},
            "Order": vars(order),
            "Block": {"threads": block.threads, "shared_bytes": block.shared_bytes},
        }
        lines = [_struct(*named) for named in (shared | structs).items()]
        return cls(name, block, "\n".join([*lines, f"#include <{name}.cu>\n"]))


def _struct(name: str, constants: Mapping[str, Count]) -> str:
    members = (
        f"float {key} = {value}" if isinstance(value, float) else f"int {key} = {int(value)}"
        for key, value in constants.items()
    )
    return f"struct {name} {{{''.join(f' static constexpr {member};' for member in members)} }};"
