"""The `[outer]` table, which is also the keywords of `Rounds`."""

import math
from collections import ChainMap
from typing import Annotated, Any, Literal, Self

import pydantic

from mpitrain.comm.wire import WIRES, Wire
from mpitrain.ops import Array
from mpitrain.outer.base import USUAL_PERIOD, Rule, Sync
from mpitrain.outer.carry import Carry
from mpitrain.outer.co2 import CO2
from mpitrain.outer.diloco import DiLoCo
from mpitrain.outer.eager import Eager
from mpitrain.outer.local import Local
from mpitrain.outer.overlap import Overlap
from mpitrain.outer.slowmo import SlowMo
from mpitrain.util.config import DERIVED, Count, Decay, Fraction, KeyProblem, Positive
from mpitrain.util.parts import PartsTable
from mpitrain.util.stored_keys import Earlier

RULES: dict[str, type[Rule]] = {
    "co2-carry": Carry,
    "co2": CO2,
    "local": Local,
    "slowmo": SlowMo,
    "diloco": DiLoCo,
    "overlap": Overlap,
    "eager": Eager,
}
_KINDS = ChainMap[Any, Any]({"sync": Sync}, RULES)
LastWire = Literal["float32", "bfloat16", "int8", "int4", "int2"]
# By default a fragment has about this many steps to arrive in, which hides ordinary latency.
USUAL_DELAY = 3
MOST_FRAGMENTS = 12


