"""PATE, Private Aggregation of Teacher Ensembles (Papernot et al., 2017 and 2018).

1. `shard`: split the labelled rows at random into disjoint shards.
2. `vote`: train a teacher on each shard, and count the teachers' votes on public queries.
   A changed row reaches one teacher, and so moves at most one vote of each query.
3. `ask`: let a noisy aggregator answer one query from its votes, until the budget is spent.
4. `init_student` and `step`: train a student on the answers. Only it is published.
"""

import dataclasses
import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

from labeldp_jax import (
    accounting,
    array_ops,
    errors,
    features,
    mechanisms,
    randomness,
    training,
)
from labeldp_jax.accounting import traces
from labeldp_jax.accounting.events import charges_of
from labeldp_jax.accounting.filters import Composition
from labeldp_jax.accounting.guarantee import Unit, warn_of_large_delta
from labeldp_jax.base import Progress, Store
from labeldp_jax.labels.class_values import encode_labels
from labeldp_jax.learners.base import named_rng
from labeldp_jax.mechanisms.aggregators import StudentView
from labeldp_jax.runtime import hosts
from labeldp_jax.training import members, shapes

_ROWS_PER_QUERY = 100  # The most that are clustered to choose the queries.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Accounted:
    account: accounting.Account
    accountant: accounting.Accountant = dataclasses.field(metadata={"static": True})

    def guarantee(self) -> accounting.Guarantee:
        """Returns the guarantee, which is the whole budget however little of it was spent."""
        return self.accountant.guarantee(self.account)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PateState(_Accounted):
    """The state of PATE's querying stage: the teachers' votes, the answers and the account.

    Its `votes` and `noise_key` are PRIVATE. So are its `queries`, if the pool's order follows
    the labels. The guarantee covers the rest.

    Attributes:
      account: What the queries so far have left of the budget.
      accountant: The `Accountant` that keeps that account.
      votes: int[queries, classes] of the teachers' exact counts.
      noise_key: The source of all noise. Whoever has it can remove the noise.
      queries: The row of the pool that each query is about, in the order of asking.
      labels: The answer to each query so far, or `NO_ANSWER`.
      taken: How many have been asked.
      pool_mark: If records are protected, a digest of the public pool that `init` got.
    """

    votes: jax.Array = dataclasses.field(repr=False)
    noise_key: jax.Array = dataclasses.field(repr=False)
    queries: jax.Array
    labels: jax.Array
    taken: jax.Array
    pool_mark: str | None = dataclasses.field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class StudentState(_Accounted):
    """The training state of PATE's student, with the answers that it learns from.

    It holds no vote, no secret and no position of a row, and the guarantee covers all of it.
    A FixMatch student reads the pool by position, so give it one whose order does not follow
    the labels.

    Attributes:
      account: What was left of the budget after those answers.
      accountant: The `Accountant` that keeps that account.
      train: The member's state: for a model, a `TrainState`.
      examples: The rows of the pool that were answered, and their answers.
      taken: The steps so far.
    """

    train: chex.ArrayTree
    examples: tuple[jax.Array, jax.Array]
    taken: jax.Array


_refuse_vmap = traces.vmap_guard(
    "Under vmap, many answers would be charged as one. Carry the state from each to "
    "the next, as jax.lax.scan(method.ask, state) does. lax.map and pmap do not."
)


def _check_concrete(*arguments: object) -> None:
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments)):
        raise errors.SettingsError(
            "Of PATE's stages, only ask, step and logits run under jit, vmap or scan. "
            "Pass the others concrete keys and data."
        )


def _rows(x: ArrayLike, name: str) -> np.ndarray:
    """Checks features but keeps their type, which one record must not decide for the rest."""
    array_ops.check_features(x, name=name)
    return np.asarray(x)


