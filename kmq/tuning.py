"""Parameters that trade fidelity against size and time. benchmarks/tune.py finds most of them."""

from typing import NamedTuple

from kmq.arrays import FloatArray
from kmq.color import PERCEPTUAL_AXES, RGB_AXES
from kmq.image import Palette

MIN_LAMBDA = 0.02  # for a palette with zero error
# Below this many pixels a side, SSIMULACRA2 has too few scales for its table of weights. Its blue
# plane then gets the weights of luma, so a search that favours the blue axis needs fewer bytes.
SMALL_SIDE = 128
SMALL_IMAGE_AXES = PERCEPTUAL_AXES * [1, 1, 2, 1]


class TuningParams(NamedTuple):
    """Defaults suit a photo in a search. Costs are in bits, and colours in 8-bit levels."""

    axes: FloatArray = PERCEPTUAL_AXES
    is_perceptual: bool = True  # enables pinned flat colours, locked flat runs and refitting

    # The palette
    luma_weight: float = 1.8  # weight of a squared luma error, relative to chroma
    smooth_extra_weight: float = 12  # for pixels in smooth areas, where banding shows
    smooth_contrast: float = 8  # the local contrast at which that extra weight is halved
    flat_weight: float = 1
    weight_power: float = 0.7  # below 1, favours rare colours
    gray_offset: float = 10  # keeps grey and chromatic colours in separate clusters

    # Salient colours: one gets an entry if its hue error exceeds the first three thresholds
    salient_min_error: float = 5
    salient_error_factor: float = 8  # times the image's mean squared hue error
    salient_chroma_fraction: float = 0.25  # of the colour's chroma
    salient_max_fraction: float = 0.13  # of the palette
    colorful_hue_error: float = 1e9  # above this mean squared hue error, they get one entry

    # Lambda (squared error per bit), in units of the palette's typical error
    min_lambda_factor: float = 0.06  # in a search; below it, the palette's error hides any gain
    lambda_factor: float = 0.4  # when only the colour count is given, at 64 colours
    kmq_lambda_factor: float = 1.1  # .kmq reaches equal quality at a higher lambda
    lambda_exponent: float = 0  # lambda grows with the colour count to this power
    bits_per_doubling: float = 0.005  # cost per non-repeated pixel of doubling the colour count

    # Error weights. Smoothness ranges from 0 to 1.
    smooth_neighbor_weight: float = 0.2  # weight of each neighbouring block in smoothness
    masking: float = 0.35  # every error is weighted by smoothness to this power
    smooth_weight: float = 0.55  # extra weight of the local mean luma, in smooth areas
    fine_weight: float = 0.5  # extra weight of each pixel's luma, in areas without detail
    gray_weight: float = 4  # weight of a chroma error in grey areas
    repeat_power: float = 0  # applied to how often the pixel's neighbourhood recurs

    # Preserving the local mean
    error_correlation_weight: float = 1  # cost of an error with the sign of those to the left
    luma_feedback: float = 0.6  # fraction of the error from above that a pixel compensates
    chroma_feedback: float = 0.55
    texture_chroma_factor: float = 0.3  # in texture, which does not mask chroma errors
    luma_error_decay: float = 0.7  # fraction of that error which a pixel propagates, down and right
    chroma_error_decay: float = 0.45
    dither_boost: float = 2  # extra feedback at the minimum lambda
    min_flat_run: int = 32  # equal pixels that form a flat area
    min_bounded_run: int = 5  # the same, between two edges

    # Nearest-entry lookup
    cache_cell_size: float = 0.6  # in units of the imperceptible error
    cache_error_bits: float = 0.2  # imperceptible error, in bits at the current lambda
    rarity_penalty: float = 0.5  # fraction of an entry's rarity added to its cost
    max_rarity: float = 6  # so that a small feature still gets its entry

    # The deflate search
    max_match_error: float = 20  # error growth at which a hash chain match is abandoned
    hash_step: float = 3.5  # colour quantisation step for hashing

    # The greedy search
    run_saving: float = 1.3  # saved by each pixel of a run, and the most a run may exceed that by

    # The context search
    neighbor_weight: float = 0.6  # weight of each of two neighbours in the cost of a new entry
    new_entry_cost: float = 0.7  # of an entry that no neighbour has, charged for later rows
    lookahead_weight: float = 0.8  # of the error that the pixel below would have with this entry
    max_lookahead_cost: float = 3  # cap on that term, beyond which the pixel below changes entry
    context_hit_cost: float = 0.3  # of the entry last used in the same context
    context_miss_cost: float = 2  # of any other entry

    def get_lambda(self, palette: Palette) -> float:
        """Return the lambda for `palette` when only the colour count is given."""
        growth: float = (len(palette.colors) / 64) ** self.lambda_exponent
        return MIN_LAMBDA + self.lambda_factor * growth * palette.typical_error


PHOTO = TuningParams()
GRAPHIC = TuningParams(
    luma_weight=1.1,
    smooth_extra_weight=6,
    smooth_contrast=22,
    flat_weight=2,
    weight_power=0.82,
    salient_error_factor=0.5,
    salient_max_fraction=0.25,
    min_lambda_factor=0.2,
    bits_per_doubling=0.35,
    masking=0.08,
    smooth_weight=0.2,
    fine_weight=5,
    repeat_power=0.4,
    error_correlation_weight=0.2,
    luma_feedback=0.8,
    rarity_penalty=1,
    new_entry_cost=0,
    context_miss_cost=1.2,
    neighbor_weight=0.5,
)

