"""Which of a table's columns each feature comes from."""

import dataclasses

import numpy as np

_MAX_NAMED = 20


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnMap:
    """The origin of the dense features, and of the sparse ones: ids and n-grams.

    Attributes:
      of_features: Each dense feature's place in `names`.
      of_sparse: Each sparse feature's place in `names`.
      is_summary: Which dense features only repeat in short what the sparse ones say.
      is_embedding: Which come from a pretrained encoder.
    """

    names: tuple[str, ...]
    of_features: np.ndarray
    of_sparse: np.ndarray
    is_summary: np.ndarray
    is_embedding: np.ndarray

    @classmethod
    def numbered(cls, width: int, *, is_embedding: bool = False) -> "ColumnMap":
        """Returns that of an array, whose columns go by their numbers."""
        places = np.arange(width)
        kinds = np.zeros(width, bool), np.full(width, is_embedding)
        return cls(tuple(map(str, places)), places, places[:0], *kinds)

    @property
    def is_direction(self) -> np.ndarray:
        """Which dense features are parts of a vector, whose scales must be kept."""
        return self.is_summary | self.is_embedding

    def without_sparse(self) -> "ColumnMap":
        """Returns it for a learner that gets the dense features alone."""
        nothing = np.zeros_like(self.is_summary)
        return dataclasses.replace(
            self, of_sparse=self.of_sparse[:0], is_summary=nothing
        )

    def shares(self, amounts: np.ndarray) -> dict[str, float]:
        """Returns each column's share of the dense and then sparse `amounts`, largest first."""
        totals = np.bincount(np.append(self.of_features, self.of_sparse), amounts)
        shares = (totals / (totals.sum() or 1)).round(3)
        largest = np.argsort(-shares, stable=True)[:_MAX_NAMED]
        return {self.names[i]: float(shares[i]) for i in largest if shares[i]}
