from kmq.metrics.color_space import LabCache as LabCache
from kmq.metrics.color_space import SrgbConverter as SrgbConverter
from kmq.metrics.color_space import to_lab as to_lab

def composite_channel(rgba: int, c: int, background: float) -> float: ...
