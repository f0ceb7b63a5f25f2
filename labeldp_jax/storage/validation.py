"""Checks the fields of a JSON file that may have been edited, before anything relies on them."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

Check = Callable[[Any], bool]


def _of(*types: type) -> Check:
    return lambda value: type(value) in types


def _optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= sys.float_info.max


def _chance(value: Any) -> bool:
    return _amount(value) and value <= 1


def _list(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _named(check: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _record(required: Mapping[str, Check], **others: Check) -> Check:
    """The fields in `others` may be absent."""
    checks = {**required, **others}
    return lambda value: (
        isinstance(value, dict)
        and required.keys() <= value.keys()
        and all(check(value[name]) for name, check in checks.items() if name in value)
    )


_TEXT = _of(str)
_COST = {"epsilon": _amount, "delta": _chance}
_CHARGE = _record(
    _COST,
    mu=_optional(_amount),
    secret_noise=_optional(_of(bool)),
    group=_optional(_TEXT),
    people=_optional(_named(_optional(_TEXT))),
    drawn=_named(_TEXT),
    rows=_of(int),
    label=_optional(_TEXT),
    unprotected=_list(_TEXT),
    exports=_list(_TEXT),
    views=_list(_list(_TEXT)),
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
        "releases": _named(_CHARGE),
    },
    "manifest": {"classes": _list(_of(str, int, float, bool))},
}


def first_wrong(kind: str, document: Mapping[str, Any]) -> str | None:
    """Returns the name of a field that is missing or cannot be what was written."""
    checks = _FIELDS.get(kind, {})
    wrong = (name for name, check in checks.items() if not check(document.get(name)))
    return next(wrong, None)
