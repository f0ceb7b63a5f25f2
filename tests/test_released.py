"""Programs that were written against a release keep working."""

import json
from pathlib import Path

import pytest
import surface

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def breaks(old, new):
    """Tells whether some call that fits the arguments `old` does not fit `new`."""

    def positional(arguments):
        return [a.rstrip("!") for a in arguments if a[0] not in "=*"]

    def required(arguments):
        return {a.strip("=!") for a in arguments if a.endswith("!")}

    is_moved = positional(old) != positional(new)[: len(positional(old))]
    is_lost = {a.strip("=!") for a in old} - {a.strip("=!") for a in new}
    return bool(is_moved or is_lost or required(new) - required(old))


@pytest.mark.parametrize(
    ("new", "is_break"),
    [("a! b =c d =e", False), ("a! =c", True), ("b a! =c", True), ("a! b! =c", True)],
)
def test_what_counts_as_a_break(new, is_break):
    assert breaks(["a!", "b", "=c"], new.split()) == is_break


def test_no_name_or_argument_is_gone():
    now = surface.names()
    broken = {
        name: now.get(name)
        for name, old in RELEASED.items()
        if name.startswith("labeldp_jax.")
        and (name not in now or breaks(old.split(), now[name]))
    }
    assert broken == {}


def test_no_flag_is_gone():
    now = surface.flags()
    commands = [name for name in RELEASED if not name.startswith("labeldp_jax.")]
    assert commands
    for command in commands:
        assert set(RELEASED[command].split()) <= set(now[command]), command
