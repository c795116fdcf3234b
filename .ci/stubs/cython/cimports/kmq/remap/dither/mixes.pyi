from kmq.remap.dither.mixes import MixSolver as MixSolver
