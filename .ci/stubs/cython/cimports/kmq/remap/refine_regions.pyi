from kmq.remap.refine_regions import RegionRemapper as RegionRemapper
