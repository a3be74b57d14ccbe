"""What the planner assumes about the GPUs and the links between them. It imports no torch, so help is instant."""

import math
from dataclasses import asdict, dataclass
from typing import NamedTuple

from mpt.errors import require


class Link(NamedTuple):
    """What a group of ranks communicates over."""

    bytes_per_second: float
    latency: float
    """The seconds that a collective takes however small it is."""


@dataclass(frozen=True)
class Speeds:
    """Each field is an option of `mpt plan`. The first two were measured on an H100, and the others are assumed."""

    tflops: float = 790
    memory_gbs: float = 3000
    node_gbs: float = 300
    network_gbs: float = 40
    host_gbs: float = 25
    node_latency_us: float = 10
    network_latency_us: float = 25

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            require(0 < value < math.inf, f"--{name.replace('_', '-')} must be above 0 and finite, not {value}.")

    @property
    def flops(self) -> float:
        return self.tflops * 1e12

    @property
    def memory(self) -> float:
        """Bytes per second within a GPU."""
        return self.memory_gbs * 1e9

    @property
    def host(self) -> float:
        """Bytes per second between a GPU and the host's memory."""
        return self.host_gbs * 1e9

    def link(self, nodes: int, network_cards: float = 1) -> Link:
        """For a group on so many nodes, whose traffic leaves each of them through so many GPUs' network cards."""
        if nodes == 1:
            return Link(self.node_gbs * 1e9, self.node_latency_us * 1e-6)
        gbs = min(self.node_gbs, network_cards * self.network_gbs)
        return Link(gbs * 1e9, math.log2(nodes) * self.network_latency_us * 1e-6)

    def options(self) -> str:
        return " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in asdict(self).items())
