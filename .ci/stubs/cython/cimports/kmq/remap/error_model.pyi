from kmq.remap.error_model import RowRemapper as RowRemapper

PROHIBITIVE_COST: int

def compute_excess_error(remapper: RowRemapper, x: int, entry: int, bias: float) -> float: ...
