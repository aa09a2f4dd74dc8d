"""The policy file's format."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from hoistcheck.analysis.records import Consumer, Placement
from hoistcheck.codegen.schedules import Tile
from hoistcheck.methods.settings import Activations, Widen
from hoistcheck.support.toml_schema import Table
from hoistcheck.support.units import parse_size

VERSION = 1


def _word(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _method(value: Any) -> str:
    """Only a policy that names a method waits for the registry, which loads MLIR."""
    from hoistcheck.methods.registry import METHODS

    names = [Widen.AUTO, *(method.name for method in METHODS)]
    if _word(value) not in names:
        raise ValueError(f"{value!r:.60} is no method. Use one of {', '.join(names)}")
    return str(_word(value))


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


_Size = Annotated[int, BeforeValidator(parse_size)]
_Placement = Annotated[Placement, BeforeValidator(_word)]
_Tile = Annotated[str, BeforeValidator(lambda text: str(Tile.parse(str(text))))]
_Widen = Annotated[str, BeforeValidator(_method)]
_Activations = Annotated[Activations, BeforeValidator(_word)]
_Consumer = Annotated[Consumer, BeforeValidator(_word)]
_Words = Annotated[tuple[str, ...], BeforeValidator(_listed), Field(min_length=1)]
_Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Flag = Annotated[str, Field(pattern=r"^--?[A-Za-z][\w.-]*(=[^\x00]*)?$")]


class RuleTable(Table):
    enabled: StrictBool = True


class SizeTable(RuleTable):
    threshold: _Size | None = None
    max_growth: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None


class BitExtensionTable(RuleTable):
    placement: _Placement | None = None


class DuplicateTable(RuleTable):
    tolerance: _Size | None = None
    min_share: _Rate | None = None


class BudgetTable(RuleTable):
    allowance: _Size | None = None


class RulesTable(Table):
    """In the order in which the rules are asked."""

    budget: BudgetTable | None = None
    size: SizeTable | None = None
    bit_extension: BitExtensionTable | None = None
    duplicate: DuplicateTable | None = None


class CostsTable(Table):
    scratch_ns: _Rate | None = None
    dispatch_ns: _Rate | None = None
    fused_ns: _Rate | None = None
    fused_tile_ns: _Rate | None = None
    fused_row_ns: _Rate | None = None
    fused_scalar_ns: _Rate | None = None
    fused_conv_ns: _Rate | None = None
    packed_ns: _Rate | None = None
    loops_ns: _Rate | None = None
    loops_conv_ns: _Rate | None = None
    dynamic_reuse: Annotated[int, Field(ge=1)] | None = None


class OverrideTable(Table):
    name: _Words = ()
    id: _Words = ()
    type: _Words = ()
    consumer: Annotated[tuple[_Consumer, ...], BeforeValidator(_listed), Field(min_length=1)] = ()
    min_size: _Size | None = None
    max_size: _Size | None = None
    placement: _Placement | None = None
    widen: _Widen | None = None
    tile: _Tile | None = None
    activations: _Activations | None = None

    @model_validator(mode="after")
    def _sets_something(self) -> "OverrideTable":
        if not (self.placement or self.widen or self.tile or self.activations):
            raise ValueError("it sets nothing. Add `placement`, `widen`, `tile` or `activations`")
        if self.widen and self.placement not in (None, Placement.INLINE):
            raise ValueError("only an inline weight is widened in a call. Remove `widen`")
        return self


class PolicyFile(Table):
    version: Literal[1]
    extends: str | None = None
    description: str = ""
    flags: tuple[_Flag, ...] = ()
    widen: _Widen | None = None
    tile: _Tile | None = None
    activations: _Activations | None = None
    scratch_limit: _Size | None = None
    costs: CostsTable = CostsTable()
    rules: RulesTable = RulesTable()
    override: tuple[OverrideTable, ...] = ()
