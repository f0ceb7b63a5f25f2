"""Column names: how they are matched and checked."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence

from labeldp_jax.errors import DataError, printable

MAX_COLUMNS = 5_000
LABEL_NAMES = ("label", "target", "class", "y")
# What `randomize` puts before a name such as -log(p), to keep a spreadsheet from running it.
_APOSTROPHE = re.compile(r"^'(?=\s*[-=+@])")


@functools.lru_cache(maxsize=2 * MAX_COLUMNS)
def key(name: str) -> str:
    """Returns the form in which "Zip Code " and "zip_code" are the same name."""
    text = unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold()
    text = _APOSTROPHE.sub("", text)
    return " ".join(text.replace("_", " ").split())


def find(names: Sequence[str], wanted: str) -> str:
    """Returns the table's own spelling of the column `wanted`."""
    matches = [name for name in names if key(name) == key(wanted)]
    if not matches:
        listed = ", ".join([name.strip() for name in names if name.strip()][:30])
        raise DataError(
            f"The table has no column {wanted!r}. Its columns: {printable(listed)}."
        )
    return matches[0]


def find_label(names: Sequence[str], wanted: str | None) -> str:
    """Returns the label's column. A guess by position could publish the true labels."""
    usual = [name for name in names if key(name) in LABEL_NAMES]
    if wanted is None and len(usual) != 1:
        raise DataError(
            "Name the column that holds the labels, as in --label diagnosis."
        )
    return find(names, usual[0] if wanted is None else wanted)


def check_names(names: Sequence[str]) -> None:
    """Raises if there are too many columns, or two with one name."""
    if len(names) > MAX_COLUMNS:
        raise DataError(
            f"A table may have {MAX_COLUMNS:,} columns, got {len(names):,}. Use an .npz file."
        )
    seen = set()
    for name in filter(None, map(key, names)):
        if name in seen:
            raise DataError(f"Two columns are named {name!r}. Rename one.")
        seen.add(name)


def united(headers: Iterable[Sequence[str]]) -> list[str]:
    """Returns the names in any of `headers`, sorted unless all are the same.

    The order in which they first came would tell which rows came first.
    """
    distinct = {*map(tuple, headers)}
    if len(distinct) == 1:
        return [*distinct.pop()]
    return sorted(set().union(*distinct))


def listed(names: Sequence[str]) -> str:
    """Returns the first five names and the number of others, for a message."""
    shown = ", ".join(repr(name.strip()) for name in names[:5])
    return shown if len(names) <= 5 else f"{shown} and {len(names) - 5:,} more"