# With a fixed colour count, palette error dominates, and dither would trade much noise for score.
PHOTO_BY_COLORS = PHOTO._replace(
    luma_weight=1.3,
    colorful_hue_error=8,
    smooth_extra_weight=14,
    weight_power=0.8,
    masking=0.043,
    smooth_weight=0.62,
    fine_weight=0.2,
    chroma_feedback=0.3,
    luma_error_decay=0.6,
    error_correlation_weight=1.6,
    kmq_lambda_factor=1.4,
    lookahead_weight=0.4,
    lambda_factor=0.25,
    lambda_exponent=-0.24,
    dither_boost=0,
)
GRAPHIC_BY_COLORS = GRAPHIC._replace(
    luma_weight=1.2,
    smooth_extra_weight=1.7,
    luma_feedback=1.2,
    chroma_feedback=0.52,
    repeat_power=0.2,
    lambda_factor=0.72,
    lambda_exponent=0.15,
    kmq_lambda_factor=1.9,
    error_correlation_weight=1,
    flat_weight=4,
    weight_power=0.95,
    salient_max_fraction=0.19,
    masking=0.1,
    smooth_weight=0.5,
    fine_weight=1.5,
    dither_boost=0,
)

CLASSIC = TuningParams(
    axes=RGB_AXES,
    is_perceptual=False,
    luma_weight=1,
    smooth_extra_weight=0,
    weight_power=1,
    gray_offset=0,
    salient_max_fraction=0,
    gray_weight=1,
    luma_feedback=0,
    chroma_feedback=0,
    cache_cell_size=0,
    rarity_penalty=0,
)


class EffortParams(NamedTuple):
    min_samples: int  # non-repeated pixels that the histogram samples
    bins: int  # histogram bins (fewer for a tiny image), plus `bins_per_color` per colour
    bins_per_color: int
    max_iterations: int  # of Lloyd's algorithm
    tolerance: float
    swaps: int
    passes: int = 1  # remapping passes, each with the palette that the previous one refitted
    greedy: bool = False  # photos only; in graphics the full searches skip most pixels anyway
    near_match_rows: int = 4  # height of deflate's near-match window
    max_chain_length: int = 3  # 0 disables the hash chain
    beam_width: int = 3  # of the LZW and context searches; the latter caps it at `MAX_BEAM`
    extra_candidates: int = 0  # up to 3
    lzw_alternatives: int = 10  # entries that the LZW search tries for a new string
    refine_count: int = 1  # refinements per row: 0, or a power of two up to 8
    min_saving: float = 0.04  # the expected fraction of the bytes that repays another candidate


EFFORTS = {
    "fast": EffortParams(
        30_000, 800, 8, 2, 0.02, 1,
        greedy=True, near_match_rows=1, max_chain_length=1, beam_width=2, refine_count=0,
        lzw_alternatives=4, min_saving=0.15,
    ),
    "normal": EffortParams(80_000, 1600, 24, 3, 0.015, 2),
    "max": EffortParams(
        400_000, 4000, 30, 15, 0.002, 4,
        passes=2, near_match_rows=8, max_chain_length=40, beam_width=16,
        extra_candidates=3, lzw_alternatives=16, refine_count=4,
        min_saving=0.015,
    ),
}  # fmt: skip

CLASSIC_EFFORTS = {
    "fast": EFFORTS["normal"],
    "normal": EffortParams(400_000, 12_000, 48, 40, 0.0005, 4),
    "max": EffortParams(4_000_000, 50_000, 48, 100, 0.0001, 10),
}


def choose_params(
    method: str, effort: str, is_photo: bool, kernel: str | None, is_search: bool = True
) -> tuple[TuningParams, EffortParams]:
    """Return the parameters for a remapping `kernel`. `is_search` is False for a fixed count."""
    if method == "classic":
        return CLASSIC, CLASSIC_EFFORTS[effort]
    tuning = ((PHOTO, GRAPHIC) if is_search else (PHOTO_BY_COLORS, GRAPHIC_BY_COLORS))[not is_photo]
    if kernel == "context":
        tuning = tuning._replace(lambda_factor=tuning.lambda_factor * tuning.kmq_lambda_factor)
    if effort == "max":
        if is_photo and is_search:
            tuning = tuning._replace(error_correlation_weight=0.6)
        elif is_photo and kernel == "deflate":  # long matches of long runs would cause hatching
            tuning = tuning._replace(error_correlation_weight=3)
    elif effort == "fast" and is_photo:  # the greedy search skips rarity penalties for speed
        tuning = tuning._replace(
            rarity_penalty=0,
            luma_feedback=1,
            lambda_factor=0.7 * tuning.lambda_factor,
        )
    return tuning, _choose_effort(effort, is_photo, kernel, is_search)


def _choose_effort(name: str, is_photo: bool, kernel: str | None, is_search: bool) -> EffortParams:
    """Return the effort preset `name`, adjusted for the image type and the `kernel`."""
    effort = EFFORTS[name]
    if not is_photo:
        effort = effort._replace(greedy=False)
    elif name != "max":  # distant matches are rare in a photo
        effort = effort._replace(max_chain_length=0)
    if not is_photo and kernel == "lzw":
        # A wider search fills the dictionary with near-duplicates of a glyph.
        effort = effort._replace(beam_width=3, lzw_alternatives=4)
    if name == "normal" and not is_photo and kernel == "deflate":  # hash matches suffice
        effort = effort._replace(near_match_rows=1)
    if name == "normal" and not is_search:  # a fixed colour count favours speed
        effort = effort._replace(near_match_rows=min(3, effort.near_match_rows), lzw_alternatives=4)
    if not is_search:  # refinement would merge the dither, which the score needs
        return effort._replace(refine_count=0)
    if name == "normal" and is_photo and kernel == "context":
        return effort._replace(refine_count=2)
    return effort