def usual_fragments(period: int, delay: int | None = None) -> int:
    return min(period // delay if delay else math.ceil(period / USUAL_DELAY), MOST_FRAGMENTS)


def _exact_last_merge(tables: dict[str, Any]) -> str | None:
    outer = tables.get("outer", {})
    return None if outer.get("kind") == "sync" or outer.get("period") == "auto" else "float32"


def _steady_rate(tables: dict[str, Any]) -> float | None:
    return 0.0 if tables.get("outer", {}).get("kind") == "co2-carry" else None


class OuterConfig(PartsTable):
    _name = "outer"
    _choices = {"kind": (Rule, _KINDS), "wire": (Wire, WIRES)}  # noqa: RUF012

    kind: str | type = "co2-carry"
    """`co2-carry`, `co2`, `sync`, `local`, `slowmo`, `diloco`, `overlap`, `eager` or `file.py:Class`."""  # noqa: E501
    period: Count | Literal["auto"] = USUAL_PERIOD
    """Steps in a round. `auto` fits it to the link, with the delay, fragments and wire."""
    delay: Count = DERIVED
    """Steps until a mean lands: `period` / `fragments`, rounded up."""
    fragments: Count = DERIVED
    """Parts of the model that take the link in turns: `period` / 3 or / `delay`, at most 12."""
    lr: Positive = DERIVED
    """The outer step's rate. Each rule has its own default."""
    lr_growth: Annotated[Fraction, Earlier(_steady_rate)] = DERIVED
    """From 4 to 16 islands, `co2-carry`'s rate grows as this power: 0, or 0.33 for a job's Muon."""
    momentum: Decay = DERIVED
    """The outer step's momentum. Each rule has its own default."""
    penalty: Literal["global", "element", "none"] = DERIVED
    """How the CO2 rules measure a mean's staleness: `global`."""
    clip: Positive | Literal[False] = DERIVED
    """The CO2 rules' limit on each coordinate of the momentum: 1; `false` for none."""
    pull: Fraction = DERIVED
    """How far `co2-carry` moves a rank to the mean: 1 − `delay` / (2 `period`)."""
    wire: str | type = DERIVED
    """`float32` (the default), `bfloat16`, the quantised `int8`, `int4`, `int2`, or `file.py:Class`."""  # noqa: E501
    last_wire: Annotated[LastWire, Earlier(_exact_last_merge)] = DERIVED
    """For the merge that ends training: as `wire`, but `int4` for `int2` and `int8` for your own."""  # noqa: E501
    island: Count | Literal["node"] = 1
    """Ranks that average their gradients at every step, and act as one in a round."""
    speeds: list[Annotated[float, pydantic.Field(gt=0, le=1)]] | Literal["auto"] | None = None
    """Each rank's share of the steps, so that slow ones skip some. `auto` measures them."""

    @pydantic.model_validator(mode="after")
    def _check_and_fill(self) -> Self:
        rule = self._take_keys_of("kind")
        if self.period != "auto":
            self._default(wire="float32")
        if self.wire is not None and (wire := self._take_keys_of("wire")) and self.has_rounds:
            self._default(last_wire=wire.last)
        if self.speeds and not self.has_rounds:
            raise KeyProblem(
                "speeds", "needs a rule with rounds: under sync all ranks take each step"
            )
        if rule:
            self._fit_timing(rule)
        self._complete()
        return self

    def _fit_timing(self, rule: type[Rule]) -> None:
        if self.fragments not in (None, 1) and not rule.in_fragments:
            able = ", ".join(name for name, each in RULES.items() if each.in_fragments)
            problem = f"can be more than 1 only under {able}, or a rule with in_fragments = True"
            raise KeyProblem("fragments", problem)
        if self.period == "auto":
            if self.delay:
                raise KeyProblem("delay", 'is chosen along with period = "auto": leave it out')
            return
        for key in ("delay", "fragments"):
            if (value := getattr(self, key) or 1) > self.period:
                raise KeyProblem(key, f"({value}) cannot exceed outer.period ({self.period})")
        if not (rule.blocks or rule.any_delay or self.delay in (None, self.period)):
            raise KeyProblem("delay", f"must equal outer.period under {self.label('kind')}")
        if rule.in_fragments:
            usual = usual_fragments(self.period, self.delay)
            self._default(fragments=usual if rule.any_delay else 1)
        if rule.any_delay:
            # Fragments take the link in turns, so each needs it for only its share of a round.
            self._default(delay=math.ceil(self.period / (self.fragments or 1)))
        if self.kind not in _KINDS:  # so that a stored table tells, without the rule's code
            self.__dict__["delay"] = None if rule.blocks else self.delay or self.period

    @property
    def rule(self) -> type[Rule]:
        return self._class("kind")

    @property
    def has_rounds(self) -> bool:
        """False if the ranks average their gradients instead."""
        return _KINDS.get(self.kind) is not Sync

    @property
    def undecided(self) -> bool:
        """Whether any key is still `auto`."""
        return "auto" in (self.period, self.speeds)

    @property
    def steps(self) -> int:
        """The period, once it is a number."""
        assert self.period != "auto"
        return self.period

    @property
    def lands_after(self) -> int:
        """How many steps a transfer has to arrive in: none if the ranks wait for it."""
        if self.kind not in _KINDS:
            return self.delay or 0
        return 0 if self.rule.blocks else self.delay or self.steps

    @property
    def limit(self) -> float:
        return self.clip or math.inf

    def with_usual_growth(self, growth: float) -> Self:
        """This table, with the inner optimizer's `lr_growth` unless it has a rate of its own."""
        if self.lr_growth != 0 or self.model_fields_set & {"lr", "lr_growth"}:
            return self
        vars(table := self.model_copy()).update(lr_growth=growth)
        return table

    def changed(self, **keys: Any) -> Self:
        return super().changed(**keys).with_usual_growth(self.lr_growth or 0.0)

    def with_period(self) -> Self:
        """This table, with a usual period in the place of `auto`."""
        usual = max(USUAL_PERIOD, self.fragments or 1)
        return self.changed(period=usual) if self.period == "auto" else self

    def build_rule(self, x: Array, islands: int = 1) -> Rule:
        return self._make("kind", x, self, islands)

    def build_wire(self) -> Wire:
        return self._make("wire", self)

    def rounds_values(self, islands: int) -> bool:
        """Whether a mean among so many islands is inexact."""
        return islands > 1 and not self._class("wire").exact

    def keeps_rounds_of(self, before: "OuterConfig") -> bool:
        """Whether the state of rounds under `before` means the same under this table."""

        def shape(table: OuterConfig) -> Any:
            timing = (table.period, table.lands_after, table.fragments or 1)
            return table.has_rounds and (table.label("kind"), *timing)

        return shape(self) == shape(before)
