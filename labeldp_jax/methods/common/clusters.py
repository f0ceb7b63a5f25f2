"""Clusters a job's rows without their labels, and releases the class counts."""

from typing import Any

import jax
import numpy as np

from labeldp_jax import accounting, features, mechanisms, storage
from labeldp_jax.api.settings import describe_mechanism
from labeldp_jax.runs.job import Facts, Job


def _counter(facts: Facts) -> type[mechanisms.ClusterCounts]:
    """Returns the one with the least noise, unless the run was begun with the other."""
    begun_with = facts.begun.noise.get("counts", {}).get("name")
    if facts.num_classes > 2 or begun_with == mechanisms.ClusterCounts.__name__:
        return mechanisms.ClusterCounts
    return mechanisms.BinaryCounts


def check(epsilon: float, facts: Facts) -> None:
    """Raises if counts cannot be drawn at `epsilon`."""
    mechanisms.ClusterCounts(
        epsilon=epsilon, num_classes=facts.num_classes, num_clusters=1, max_rows=1
    )


def find_clusters(
    job: Job, x: np.ndarray, rows: Any, count: int, num_classes: int
) -> np.ndarray:
    """Clusters `rows` on the strongest columns. A resume gets the same clusters."""
    job.progress.say(f"finding about {count:,} clusters")
    strongest = x.reshape(len(x), -1)[:, : max(100, min(num_classes, 256))]
    return job.workspace.once(
        "clusters",
        lambda: features.cluster(job.public_rng("clusters"), strongest[rows], count),
    )


def release(
    job: Job,
    x: np.ndarray,
    rows: np.ndarray,
    ledger: accounting.Ledger,
    *,
    epsilon: float,
    facts: Facts,
    count: int,
) -> tuple[mechanisms.ClusterCounts, np.ndarray, Any, accounting.Ledger]:
    """Returns the mechanism, the cluster of each of `rows`, the counts and the ledger."""
    clusters = find_clusters(job, x, rows, count, facts.num_classes)
    sizes = np.bincount(clusters)
    mechanism = _counter(facts)(
        epsilon=epsilon,
        num_classes=facts.num_classes,
        num_clusters=len(sizes),
        max_rows=sizes.max(),
    )
    ledger = job.charge(ledger, mechanism.event)
    counts = job.draw_once(
        "counts",
        describe_mechanism(mechanism) | {"rows": storage.digest(rows, clusters)},
        lambda key: jax.jit(mechanism.release)(key, job.true_labels[rows], clusters),
    )
    return mechanism, clusters, counts, ledger
