from kmq.metrics.blocks import BlockMap as BlockMap
from kmq.metrics.blocks import PixelReader as PixelReader

STALE: int
DIFFERS: int
HAS_ALPHA: int
HAS_EDGE: int

def mirror_index(index: int, size: int) -> int: ...
