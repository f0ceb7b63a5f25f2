"""Learning from noisy label proportions, in bags that are k-means clusters.

The rows are clustered without their labels, each cluster's class counts are released once with
integer Laplace noise, and a learner is fitted to match them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from labeldp_jax import errors, features, mechanisms
from labeldp_jax.learners import Features, Learner
from labeldp_jax.learners.base import Inputs, PredictorT, named_rng
from labeldp_jax.learners.targets import CountTargets
from labeldp_jax.mechanisms.counts import noise_variance
from labeldp_jax.methods import base
from labeldp_jax.methods.base import MethodResult
from labeldp_jax.private_labels import PrivateLabels

_MAX_COUNTS = 2 * 10**7
_MAX_CLUSTERS = 30_000  # More take long to find, and their counts are noisier.


def cluster_counts(
    key: jax.Array,
    labels: PrivateLabels,
    x: Inputs,
    learner: Learner[PredictorT],
    *,
    epsilon: float | None = None,
    num_classes: int,
    mechanism: mechanisms.Totals | type[mechanisms.ClusterCounts] | None = None,
    rows: np.ndarray | None = None,
    earlier: base.Released | None = None,
    say: base.Say = base.silent,
) -> MethodResult[PredictorT]:
    """Counts the classes in small clusters of rows under pure DP, and fits `learner` to that.

    The clusters are as small as the noise allows. This is a central method: whoever runs
    it sees the labels.

    >>> import labeldp_jax as ldp
    >>> x, y = ldp.data.read("digits").train
    >>> x = ldp.features.featurizer("whiten").fit(x)(x)
    >>> labels = ldp.PrivateLabels(y, ldp.secret_key())
    >>> result = cluster_counts(jax.random.key(0), labels, x, ldp.learners.linear(),
    ...                         epsilon=1.0, num_classes=10)
    >>> result.predict(x).shape == y.shape
    True
    >>> print(labels.guarantee())
    epsilon = 1, delta = 0 for each label (replace-one)

    Args:
      key: The public key of the clusters and of the learner.
      labels: They are charged for the release, and state its guarantee.
      x: float[len(labels), columns] of public features. Their order is public too. Rows are
        clustered on the first columns, so put the strongest first.
      learner: A `learners.Learner`.
      epsilon: What each of the rows pays.
      num_classes: Labels run from 0 to `num_classes - 1`.
      mechanism: In place of `epsilon`, your own `Totals` over clusters. Or beside it,
        `ClusterCounts` or a subclass. By default two classes get `BinaryCounts`.
      rows: int[n] of the rows to use, chosen without the labels; by default, all.
      earlier: The `released` of a call at the same epsilon, on rows that `x` has in the same
        places. They are not read again, and the learner is fitted to their counts too.
      say: A function such as `print`, which gets a line for each step.
    """
    base.check_arguments(key, labels, x, learner, CountTargets)
    rows = base.new_rows(rows, len(x), earlier)
    if mechanism is None or isinstance(mechanism, type):
        epsilon = errors.positive("epsilon", epsilon)  # type: ignore[arg-type]
        count = how_many(len(rows), num_classes, noise_variance(epsilon))
        clusters = find_clusters(key, labels, x, rows, count, num_classes, say)
        counter: mechanisms.Totals = counter_for(
            epsilon, num_classes, clusters, mechanism
        )
    else:
        counter = base.checked_totals(mechanism, "clusters", num_classes, epsilon)
        usual = how_many(len(rows), num_classes, counter.variance)
        count = getattr(counter, "num_clusters", usual)
        clusters = find_clusters(key, labels, x, rows, count, num_classes, say)

    releases = counted_before(earlier, counter)
    releases.append(release_counts(labels, "counts", counter, rows, clusters))
    targets = count_targets(releases)
    info = {"mechanism": mechanisms.describe(counter)}
    return MethodResult(
        learner.fit(key, x, targets), targets, info, released=released(releases)
    )


def how_many(rows: int, num_classes: int, variance: float) -> int:
    """Returns so many clusters that the top count of each stands clear of noise of `variance`.

    The largest noise among the classes grows as the log of their number. There is
    always room for more clusters than classes.
    """
    size = 5 * math.sqrt(variance) * max(1, math.log10(num_classes))
    count = max(min(rows / max(size, 1), _MAX_CLUSTERS), 2 * num_classes)
    count = min(count, _MAX_COUNTS / num_classes)
    return max(1, round(min(count, rows)))


def find_clusters(
    key: jax.Array,
    labels: PrivateLabels,
    x: Inputs,
    rows: np.ndarray,
    count: int,
    num_classes: int,
    say: base.Say,
) -> np.ndarray:
    """Returns int[len(rows)]: about `count` clusters, by the strongest columns alone."""
    say(f"finding about {count:,} clusters")
    strongest = np.asarray(Features.of(x).flat)[
        :, : features.strongest_columns(num_classes)
    ]
    rng = named_rng(key, "clusters")
    return labels.once(
        "clusters", lambda: features.cluster(rng, strongest[rows], count)
    )


def counter_for(
    epsilon: float,
    num_classes: int,
    bags: np.ndarray | None = None,
    kind: type[mechanisms.ClusterCounts] | None = None,
) -> mechanisms.ClusterCounts:
    """Returns the mechanism that counts in int[rows] of `bags`; by default, with least noise.

    Without `bags` it serves for its cost and its variance, which do not depend on them.
    """
    if kind is None:
        kind = mechanisms.BinaryCounts if num_classes == 2 else mechanisms.ClusterCounts
    sizes = np.ones(1, int) if bags is None else np.bincount(bags)
    return kind(
        epsilon=epsilon,
        num_classes=num_classes,
        num_clusters=len(sizes),
        max_rows=sizes.max(),
    )


class NoisyCounts(NamedTuple):
    """One release: int[n] of rows, the bag of each, and [bags, classes] of noisy counts."""

    mechanism: mechanisms.Totals
    rows: np.ndarray
    bags: np.ndarray
    counts: np.ndarray


def release_counts(
    labels: PrivateLabels,
    name: str,
    mechanism: mechanisms.Totals,
    rows: np.ndarray,
    bags: np.ndarray,
    above: float | None = None,
) -> NoisyCounts:
    """Releases the class counts of `rows`, each of which lies in one of `bags`."""
    counts = labels.release(name, mechanism, rows, bags, above=above)
    used = int(bags.max()) + 1  # A mechanism may have room for more.
    mechanisms.check_totals_shape(mechanism, counts[:used], used)
    return NoisyCounts(mechanism, rows, bags, counts[:used])


def counted_before(
    earlier: base.Released | None, counter: mechanisms.Totals
) -> list[NoisyCounts]:
    """Returns any `earlier` counts as a release, if they have the noise of `counter`."""
    if earlier is None:
        return []
    is_alike = np.allclose(earlier.variances, counter.variance, rtol=1e-6, atol=0)
    if not is_alike or earlier.totals.shape[1:] != (counter.num_classes,):
        raise errors.SettingsError(
            "The earlier counts have other classes or another epsilon."
        )
    return [NoisyCounts(counter, earlier.rows, earlier.bags, earlier.totals)]


def released(releases: Sequence[NoisyCounts]) -> base.Released:
    """Returns the bags of all the releases."""
    parts = [
        base.Released(rows, bags, counts, np.full(len(counts), mechanism.variance))
        for mechanism, rows, bags, counts in releases
    ]
    return base.Released.joined(parts)


def count_targets(releases: Sequence[NoisyCounts]) -> CountTargets:
    """Returns what releases of disjoint rows, all with the same noise, say together."""
    mechanism = releases[0].mechanism
    return CountTargets(
        np.concatenate(
            [one.rows[np.argsort(one.bags, stable=True)] for one in releases]
        ),
        mechanism.num_classes,
        np.concatenate([np.bincount(one.bags) for one in releases]),
        np.concatenate([one.counts for one in releases]),
        mechanism.variance,
        getattr(mechanism, "coupling", 1),
        getattr(mechanism, "decay", None),
    )
