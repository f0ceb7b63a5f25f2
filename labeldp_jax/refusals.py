"""Refusals that a user may overrule by name, with the argument `allow`.

The privacy statement lists each name that was given, whether or not its check would have
refused. Some checks read the true labels, so their outcome must not go out.
"""

import dataclasses
import shlex
from collections.abc import Sequence

from labeldp_jax import errors

COLUMN = "column:"

RISKS = {
    "hidden-rows": "Rows that a spreadsheet hides were not refused, and are used like the others.",
    "new-ids": "The ids were not checked against the rows that had them before. A row under a "
    "new id was released again, and nothing has counted that.",
    "public-overlap": "The public rows may repeat private ones, whose features are then not "
    "protected.",
    "repeated-ids": "Several rows may have one id. The guarantee is for one row, and not for "
    "one id.",
    "repeated-items": "The pairs were not checked for items whose repeats tell the winner.",
    "row-order": "The order of the rows was not checked. If they were sorted by label, it gives "
    "the labels away.",
    "same-people": "The ledger cannot tell how an earlier release grouped its rows. Its total "
    "holds only if those were the same people.",
    "second-release": "These labels may have been handed over before with other noise. The "
    "epsilons of all such tables add up.",
    "separate-tasks": "Other tasks of the same job may each have made a release of these "
    "secrets. Their epsilons add up.",
    "test-overlap": "The test rows may repeat training rows, whose labels the exact test scores "
    "then reveal.",
    "unverified-release": "The labels did not have to be verified as those that the manifest "
    "describes. If they were true labels, there is no guarantee.",
}
"""What the privacy statement says of each name. `column:NAME` is the one other form."""


@dataclasses.dataclass(frozen=True)
class Allowed:
    """The names of the refusals that the user has overruled."""

    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, allow: Sequence[str] | None) -> "Allowed":
        """Returns the names in the user's argument `allow`. An unknown one raises."""
        names = [allow] if isinstance(allow, str) else [*(allow or ())]
        for name in names:
            if not (
                isinstance(name, str) and (name in RISKS or name.startswith(COLUMN))
            ):
                raise errors.SettingsError(
                    f"allow takes {COLUMN}NAME, {', '.join(RISKS)}; got {name!r}."
                )
        return cls(tuple(sorted({*names})))

    def __contains__(self, name: str) -> bool:
        return name in self.names

    @property
    def columns(self) -> list[str]:
        """The columns that are taken as public, whatever they tell of the labels."""
        return [n.removeprefix(COLUMN) for n in self.names if n.startswith(COLUMN)]

    def refuse(
        self, name: str, message: str, error: type[Exception] = errors.DataError
    ) -> None:
        """Raises `error` with `message` and the way to overrule it, unless `name` is allowed."""
        if name not in self:
            raise error(f"{message} {how_to_allow(name)}")


NOTHING = Allowed()


def how_to_allow(name: str) -> str:
    """Returns the sentence that ends a refusal."""
    if "," in name:
        name = '"{}"'.format(name.replace('"', '""'))
    return f"Or give --allow {shlex.quote(errors.printable(name))} to go on regardless."
