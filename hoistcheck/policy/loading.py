"""Reads a policy, with those that it extends."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from hoistcheck.methods.settings import Activations
from hoistcheck.policy.model import BUILT_IN, Override, Policy
from hoistcheck.policy.rules import BitExtension, Budget, Duplicate, Rule, Size
from hoistcheck.policy.schema import VERSION, PolicyFile, RulesTable
from hoistcheck.support.errors import InputError
from hoistcheck.support.toml_schema import read_table, suggest, validate_table
from hoistcheck.toolchain.flags import Flags

_RULES: dict[str, Any] = {
    "budget": Budget,
    "size": Size,
    "bit_extension": BitExtension,
    "duplicate": Duplicate,
}
_LONGEST_CHAIN = 32


def load_policy(policy: "str | os.PathLike[str] | Policy") -> Policy:
    """Returns a built-in policy by its name, or the policy in a TOML file."""
    if isinstance(policy, Policy):
        return policy
    built_in = _built_in_name(policy) if isinstance(policy, str) else None
    return replace(_load(_find(policy, Path(), ""), ()), name=built_in or os.fspath(policy))


def policy_from_table(table: dict[str, Any], name: str, folder: Path = Path()) -> Policy:
    """Returns the policy that a file in `folder` with this content would hold."""
    return _apply(validate_table(table, name, PolicyFile, VERSION), name, folder, ())


def _built_in_name(text: str) -> str | None:
    name = text.strip().lower().replace("_", "-")
    return name if name in BUILT_IN else None


def _find(policy: "str | os.PathLike[str]", folder: Path, context: str) -> Path:
    if isinstance(policy, str) and (name := _built_in_name(policy)):
        package = Path(__file__).parents[1]
        # A wheel has the policies inside the package, and a checkout has them beside it.
        home = package if (package / "policies").is_dir() else package.parent
        return home / "policies" / f"{name}.toml"
    path = folder / policy
    if not os.path.lexists(path):
        hint = suggest(os.fspath(policy), [*BUILT_IN]) or f" Those are {', '.join(BUILT_IN)}."
        raise InputError(f"{context}{path} is neither a file nor a built-in policy.{hint}")
    return path


def _load(path: Path, children: tuple[Path, ...]) -> Policy:
    if path.resolve() in children or len(children) > _LONGEST_CHAIN:
        raise InputError(
            f"{path} extends itself, or more than {_LONGEST_CHAIN} policies. Change its `extends`."
        )
    file = read_table(path, "policy", PolicyFile, VERSION)
    return _apply(file, str(path), path.parent, (*children, path.resolve()))


def _apply(file: PolicyFile, name: str, folder: Path, children: tuple[Path, ...]) -> Policy:
    base = Policy(name=name)
    if file.extends is not None:
        base = _load(_find(file.extends, folder, f"{name}: extends: "), children)
    overrides = tuple(
        Override(**dict(table), origin=f"{name}: override {number}")
        for number, table in enumerate(file.override, 1)
    )
    policy = Policy(
        name=name,
        description=file.description,
        overrides=overrides + base.overrides,
        rules=_merge_rules(base.rules, file.rules, name),
        widen=file.widen or base.widen,
        tile=file.tile or base.tile,
        activations=file.activations or base.activations,
        scratch_limit=base.scratch_limit if file.scratch_limit is None else file.scratch_limit,
        costs=replace(base.costs, **file.costs.model_dump(exclude_none=True)),
        flags=Flags(base.flags).plus(*file.flags).words,
    )
    if policy.is_stock and (file.widen or file.activations == Activations.INT8):
        key = "widen" if file.widen else "activations"
        raise InputError(
            f"{name} sets `{key}`, but has no rule or override that keeps a weight inline. "
            'Add `extends = "compact"`.'
        )
    return policy


def _merge_rules(base: tuple[Rule, ...], tables: RulesTable, name: str) -> tuple[Rule, ...]:
    inherited: dict[type, Any] = {type(rule): rule for rule in base}
    rules = []
    for key, table in tables:
        kind = _RULES[key]
        rule = inherited.get(kind)
        if table and table.enabled:
            options = table.model_dump(exclude_none=True, exclude={"enabled"})
            if kind is Budget and not rule and not options:
                raise InputError(f'{name}: rules.budget needs a size, as in `allowance = "4 MB"`.')
            rules.append(replace(rule, **options) if rule else kind(**options))
        elif rule and not table:
            rules.append(rule)
    return tuple(rules)