def _check_records(x: ArrayLike, pool: ArrayLike | None) -> None:
    if not isinstance(x, np.ndarray | jax.Array) or x.dtype == object:
        raise errors.DataError(
            "Give private records as an array of one type, which no record may decide."
        )
    if pool is None or np.shares_memory(np.asarray(pool), x) or np.array_equal(pool, x):
        raise errors.SettingsError(
            "To protect records, give a pool of public rows that are not among x."
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PateMethod:
    """The method that `pate` and `pate_fm` return, with one function for each stage of PATE.

    `init` trains the teachers and counts their votes, `ask` answers one query, and
    `init_student` and `step` train the student.

    `init` is `shard`, `vote` and `begin` in turn. To replace a stage, call the others
    yourself, and hand the next one your own result.
    """

    teacher: training.Member
    student: training.Member
    aggregator: mechanisms.Aggregator
    accountant: accounting.Accountant
    num_teachers: int
    num_classes: int

    def __post_init__(self) -> None:
        errors.integer("num_teachers", self.num_teachers, 1)
        errors.integer("num_classes", self.num_classes, 2)
        check_aggregator(self.aggregator, self.num_teachers, self.num_classes)
        unit = self.accountant.protects
        if (
            unit not in ("label", "record")
            or self.accountant.neighbours != "replace-one"
        ):
            raise errors.SettingsError("PATE protects one replaced label or record.")
        if not self.accountant.can_afford(self.accountant.init(), self.aggregator):
            raise errors.BudgetExceededError(
                "One answer would pass the budget. Give the aggregator more noise."
            )

    def init(
        self,
        key: jax.Array,
        noise_key: jax.Array,
        x: ArrayLike,
        y: ArrayLike,
        *,
        pool: ArrayLike | None = None,
        queries: ArrayLike | None = None,
        account: accounting.Account | None = None,
    ) -> PateState:
        """Trains the teachers on secret shards, and counts their votes. It answers nothing.

        Args:
          key: The public key of the teachers' weights and of the queries' order.
          noise_key: A fresh `secret_key()`. Any other key makes the run repeatable
            and marks the guarantee as not secret.
          x: The features. Their number is public, and unless records are protected,
            their values and order are too.
          y: The labels, from 0 to `num_classes - 1`.
          pool: Public rows without labels; by default `x`. To protect records, give
            rows that are not among the private ones.
          queries: The rows of the pool to ask about, in order and chosen without the
            labels; by default all, in an order that their positions do not affect.
          account: That of an earlier run on these rows with the same budget, to go on from.
        """
        _check_concrete(key, noise_key, x, y, pool, queries, account)
        randomness.check_public(key)
        if jax.process_count() > 1:
            raise errors.SettingsError("init runs on one host; on several, use fit.")
        for_records = self.accountant.protects == "record"
        if for_records:
            _check_records(x, pool)
        x = _rows(x, "features")
        y = encode_labels(y, self.num_classes)
        if len(x) != len(y):
            raise errors.DataError(
                f"Got {len(x)} rows of features and {len(y)} labels."
            )
        pool = x if pool is None else _rows(pool, "pool's rows")
        if pool.shape[1:] != x.shape[1:]:
            raise errors.DataError(
                f"A row of the pool has the shape {pool.shape[1:]}, and one of x {x.shape[1:]}."
            )
        if queries is None:
            # A public shuffle of positions would tell where each of the student's
            # examples stood, and rows are often sorted by label.
            order = array_ops.canonical_order(
                randomness.named_key(noise_key, "pool"), pool
            )
            shuffle_key = randomness.named_key(key, "queries")
            queries = order[np.asarray(jax.random.permutation(shuffle_key, len(pool)))]
        queries = shapes.row_numbers(np.asarray(queries), len(pool))
        shards = self.shard(noise_key, len(x))
        votes = self.vote(key, x[shards], y[shards], pool[queries], pool=pool)
        state = self.begin(noise_key, votes, queries, account=account)
        mark = array_ops.digest(pool) if for_records else None
        return dataclasses.replace(state, pool_mark=mark)

    def shard(self, noise_key: jax.Array, rows: int) -> np.ndarray:
        """Splits `rows` rows at random into one disjoint shard for each teacher.

        The result, int[teachers, rows // teachers] of row numbers, is PRIVATE.
        """
        if rows < self.num_teachers:
            raise errors.SettingsError(
                f"{rows} rows cannot serve {self.num_teachers} teachers; use fewer."
            )
        warn_of_large_delta(self.accountant.budget.delta, rows, stacklevel=2)
        # If rows come sorted by their features, replacing a record can move them all. Under
        # a secret shuffle the shards have the same law in any order, and one teacher changes.
        order = randomness.permutation(randomness.named_key(noise_key, "shards"), rows)
        return into_shards(np.asarray(order, int), self.num_teachers)

    def vote(
        self,
        key: jax.Array,
        x: np.ndarray,
        y: np.ndarray,
        asked: np.ndarray,
        *,
        pool: np.ndarray | None = None,
        shared: dict[str, chex.ArrayTree] | None = None,
        workspace: Store | None = None,
        progress: Progress | None = None,
    ) -> np.ndarray:
        """Trains the teachers under pmap and vmap, and returns their PRIVATE votes on `asked`.

        Args:
          x: [teachers, shard, ...] of features.
          y: [teachers, shard] of labels.
          asked: [queries, ...] of public rows. The result is int[queries, classes].
          pool: Public rows, which every teacher gets as `shared["pool"]`.
          shared: Any other public arrays that every teacher gets.
        """

        def one_vote(state: chex.ArrayTree, x: jax.Array) -> jax.Array:
            logits = self.teacher.output(state, x)
            _check_logits(logits, len(x), self.num_classes)
            return mechanisms.cast_votes(logits)

        predictions = training.train_ensemble(
            self.teacher._replace(output=one_vote),
            randomness.named_key(key, "teachers"),
            (x, y),
            asked,
            shared=shared if pool is None else {**(shared or {}), "pool": pool},
            workspace=workspace,
            progress=progress,
        )
        return np.asarray(mechanisms.count_votes(predictions, self.num_classes))

    def begin(
        self,
        noise_key: jax.Array,
        votes: ArrayLike,
        queries: ArrayLike | None = None,
        *,
        account: accounting.Account | None = None,
    ) -> PateState:
        """Returns the state from which `ask` answers queries, given votes from any source.

        It takes on trust that each private row reached only one teacher.

        Args:
          noise_key: See `init`. It may be the one that `shard` got.
          votes: int[queries, classes] of counts.
          queries: The row of the pool that each is about; by default 0, 1, 2 and so on.
        """
        _check_concrete(noise_key, votes, queries, account)
        self._check_hosts()
        votes = array_ops.check_votes(votes)
        queries = np.arange(len(votes)) if queries is None else np.asarray(queries)
        if (
            votes.shape != (*queries.shape, self.num_classes)
            or votes[0].sum() != self.num_teachers
        ):
            raise errors.DataError(
                f"Give the counts of {self.num_teachers} teachers' votes for "
                f"{self.num_classes} classes, with a row for each query."
            )
        continues = "" if account is None else account.left.tolist()
        account = self.accountant.init() if account is None else account
        # This costs nothing, but marks the account if the shards' key is not secret.
        account = self.accountant.spend(
            account, self.aggregator, key=noise_key, count=0
        )
        # If a key is used again, two noises that differ only in scale would cancel.
        charges = charges_of(self.aggregator, 1, 1)
        use = f"pate {charges} {continues} {array_ops.digest(queries.astype(np.int64))}"
        return PateState(
            account=account,
            accountant=self.accountant,
            votes=jnp.asarray(votes),
            noise_key=randomness.named_key(noise_key, use),
            queries=jnp.asarray(queries),
            labels=jnp.full(len(votes), mechanisms.NO_ANSWER, jnp.int32),
            taken=jnp.int32(0),
        )

    def _check_hosts(self) -> None:
        """Raises on one of several hosts, where each would answer with noise of its own."""
        hosts.check_alone("begin")

    def ask(
        self, state: PateState, view: StudentView | None = None
    ) -> tuple[PateState, mechanisms.Answers]:
        """Answers the next query, and charges it to the account.

        It has the signature that `jax.lax.scan` expects.

        Once the budget or the queries run out, it returns `state` as it is, and `NO_ANSWER`.

        The account pays for one chain of states. Asking from a state a second time
        repeats its noise: with the same votes, view and aggregator that gives the same
        answer, but with others it is a release that nothing paid for. Keep only one.

        Args:
          view: For Interactive-GNMax, what a student expects of this query.
        """
        return self._compiled_ask(state, view)

    @functools.cached_property
    def _compiled_ask(self) -> Callable[..., tuple[PateState, mechanisms.Answers]]:
        return jax.jit(self._ask)

    def _ask(
        self, state: PateState, view: StudentView | None
    ) -> tuple[PateState, mechanisms.Answers]:
        go = state.accountant.can_afford(state.account, self.aggregator)
        go &= state.taken < len(state.votes)
        key = jax.random.fold_in(state.noise_key, state.taken)
        votes, view = jax.tree.map(
            lambda row: row[None], (state.votes[state.taken], view)
        )
        answers = _aggregate(self.aggregator, key, votes, view).capped(go.astype(int))
        answer = _refuse_vmap(jax.tree.map(lambda rows: rows[0], answers))
        account = state.accountant.spend(
            state.account, self.aggregator, answer, key=key, where=go
        )
        labels = state.labels.at[state.taken].set(answer.labels, mode="drop")
        after = dataclasses.replace(
            state, account=account, labels=labels, taken=state.taken + go
        )
        return after, answer

    def init_student(
        self, key: jax.Array, state: PateState, pool: ArrayLike
    ) -> StudentState:
        """Initialises a student on the answers so far. More students cost no more privacy.

        Args:
          key: The public key of its weights.
          pool: The public rows that the queries were about: `x`, if `init` got no pool.
        """
        _check_concrete(state, pool)
        randomness.check_public(key)
        pool = _rows(pool, "pool's rows")
        if state.pool_mark is not None and state.pool_mark != array_ops.digest(pool):
            raise errors.SettingsError(
                "The student is public, so give it the pool that init got, and never x."
            )
        queries = shapes.row_numbers(np.asarray(state.queries), len(pool))
        rows, labels = answered(queries, np.asarray(state.labels), self.num_classes)
        if not len(rows):
            raise errors.SettingsError(
                "No query has been answered, so there is no student. Call ask first."
            )
        examples = jnp.asarray(pool[rows]), jnp.asarray(labels)
        train = jax.jit(self.student.init)(key, examples, {"pool": pool})
        logits = jax.eval_shape(self.student.output, train, examples[0])
        _check_logits(logits, len(rows), self.num_classes)
        return StudentState(
            account=state.account,
            accountant=state.accountant,
            train=train,
            examples=examples,
            taken=jnp.int32(0),
        )

    def step(
        self, state: StudentState, pool: jax.Array | None = None
    ) -> tuple[StudentState, training.StepInfo]:
        """Trains the student on a batch of its examples. FixMatch needs the `pool` too.

        After `student.steps` of them it returns `state` as it is, and a loss of 0.
        """

        def train() -> tuple[StudentState, training.StepInfo]:
            if self.student.step is None:
                return rest()
            shared = None if pool is None else {"pool": jnp.asarray(pool)}
            new, loss = self.student.step(
                state.train, state.taken, state.examples, shared
            )
            after = dataclasses.replace(state, train=new, taken=state.taken + 1)
            return after, training.StepInfo(jnp.float32(loss))

        def rest() -> tuple[StudentState, training.StepInfo]:
            return state, training.StepInfo(jnp.float32(0))

        return jax.lax.cond(state.taken < self.student.steps, train, rest)

    def logits(self, state: StudentState, x: jax.Array) -> jax.Array:
        """Returns the student's logits in evaluation mode."""
        return self.student.output(state.train, x)


def _composition(aggregator: mechanisms.Aggregator, delta: float) -> Composition:
    """Returns the sum that suits the aggregator's events."""
    events = [event for event, _ in charges_of(aggregator, 1, 1)]
    if not delta:
        if all(isinstance(e, accounting.DpEvent) and not e.delta for e in events):
            return "pure"
        raise errors.SettingsError("This aggregator needs a delta, such as 1e-5.")
    is_gaussian = all(isinstance(e, accounting.GaussianEvent) for e in events)
    return "gaussian" if is_gaussian else "renyi"


def pate(
    teacher: training.Model | training.Member,
    student: training.Model | training.Member,
    aggregator: mechanisms.Aggregator,
    *,
    num_teachers: int,
    num_classes: int,
    epsilon: float,
    delta: float = 0.0,
    protect: Unit = "label",
    optimizer: optax.GradientTransformation | None = None,
    teacher_steps: int = 200,
    steps: int = 1000,
    batch_size: int = 64,
) -> PateMethod:
    """Builds PATE, Private Aggregation of Teacher Ensembles (Papernot et al., 2017).

    Teachers train on disjoint shards of the labelled rows, and vote on public queries.
    The aggregator adds noise to the votes, and a student learns from its answers.

    >>> import labeldp_jax as ldp
    >>> x, y = ldp.data.read("digits").train
    >>> ridge = ldp.training.members.ridge(10)
    >>> method = pate(ridge, ridge, ldp.mechanisms.GNMax(sigma=8), num_teachers=50,
    ...               num_classes=10, epsilon=8.0, delta=1e-5)
    >>> x = x.reshape(len(x), -1) / 64
    >>> state = method.init(jax.random.key(0), ldp.secret_key(), x, y)
    >>> state, answers = jax.lax.scan(method.ask, state, length=200)
    >>> int(answers.from_teachers.sum())
    88
    >>> print(method.init_student(jax.random.key(1), state, x).guarantee())
    epsilon = 8, delta = 1e-05 for each label (replace-one)

    Args:
      teacher: Any kind of model that `as_module` takes; or a `Member`, which brings its
        own training. Its `own` is features and labels, and its output is logits.
      student: A model or a `Member`, as for `teacher`.
      aggregator: One of `labeldp_jax.mechanisms`, or your own.
      num_teachers: The number of teachers, and so of shards.
      num_classes: The number of classes. Labels run from 0 to `num_classes - 1`.
      epsilon: With `delta`, the budget at which `ask` stops.
      protect: "label" (features are public), or "record" (replaced; it needs a pool).
      optimizer: For a teacher or student that is a model; by default, Adam at 0.003.
      teacher_steps: The training steps of a teacher that is a model.
      steps: The training steps of a student that is a model.
      batch_size: The rows of each of those steps.
    """

    def member(model: training.Model | training.Member, steps: int) -> training.Member:
        if isinstance(model, training.Member):
            return model
        trainer = training.Trainer(
            training.as_module(model),
            optimizer or optax.adam(3e-3),
            optax.softmax_cross_entropy_with_integer_labels,
        )
        return members.supervised(trainer, steps=steps, batch_size=batch_size)

    budget = accounting.Budget(epsilon, delta)
    return PateMethod(
        teacher=member(teacher, teacher_steps),
        student=member(student, steps),
        aggregator=aggregator,
        accountant=accounting.Accountant(
            protect, "replace-one", budget, _composition(aggregator, delta)
        ),
        num_teachers=num_teachers,
        num_classes=num_classes,
    )


def choose_queries(key: jax.Array, pool: np.ndarray, count: int) -> np.ndarray:
    """Returns int[count] of rows to ask PATE's teachers about, in the order of asking.

    They are the centres of clusters, which teach a student more than random rows do. It reads
    no label, and takes the order of the pool as public.

    Args:
      key: A public key.
      pool: float[rows, columns] of public features, with the strongest columns first.
      count: The number of queries. If that is over half of the pool, they are random rows.
    """
    rng = named_rng(key, "queries")
    rows = rng.permutation(len(pool))
    if 2 * count > len(pool):
        return rows[:count]
    rows = rows[: _ROWS_PER_QUERY * count]
    strongest = pool[rows, :100]
    clusters = features.cluster(rng, strongest, count)
    centres = features.cluster_means(strongest, clusters, clusters.max() + 1)
    nearest = np.argsort(np.square(strongest - centres[clusters]).sum(1), kind="stable")
    central = rows[nearest[np.unique(clusters[nearest], return_index=True)[1]]]
    spare = rows[~np.isin(rows, central)]
    return np.concatenate([rng.permutation(central), spare])[:count]


def into_shards(order: np.ndarray, teachers: int) -> np.ndarray:
    """Returns [teachers, shard] of disjoint rows; the remainder is unused."""
    return order[: len(order) // teachers * teachers].reshape(teachers, -1)


def _check_logits(logits: jax.Array, rows: int, num_classes: int) -> None:
    """Raises unless there is one for each row and class."""
    if logits.shape != (rows, num_classes):
        raise errors.SettingsError(
            f"A teacher or student must return logits of shape {(rows, num_classes)} "
            f"for this batch, but returns {logits.shape}."
        )


def check_aggregator(
    aggregator: mechanisms.Aggregator, teachers: int, num_classes: int
) -> None:
    """Raises unless `aggregator` can be priced, and fits such votes."""
    needs_view = isinstance(aggregator, mechanisms.InteractiveGNMax)
    mechanisms.check_aggregator(aggregator, None if needs_view else num_classes)
    if (built_for := getattr(aggregator, "num_teachers", teachers)) != teachers:
        raise errors.SettingsError(
            f"The aggregator is for {built_for} teachers, but there are {teachers}."
        )


def _aggregate(
    aggregator: mechanisms.Aggregator,
    noise_key: jax.Array,
    votes: jax.Array,
    view: StudentView | None,
) -> mechanisms.Answers:
    """Returns the aggregator's noisy answers to int[queries, classes] of votes."""
    if isinstance(aggregator, mechanisms.InteractiveGNMax):
        if view is None:
            raise errors.SettingsError(
                "Interactive-GNMax needs aggregator.view(probabilities, num_teachers)."
            )
        return aggregator.aggregate(noise_key, votes, view)
    if view is not None:
        raise errors.SettingsError("Only Interactive-GNMax takes the student's view.")
    labels, from_teachers = aggregator.aggregate(noise_key, votes)
    # A label that is not marked in from_teachers would not be charged, so it is dropped.
    labels = jnp.where(from_teachers, labels, mechanisms.NO_ANSWER)
    return mechanisms.Answers(labels, from_teachers)


def answered(
    queries: np.ndarray, labels: np.ndarray, num_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what a student learns from: the queries that have a label, and the labels."""
    if labels.min() < mechanisms.NO_ANSWER or labels.max() >= num_classes:
        raise errors.SettingsError(
            f"The aggregator must answer with NO_ANSWER or one of {num_classes} classes."
        )
    known = labels != mechanisms.NO_ANSWER
    return queries[known], labels[known]
