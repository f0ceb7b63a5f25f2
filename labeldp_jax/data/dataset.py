"""`Dataset` and `Split`, which every reader returns."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from labeldp_jax.errors import DataError
from labeldp_jax.labels.class_values import Classes, class_values, encode_labels


class Split(NamedTuple):
    """Holds one split of a data set: its features `x`, and its labels `y` or None."""

    x: Any
    y: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Holds a data set's training split, any test split, and any classes that its metadata name.

    Attributes:
      is_public: Whether it is a published benchmark, whose test labels are no secret.
    """

    train: Split
    test: Split | None = None
    classes: Classes | None = None
    is_public: bool = False

    def split(self, name: str | None = None) -> Split:
        """Returns the split "train" or "test"; by default the test split, if there is one."""
        if name == "test" and self.test is None:
            raise DataError("This source has no test split.")
        return self.train if name == "train" or self.test is None else self.test

    def labelled(self) -> "Dataset":
        """Returns the data set without the rows that its source cannot label."""
        return self

    def with_classes(self, classes: Classes | None) -> "Dataset":
        """Returns the data under the user's class set, or else under the source's.

        Labels that are positions in the source's own names keep their meaning when
        `classes` lists those names in another order.
        """
        if classes is None:
            if self.classes is None:
                raise DataError(
                    "The class set is public, so it is never read from the labels. "
                    "Give it, as in --classes 10 or --classes no,yes; or for numbers, "
                    "their bounds, as in --range 0,100."
                )
            return self
        names = None if self.classes is None else class_values(self.classes)
        if names is None or {names.dtype.kind, class_values(classes).dtype.kind} != {
            "U"
        }:
            return dataclasses.replace(self, classes=classes)

        def named(split: Split) -> Split:
            return (
                split
                if split.y is None
                else Split(split.x, names[encode_labels(split.y, names)])
            )

        test = self.test and named(self.test)
        return Dataset(named(self.train), test, classes, self.is_public)
