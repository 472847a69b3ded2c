"""The facts about a GPU that decide how kernels are tiled and compiled."""

from dataclasses import dataclass, replace

TURING_SHARED_BYTES = 64 * 1024


@dataclass(frozen=True)
class Target:
    architecture: str  # for the compiler, such as "sm_90a"
    capability: int  # the instructions that kernels may use, such as 90
    multiprocessors: int
    shared_bytes: int  # the most that one block may have

    @property
    def overlaps_kernels(self) -> bool:
        return self.capability >= 90

    @property
    def has_warpgroups(self) -> bool:
        return self.capability == 90

    def oldest_path(self) -> "Target":
        """The same GPU, held to the instructions and shared memory of sm_75."""
        return replace(self, capability=75, shared_bytes=TURING_SHARED_BYTES)
