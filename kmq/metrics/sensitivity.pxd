# The flags of a sensitivity map (source_analysis.py), and the inlined formulas of tolerance.py.

cdef enum:
    SMOOTH = 1  # `band` applies
    NOISE_FREE = 2  # `shade` applies
    NEAR_FLAT = 4  # `dot` applies
    IN_LINE = 8  # `line` applies
    # The higher bits hold the class of the faintest line that the pixel is in or beside, or 0.
    CONTRAST_SHIFT = 4

# Return the approximate luma (0..255), or 256 if it depends on the background.
cdef inline int estimate_luma(unsigned int rgba) noexcept nogil:
    cdef int eighths = 2 * (rgba & 255) + 5 * (rgba >> 8 & 255) + (rgba >> 16 & 255)
    return eighths >> 3 if rgba >> 24 == 255 else 256

# Return the squared error relative to the tolerance, where 1 is the limit. `d0` to `d3` are the
# differences in luma, two chromas and alpha. The scales are inverse squared tolerances.
cdef inline float compute_normalized_error(
    float d0, float d1, float d2, float d3, float lightness_scale, float chroma_scale
) noexcept nogil:
    # An alpha error adds to the luma error over one of the two backgrounds.
    cdef float alpha_weight = 0.8
    cdef float lightness = (d0 if d0 > 0 else -d0) + alpha_weight * (d3 if d3 > 0 else -d3)
    return lightness_scale * lightness * lightness + chroma_scale * (d1 * d1 + d2 * d2)
