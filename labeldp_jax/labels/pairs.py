"""Labels that say which of two items is preferred."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from labeldp_jax import data
from labeldp_jax.data.pairs import Pairing
from labeldp_jax.data.tables import files, giveaways, sides
from labeldp_jax.labels.classes import ClassSpace
from labeldp_jax.refusals import Allowed


@dataclasses.dataclass(frozen=True, eq=False)
class PairSpace(ClassSpace):
    """A `LabelSpace` of two classes, the sides of a pair. Their logits are their rewards."""

    kind: ClassVar[str] = "preferences"

    pairing: Pairing

    @classmethod
    def of(cls, pairing: Pairing) -> "PairSpace":
        """Names the classes after the columns, or for arrays after their places."""
        return cls(data.class_values(pairing.columns or 2), pairing)

    @property
    def spellings(self) -> np.ndarray:
        return np.arange(2)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"pair": self.pairing.describe()}

    def check_others(self, table: pa.Table, remedy: str, allowed: Allowed) -> None:
        """Raises if another column of an `arranged` table seems to tell the preferred side."""
        assert self.pairing.columns is not None
        sides.check_others(
            table,
            self.pairing.columns,
            self.pairing.label,
            is_layout=self.pairing.spellings is None,
            remedy=remedy,
            allowed=allowed,
        )

    def check_side(
        self,
        split: data.Split,
        label: str | None,
        unused: Sequence[str],
        allowed: Allowed,
        *,
        remedy: str,
        is_published: bool = False,
        keeps_order: bool = False,
    ) -> None:
        """Checks a table as it came, where the side that won is a label like any other."""
        if self.pairing.spellings is None or self.pairing.columns is None:
            return
        others, preferred = self.pairing.preferred(split.x, label, split.y)
        giveaways.check(
            files.without(others, [*self.pairing.columns, *unused]),
            preferred,
            allowed,
            remedy=remedy,
            is_published=is_published,
            keeps_order=keeps_order,
        )

    def arranged(
        self, split: data.Split, label: str | None
    ) -> tuple[data.Split, str | None]:
        return self.pairing.arranged(split, label)
