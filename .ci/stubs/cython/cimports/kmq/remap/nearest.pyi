from kmq.remap.nearest import NearestEntryFinder as NearestEntryFinder

MUST_BE_OPAQUE: int
PENALIZE_CHROMA: int
RANK_SHIFT: int
MAX_RANK: int
RUN_RANK_BONUS: int
RANK_WITHOUT_RARITY: int
