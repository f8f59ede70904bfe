"""Common GPUs, in nodes that give each a 400 Gb/s network card. It needs no torch."""

from typing import NamedTuple


class Gpu(NamedTuple):
    """The maker's peak figures, for one direction of a link. Memory is rounded down."""

    memory_gib: float = 0
    tflops: float = 0
    network_gb_per_s: float = 0
    node_gb_per_s: float = 0


GPUS = {
    "h100": Gpu(78, 989, 50, 450),
    "h200": Gpu(139, 989, 50, 450),
    "b200": Gpu(167, 2250, 50, 900),
    "mi300x": Gpu(178, 1307, 50, 448),
}
