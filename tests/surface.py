"""Lists what programs can rely on. At a release, write its output to released.json."""

import argparse
import dataclasses
import inspect
import json

import build_api

import labeldp_jax as ldp
from labeldp_jax.cli import parser


def _arguments(value):
    """Returns the names in order, those without a default marked by "!"."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []
    if any(p.name.startswith("_") and p.default is p.empty for p in parameters):
        return []  # Only the library builds these.
    marks = {"KEYWORD_ONLY": "=", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    return [
        marks.get(p.kind.name, "")
        + p.name
        + "!" * (p.default is p.empty and not p.kind.name.startswith("VAR"))
        for p in parameters
        if not p.name.startswith("_")
    ]


def names(module=ldp):
    """Returns each public name and method with its arguments."""
    found = {}
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            found |= names(value)
            continue
        found[path] = _arguments(value)
        if not inspect.isclass(value):
            continue
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        found |= {f"{path}.{f.name}": [] for f in fields if f.name[0] != "_"}
        for attribute, member in inspect.getmembers(value):
            owner = getattr(getattr(member, "fget", member), "__module__", None) or ""
            is_ours = owner.startswith("labeldp") and attribute[0] != "_"
            if is_ours and not build_api.INTERNAL.fullmatch(f"{name}.{attribute}"):
                found[f"{path}.{attribute}"] = _arguments(member)
    return found


def flags(command=None):
    """Returns each command with its flags."""
    command = command or parser._parser()
    found = {command.prog: sorted(command._option_string_actions)}
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand in action.choices.values():
                found |= flags(subcommand)
    return found


if __name__ == "__main__":
    lines = [
        f"{json.dumps(name)}: {json.dumps(' '.join(parts))}"
        for name, parts in sorted((names() | flags()).items())
    ]
    print("{", ",\n".join(lines), "}", sep="\n")
