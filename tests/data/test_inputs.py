import numpy as np
import pytest
from helpers import chacha_key, p_value

from labeldp_jax import array_ops
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.labels.class_values import class_values, encode_labels


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        ([2, 0], 3, [2, 0]),
        ([1.0, 0.0], 2, [1, 0]),
        ([True, False], 2, [1, 0]),
        ([[1], [0]], 2, [1, 0]),
        ([7, -1], [7, -1], [0, 1]),
        ([1, 0], ["1", "0"], [0, 1]),
        (["1.0", "0"], 2, [1, 0]),
        ([True, False], ["true", "false"], [0, 1]),
        ([" YES", "no"], ["yes", "no"], [0, 1]),
        ([b"b", b"a"], ["a", "b"], [1, 0]),
        ([1, 0], ["cat", "dog"], [1, 0]),
        (np.array([1, 0], object), 2, [1, 0]),
    ],
)
def test_labels_match_their_classes(labels, classes, expected):
    assert encode_labels(labels, classes).tolist() == expected


@pytest.mark.parametrize("bad", [3, -1, 0.5, np.nan, "x", None])
def test_a_label_outside_the_classes_names_its_row(bad):
    with pytest.raises(DataError, match="row 1"):
        encode_labels([0, bad, 2], 3)


def test_numbers_among_mixed_classes_are_ambiguous():
    with pytest.raises(DataError, match="mix names and numbers"):
        encode_labels([1, 2], ["1", "2", "more"])


@pytest.mark.parametrize(
    "classes", [1, 0, -3, 10**12, ["a"], ["a", "A"], ["a", ""], "ab", 2.5]
)
def test_bad_class_sets(classes):
    with pytest.raises(SettingsError):
        class_values(classes)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[0.0], [np.nan]], "row 1"),
        ([[0.0], [1e300]], "row 1"),
        (np.zeros((0, 3)), "no rows"),
        (np.zeros((3, 0)), "no columns"),
        ([["a"]], "numbers"),
        ([[1], [1, 2]], "one shape"),
    ],
)
def test_bad_features(x, message):
    with pytest.raises(DataError, match=message):
        array_ops.check_features(x)


def test_large_integers_do_not_wrap():
    assert array_ops.check_features([[2**40]])[0, 0] == 2.0**40


def test_rows_are_reshaped_only_where_that_is_unambiguous():
    for shape in [(12,), (3, 4, 1)]:
        assert array_ops.check_features(np.zeros((2, *shape)), shape=(3, 4)).shape == (
            2,
            3,
            4,
        )
    with pytest.raises(DataError, match="shape"):
        array_ops.check_features(np.zeros((2, 4, 3)), shape=(3, 4))


def test_canonical_order_forgets_the_order_of_the_file():
    x = np.random.default_rng(0).normal(size=(50, 3))
    first, second = (
        a[array_ops.canonical_order(chacha_key(i), a)]
        for i, a in enumerate([x, x[::-1]])
    )
    np.testing.assert_array_equal(first, second)


def test_equal_rows_are_shuffled_uniformly():
    x = np.repeat(np.arange(4000), 4)[:, None]
    leaders = array_ops.canonical_order(chacha_key(0), x)[::4] % 4
    assert p_value(leaders, [1, 1, 1, 1]) > 1e-4 > p_value(leaders, [1.3, 1, 1, 1])
