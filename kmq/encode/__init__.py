"""Still image encoding: quantization, and the searches for a target quality or size."""
