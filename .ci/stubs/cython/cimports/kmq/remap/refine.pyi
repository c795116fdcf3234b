from kmq.remap.refine import RefiningRemapper as RefiningRemapper
