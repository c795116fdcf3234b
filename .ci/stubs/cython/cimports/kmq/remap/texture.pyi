from kmq.remap.texture import hash_neighborhoods as hash_neighborhoods
