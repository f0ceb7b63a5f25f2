"""Validation of stored JSON, which may have been edited, before anything relies on it."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

Check = Callable[[Any], bool]


def _of(*types: type) -> Check:
    return lambda value: type(value) in types


def _optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _number_up_to(high: float) -> Check:
    return lambda value: type(value) in (int, float) and 0 <= value <= high


def _list(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _dict(check: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _record(required: Mapping[str, Check], **optional: Check) -> Check:
    """Returns a check of a dict that has the `required` fields, and may have the `optional`."""
    checks = {**required, **optional}
    return lambda value: (
        isinstance(value, dict)
        and required.keys() <= value.keys()
        and all(check(value[name]) for name, check in checks.items() if name in value)
    )


_TEXT = _of(str)
_AMOUNT = _number_up_to(sys.float_info.max)
_COST = {"epsilon": _AMOUNT, "delta": _number_up_to(1)}
_CHARGE = _record(
    _COST,
    mu=_optional(_AMOUNT),
    secret_noise=_optional(_of(bool)),
    group=_optional(_TEXT),
    people=_optional(_dict(_optional(_TEXT))),
    drawn=_dict(_TEXT),
    rows=_of(int),
    label=_optional(_TEXT),
    unprotected=_list(_TEXT),
    exports=_list(_TEXT),
    views=_list(_list(_TEXT)),
    ids=_record({"column": _TEXT, "rows": _of(int), "views": _list(_list(_TEXT))}),
)
_FIELDS: dict[str, dict[str, Check]] = {
    "run": {
        "identity": _record({}, releases=_list(_TEXT), revision=_optional(_TEXT)),
        "drawn": _list(_TEXT),
    },
    "ledger": {
        "protects": _TEXT,
        "neighbours": _TEXT,
        "budget": _record(_COST),
        "composition": lambda value: value in (None, "sum", "gaussian"),
        "releases": _dict(_CHARGE),
    },
    "comparison": {
        "runs": _dict(
            _record({"name": _TEXT, "epsilon": _AMOUNT, "guarantee": _of(dict)})
        )
    },
    "manifest": {"classes": _list(_of(str, int, float, bool))},
}


def first_wrong(kind: str, document: Mapping[str, object]) -> str | None:
    """Returns the name of a field that is missing or cannot be what was written."""
    checks = _FIELDS.get(kind, {})
    wrong = (name for name, check in checks.items() if not check(document.get(name)))
    return next(wrong, None)
