SMOOTH: int
NOISE_FREE: int
NEAR_FLAT: int
IN_LINE: int
CONTRAST_SHIFT: int

def estimate_luma(rgba: int) -> int: ...
def compute_normalized_error(
    d0: float, d1: float, d2: float, d3: float, lightness_scale: float, chroma_scale: float
) -> float: ...
