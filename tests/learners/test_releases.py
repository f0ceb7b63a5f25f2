"""The rows that the targets of a release train on, and hold out."""

import numpy as np
import pytest

import labeldp_jax as ldp
from labeldp_jax.errors import DataError

MECHANISM = ldp.mechanisms.RandomizedResponse(epsilon=1.0, num_classes=2)
RELEASE = np.arange(6) % 2


@pytest.mark.parametrize(
    ("given", "rows"),
    [
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"held_out": []}, [0, 1, 2, 3, 4, 5]),
        ({"held_out": [4, 1]}, [0, 2, 3, 5]),
        ({"held_out": [4, 1], "rows": [5, 4, 0]}, [0, 5]),
    ],
)
def test_targets_train_on_the_rows_that_are_not_held_out(given, rows):
    targets = ldp.learners.targets_of(MECHANISM, RELEASE, **given)
    assert targets.rows.tolist() == rows
    assert targets.validation.rows.tolist() == given.get("held_out", [])


@pytest.mark.parametrize("name", ["rows", "held_out"])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.arange(6) > 2, "flatnonzero"),
        ([0.5], "row numbers"),
        ([0, 6], "from 0 to 5"),
        ([-1], "from 0 to 5"),
    ],
)
def test_targets_refuse_what_is_no_row_number(name, rows, message):
    with pytest.raises(DataError, match=f"^{name} must.*{message}"):
        ldp.learners.targets_of(MECHANISM, RELEASE, **{name: rows})
