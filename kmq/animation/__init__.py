"""Animation encoding, one frame at a time, with the still image quantizer."""
