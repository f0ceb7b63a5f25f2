"""Writes api.md from the docstrings of the names in each `__all__`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import labeldp_jax

PAGE = Path(__file__).with_name("api.md")
# Methods that only the library's own layers need.
INTERNAL = re.compile(
    r"(Dataset\.(with_classes|labelled)|Encoder\.\w+|LabelSums\.exact_sums"
    r"|Manifest\.(describe|decode|unbiased|space|effect|weakness)"
    r"|Manifest\.(is_one_column|row_epsilon|paid)"
    r"|Pretrained\.(saved|under|matching|description|describe|showing|vectors)"
    r"|DpSgdMethod\.(begin|stepper|empty_ledger|event)|(PdSgd|HotPate)Method\.begin"
    r"|Recipe\.(checked|describe)|Result\.space|Member\.step_with_info"
    r"|\w+\.(coupling|decay|lattice|moments|private_renyi_dp)"
    r"|(Dp|Pd)Sgd\.(?!step)\w+|\w+\.(weights|mu|step_key))"
)
OPENING = """\
# API reference

These names are public: what works with them keeps working. Everything else may change, and so
may the arguments `workspace`, `progress` and `team` of the training parts, and the constructors
of what the library returns. `make reference` builds this page from the docstrings.
"""


def _signature(value: Any) -> str:
    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        is_short = default is parameter.empty or len(repr(default)) < 30
        return parameter.replace(
            annotation=parameter.empty, default=default if is_short else ...
        )

    try:
        parameters = inspect.signature(value).parameters
    except ValueError:  # An exception.
        return ""
    private = [p for name, p in parameters.items() if name.startswith("_")]
    is_ours_to_build = any(p.default is p.empty for p in private)
    if is_ours_to_build or "Protocol" in str(getattr(value, "__bases__", "")):
        return ""
    hidden = ("self", "parent", "name") if "parent" in parameters else ("self",)
    kept = [
        bare(p)
        for name, p in parameters.items()
        if name not in hidden and p not in private
    ]
    return str(inspect.Signature(kept)).replace("Ellipsis", "...")


def _paragraph(text: str) -> str:
    first, _, rest = text.partition("\n")
    if first.startswith(">>>"):
        return f"```pycon\n{text}\n```"
    if first in ("Args:", "Attributes:", "Raises:"):
        return re.sub(
            r"^([*\w]+):", r"- `\1`:", textwrap.dedent(rest), flags=re.MULTILINE
        )
    return text


def _described(value: Any) -> str:
    return "\n\n".join(map(_paragraph, inspect.cleandoc(value.__doc__).split("\n\n")))


def _members(value: Any) -> dict[str, Any]:
    """Returns a class's own attributes, and those of any base that it is exported in place of."""
    if not inspect.isclass(value):
        return {}
    bases = [base for base in value.__mro__ if value.__name__.endswith(base.__name__)]
    return {name: member for base in bases[::-1] for name, member in vars(base).items()}


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if not callable(value):
        yield f"`{value!r}`"
        return
    if signature := _signature(value):
        yield f"```text\n{textwrap.fill(name + signature, 96, subsequent_indent='    ')}\n```"
    yield _described(value)
    for attribute, member in _members(value).items():
        function = getattr(member, "fget", getattr(member, "__func__", member))
        is_ours = inspect.isfunction(function) and "labeldp" in function.__module__
        if (
            is_ours
            and function.__doc__
            and attribute[0] != "_"
            and not INTERNAL.fullmatch(f"{name}.{attribute}")
        ):
            call = (
                ""
                if isinstance(member, property)
                else _signature(getattr(value, attribute))
            )
            yield f"**`.{attribute}{call}`** {_described(function)}"


def _section(module: ModuleType) -> Iterator[str]:
    yield f"## {module.__name__}"
    yield module.__doc__.partition("\n")[0]
    values = {
        n: getattr(module, n)
        for n in sorted(module.__all__, key=str.lower)
        if n[0] != "_"
    }
    for name, value in values.items():
        if not inspect.ismodule(value):
            yield from _entry(name, value)
    for value in filter(inspect.ismodule, values.values()):
        yield from _section(value)


def reference() -> str:
    """Returns the page."""
    return OPENING + "\n" + "\n\n".join(_section(labeldp_jax)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
