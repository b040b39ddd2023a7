"""The outer rules, which merge the ranks' work round by round. `sync` needs none."""

from mpitrain.outer.base import Rule
from mpitrain.outer.carry import Carry
from mpitrain.outer.co2 import CO2
from mpitrain.outer.config import OuterConfig
from mpitrain.outer.diloco import DiLoCo
from mpitrain.outer.eager import Eager
from mpitrain.outer.local import Local
from mpitrain.outer.overlap import Overlap
from mpitrain.outer.slowmo import SlowMo

__all__ = ["RULES", "OuterConfig", "Rule"]

RULES: dict[str, type[Rule]] = {
    "co2-carry": Carry,
    "co2": CO2,
    "local": Local,
    "slowmo": SlowMo,
    "diloco": DiLoCo,
    "overlap": Overlap,
    "eager": Eager,
}
