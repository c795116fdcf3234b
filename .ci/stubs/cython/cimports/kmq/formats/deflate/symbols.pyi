from kmq.formats.deflate.symbols import SymbolModel as SymbolModel

COST_SCALE: int
END_OF_BLOCK: int
LENGTH_BASE: int
DISTANCE_BASE: int
SYMBOL_COUNT: int
MAX_MATCH: int
WINDOW_SIZE: int
