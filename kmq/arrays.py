"""Type aliases for the numpy arrays in signatures."""

import numpy as np
from numpy.typing import NDArray

UInt8Array = NDArray[np.uint8]
UInt32Array = NDArray[np.uint32]
FloatArray = NDArray[np.floating]
IndexArray = NDArray[np.intp]
