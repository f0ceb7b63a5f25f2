"""The shape of every method: a plan from public facts, then a run on the data."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from labeldp_jax import (
    accounting,
    errors,
    features,
    mechanisms,
    randomness,
    storage,
    training,
)
from labeldp_jax.accounting import composition
from labeldp_jax.accounting.composition import least_delta
from labeldp_jax.accounting.groups import group_epsilon, reach
from labeldp_jax.accounting.guarantee import Neighbours, Unit
from labeldp_jax.api.settings import Settings, describe_mechanism
from labeldp_jax.learners.predictor import Mixture
from labeldp_jax.randomness import named_key

_CELLS_PER_DRAW = 2**21


def noise_key(seed: int | None) -> jax.Array:
    """Returns the root of a run's noise: secret, unless the user gave a seed."""
    if seed is None:
        return randomness.secret_key()
    return named_key(
        jax.random.key(errors.integer("noise_seed", seed, 0, 2**32 - 1)), "noise"
    )


@functools.lru_cache(maxsize=8)
def _compiled(mechanism: Any) -> Callable[..., jax.Array]:
    return jax.jit(lambda *arguments: mechanism.randomize(*arguments))


def randomized(mechanism: Any, key: jax.Array, *inputs: np.ndarray) -> np.ndarray:
    """Randomizes labels, and any prior, in chunks that each have their own key."""
    is_ours = (
        type(mechanism) in mechanisms.PURE.values()
    )  # Others may change, or not hash.
    randomize = (_compiled if is_ours else _compiled.__wrapped__)(mechanism)
    size = max(1, _CELLS_PER_DRAW // mechanism.num_classes)
    return np.concatenate(
        [
            randomize(
                jax.random.fold_in(key, start),
                *(a[start : start + size] for a in inputs),
            )
            for start in range(0, max(len(inputs[0]), 1), size)
        ]
    )


class Facts(NamedTuple):
    """All that a method may know when it chooses its mechanism.

    Attributes:
      public_rows: The size of the public pool. With one, the features are private too.
      teachers: How many there are, if their votes take the place of the labels.
      manifest: The `Manifest`, if a release takes their place.
      begun: What an earlier attempt chose. A resume must finish on that noise.
    """

    rows: int
    num_classes: int
    shape: tuple[int, ...]
    dtype: str
    public_rows: int | None = None
    teachers: int | None = None
    manifest: Any = None
    begun: storage.Begun = storage.Begun()

    @property
    def is_image(self) -> bool:
        """Whether a row is [height, width] or [height, width, up to 4 channels]."""
        planar = len(self.shape) == 2 or (len(self.shape) == 3 and self.shape[2] <= 4)
        return planar and min(self.shape[:2]) >= 8


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """The data of one run, in canonical order, and where the run keeps its state.

    Attributes:
      x: The features.
      true_labels: For mechanisms and teachers alone; or what takes their place.
      key: The public key, from the seed.
      noise_key: The root of all noise. Draw from it through `draw_once`.
      releases: The names that the plan declared.
      pool: The features that are public: `x` itself, unless there is a public pool.
      order: Each row's place in the input. It is private.
      claim: Gets each release's name, first with None and once it is drawn with the
        release, and raises if that draw is not the one that a ledger file paid for.
    """

    x: np.ndarray
    true_labels: np.ndarray = dataclasses.field(repr=False)
    key: jax.Array
    noise_key: jax.Array = dataclasses.field(repr=False)
    workspace: storage.Workspace
    progress: training.Progress
    releases: tuple[str, ...]
    pool: np.ndarray
    order: np.ndarray = dataclasses.field(repr=False)
    claim: Callable[[str, np.ndarray | None], None]

    def encoded_rows(
        self, encoder: features.Encoder, pool: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Returns `rows` of `x` under an encoder that maps the job's pool to `pool`."""
        return (
            pool[rows]
            if self.pool is self.x
            else np.asarray(encoder(storage.take(self.x, rows)))
        )

    def public_key(self, name: str) -> jax.Array:
        """Returns the public key for the use `name`."""
        return named_key(self.key, name)

    def public_rng(self, name: str) -> np.random.Generator:
        """Returns a NumPy generator for the public use `name`."""
        return np.random.default_rng(
            np.asarray(jax.random.bits(self.public_key(name), (2,)))
        )

    def split(self, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows to train on and to hold out, chosen without labels.

        They are stored: under another generator a resume would read a label on both sides.
        """
        order = self.workspace.once(
            "split", lambda: self.public_rng("split").permutation(len(self.x))
        )
        held_out = int(len(order) * fraction)
        return np.sort(order[held_out:]), np.sort(order[:held_out])

    def draw_once(
        self, name: str, about: dict[str, Any], draw: Callable[[jax.Array], Any]
    ) -> np.ndarray:
        """Returns `draw(secret key)`, or what it gave in an earlier attempt.

        `about` describes the noise. A stored release that another version drew
        with other noise is refused, since the ledger would misprice it.
        """
        if name not in self.releases:
            raise RuntimeError(
                f"The method's plan does not declare the release {name!r}."
            )
        text = np.frombuffer(json.dumps(about, sort_keys=True).encode(), np.uint8)
        if not np.array_equal(self.workspace.once(f"{name}-about", lambda: text), text):
            raise errors.StorageError(
                "The private folder holds a release with other noise than this run "
                "would use. Resume with the mechanism and version that began it."
            )

        def fresh() -> np.ndarray:
            self.claim(name, None)
            return draw(named_key(self.noise_key, name))

        release = self.workspace.once(name, fresh)
        self.claim(name, release)
        return release

    def charge(
        self, ledger: accounting.Ledger, event: accounting.Event, count: int = 1
    ) -> accounting.Ledger:
        """Returns `ledger` after `event`, noting whether this run's noise is secret."""
        return ledger.add(
            event, count=count, secret_noise=randomness.is_secret(self.noise_key)
        )

    def release(
        self,
        mechanism: mechanisms.Randomizer,
        ledger: accounting.Ledger,
        *,
        rows: np.ndarray | None = None,
        name: str = "release",
        prior: np.ndarray | None = None,
    ) -> tuple[Any, accounting.Ledger]:
        """Randomizes labels, once in the life of the run, and pays for it.

        Args:
          mechanism: The randomizer.
          ledger: What these rows' labels have cost so far.
          rows: Which labels; by default, all.
          name: Tells this release from the run's others.
          prior: A row for each of `rows`, for a randomizer that takes one.
        """
        ledger = self.charge(ledger, mechanism.event)
        about, labels = describe_mechanism(mechanism), self.true_labels
        if rows is not None:
            about, labels = about | {"rows": storage.digest(rows)}, labels[rows]
        inputs = (labels,) if prior is None else (labels, prior)
        return self.draw_once(
            name, about, lambda key: randomized(mechanism, key, *inputs)
        ), ledger


class Outcome(NamedTuple):
    """What a run returns; all of it may be published.

    Attributes:
      network: The trained model.
      guarantee: What it promises.
      report: The method's own fields of the report.
    """

    network: Mixture
    guarantee: accounting.Guarantee
    report: dict[str, Any]


class Lineup(NamedTuple):
    """The arguments of `train_ensemble` for many runs of a method, and their encoder."""

    member: training.Member
    own: Any
    shared: Any
    encoder: features.Encoder


class Plan(NamedTuple):
    """What a method commits to before it sees data.

    Attributes:
      guarantee: The guarantee, if the noise is secret.
      releases: The names of all that the run may draw. A private folder that was
        begun with other names is refused, since both sets would then have been drawn.
      run: Carries the plan out.
      lineup: If runs can be trained together: maps features, labels, [runs, rows] of
        indices and a noise key to their `Lineup`.
      other_guarantees: Further guarantees that hold, if the noise is secret.
      mu: The sensitivity over the noise of the whole run, if all of that is Gaussian.
    """

    guarantee: accounting.Guarantee
    releases: tuple[str, ...]
    run: Callable[[Job], Outcome]
    lineup: Callable[[np.ndarray, np.ndarray, np.ndarray, jax.Array], Lineup] | None = (
        None
    )
    other_guarantees: tuple[accounting.Guarantee, ...] = ()
    mu: float | None = None


Method = Callable[[Settings, Facts], Plan]
"""Checks the settings and fixes the guarantee, before any label is read."""


def stated(settings: Settings, *ledgers: accounting.Ledger) -> accounting.Guarantee:
    """Returns the guarantee of ledgers for disjoint sets of rows: the worst of them.

    A changed label lies in one set. The sets must be chosen without labels; what is
    done to one may depend on what the others released. The user's delta is stated
    only if a release needs it.
    """
    parts = []
    for ledger in ledgers:
        declared = all(isinstance(e, accounting.DpEvent) for e, _ in ledger.entries)
        parts.append(
            ledger.guarantee(
                least_delta(ledger.entries) if declared else settings.delta
            )
        )
    epsilon, asked = max(part.epsilon or 0.0 for part in parts), settings.epsilon
    delta, protects = max(part.delta or 0.0 for part in parts), parts[0].protects
    if settings.max_rows_per_group is not None:
        entries = [ledger.entries for ledger in ledgers]
        epsilon = group_epsilon(
            entries,
            settings.max_rows_per_group,
            delta,
            apart=settings.is_gaussian_by_row,
        )
        asked, protects = settings.group_epsilon, "user-labels"
        if asked is None or epsilon > asked:
            raise errors.BudgetExceededError(
                f"A person's rows would cost epsilon {epsilon:.6g}, past {asked}."
            )
    if asked is not None and epsilon <= asked <= epsilon * (1 + 1e-3):
        epsilon = asked  # Calibration stops a hair short of its target.
    return dataclasses.replace(
        parts[0],
        protects=protects,
        epsilon=epsilon,
        delta=delta,
        secret_noise=all(part.secret_noise for part in parts),
    )


def gaussian_mu(settings: Settings, *ledgers: accounting.Ledger) -> float | None:
    """Returns `Plan.mu` for the ledgers that `stated` takes."""
    events = [event for ledger in ledgers for event, _ in ledger.entries]
    if not all(isinstance(event, accounting.GaussianEvent) for event in events):
        return None
    rows = settings.max_rows_per_group or 1
    mu = max(composition.gaussian_mu(ledger.entries) for ledger in ledgers)
    return mu * reach(rows, apart=settings.is_gaussian_by_row)


def empty_ledger(
    settings: Settings, protects: Unit = "label", neighbours: Neighbours = "replace-one"
) -> accounting.Ledger:
    """Returns a ledger whose budget is what the user asked for, if anything."""
    if settings.epsilon is None:
        return accounting.Ledger(protects, neighbours)
    budget = accounting.Budget(settings.epsilon, settings.delta or 0.0)
    return accounting.Ledger(protects, neighbours, budget)
