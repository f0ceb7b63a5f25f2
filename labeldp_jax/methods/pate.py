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

from labeldp_jax import accounting, array_ops, errors, mechanisms, randomness, training
from labeldp_jax.accounting import traces
from labeldp_jax.accounting.events import charges_of
from labeldp_jax.accounting.filters import Composition
from labeldp_jax.accounting.guarantee import Unit, warn_of_large_delta
from labeldp_jax.accounting.ledger import blank, charge
from labeldp_jax.base import Progress, Store
from labeldp_jax.labels.class_values import encode_labels
from labeldp_jax.mechanisms import voting
from labeldp_jax.mechanisms.aggregators import StudentView
from labeldp_jax.methods import one_noise, pate_pool, sweeps
from labeldp_jax.methods.pate_state import PateState, StudentState, check_restored
from labeldp_jax.methods.state import checked_key, has_shapes
from labeldp_jax.runtime import hosts
from labeldp_jax.training import members, parallel, shapes

_refuse_vmap = traces.vmap_guard(
    "Under vmap, many answers would be charged as one. Carry the state from each to "
    "the next, as jax.lax.scan(method.ask, state) does. lax.map does not."
)


def _check_concrete(*arguments: object) -> None:
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments)):
        raise errors.SettingsError(
            "Of PATE's stages, only ask, step and logits run under jit, vmap or scan. "
            "Pass the others concrete keys and data."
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
        x: chex.ArrayTree,
        y: ArrayLike | jax.ShapeDtypeStruct,
        *,
        pool: chex.ArrayTree | None = None,
        queries: ArrayLike | None = None,
        account: accounting.Account | None = None,
        ledger: accounting.Ledger | None = None,
    ) -> PateState:
        """Trains the teachers on secret shards, and counts their votes. It answers nothing.

        Args:
          key: The public key of the teachers' weights and of the queries' order.
          noise_key: A fresh `secret_key()`. Any other key makes the run repeatable
            and marks the guarantee as not secret.
          x: The features: an array, or a dict or tuple of arrays. Their number is public,
            and unless records are protected, their values and order are too.
          y: The labels, from 0 to `num_classes - 1`. With a `jax.ShapeDtypeStruct`, which
            then serves for `x` and `pool` too, the result is only a template to restore into.
          pool: Public rows without labels; by default `x`. To protect records, give
            rows that are not among the private ones.
          queries: The rows of the pool to ask about, in order and chosen without the
            labels; by default all, in an order that their positions do not affect.
          account: That of an earlier run on these rows with the same budget, to go on from.
          ledger: What these rows have cost so far, and any budget for all of it. It is
            charged the whole of PATE's budget, with or without an `account`.
        """
        _check_concrete(key, noise_key, x, y, pool, queries, account, ledger)
        randomness.check_public(key)
        if jax.process_count() > 1:
            raise errors.SettingsError("init runs on one host; on several, use fit.")
        if has_shapes(y):
            rows = training.count_rows(x if pool is None else pool)
            return self._template(rows if queries is None else np.size(queries))
        self._charged(ledger, noise_key)  # It refuses before any teacher is trained.
        for_records = self.accountant.protects == "record"
        if for_records:
            pate_pool.check_records(x, pool)
        x = pate_pool.checked_rows(x, "features")
        y = encode_labels(y, self.num_classes)
        if (rows := training.count_rows(x)) != len(y):
            raise errors.DataError(f"Got {rows} rows of features and {len(y)} labels.")
        pool = x if pool is None else pate_pool.checked_rows(pool, "pool's rows")
        pate_pool.check_alike(x, pool)
        if queries is None:
            queries = pate_pool.shuffled(key, noise_key, pool)
        queries = shapes.row_numbers(np.asarray(queries), training.count_rows(pool))
        shards = self.shard(noise_key, rows)
        asked = shapes.take(pool, queries)
        votes = self.vote(key, shapes.take(x, shards), y[shards], asked, pool=pool)
        # If a key is used again, the votes of other teachers must not get the same noise.
        noise_key = randomness.named_key(noise_key, f"teachers {_seed(key, 'run')}")
        state = self.begin(noise_key, votes, queries, account=account, ledger=ledger)
        if not for_records:
            return state
        return state.replace(pool_mark=jnp.asarray(pate_pool.digest(pool)))

    def _template(self, queries: int) -> PateState:
        return PateState(
            account=self.accountant.init(),
            accountant=self.accountant,
            ledger=blank(self.accountant.protects, "replace-one"),
            votes=jnp.zeros((queries, self.num_classes), jnp.int32),
            noise_key=None,
            queries=jnp.zeros(queries, int),
            labels=jnp.full(queries, mechanisms.NO_ANSWER, jnp.int32),
            taken=jnp.int32(0),
            pool_mark=jnp.zeros(4, jnp.int32),
        )

    def _charged(
        self,
        ledger: accounting.Ledger | None,
        noise_key: jax.Array,
        secret: bool = True,
    ) -> accounting.Ledger:
        """Returns the ledger, or a new one, with the whole budget charged to it."""
        unit = self.accountant.protects
        ledger = ledger or accounting.Ledger(
            unit, "replace-one", self.accountant.budget
        )
        if (ledger.protects, ledger.neighbours) != (unit, "replace-one"):
            raise errors.SettingsError(
                f"This run protects a replaced {unit}. Give a ledger that does."
            )
        return charge(
            ledger,
            self.accountant.event,
            secret_noise=secret and randomness.is_secret(noise_key),
            run=sweeps.run_mark(noise_key),
        )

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
        x: chex.ArrayTree,
        y: np.ndarray,
        asked: chex.ArrayTree,
        *,
        pool: chex.ArrayTree | None = None,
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
          shared: Any other public arrays that every teacher gets. With either, they
            also get a `shared["seed"]` that is drawn from `key`.
        """
        if pool is not None:
            shared = {**(shared or {}), "pool": pool}
        if shared is not None:
            shared = {"seed": _seed(key, "views"), **shared}

        def one_vote(state: chex.ArrayTree, x: chex.ArrayTree) -> jax.Array:
            logits = self.teacher.output(state, x)
            _check_logits(logits, training.count_rows(x), self.num_classes)
            return mechanisms.cast_votes(logits)

        predictions = training.train_ensemble(
            self.teacher._replace(output=one_vote),
            randomness.named_key(key, "teachers"),
            (x, y),
            asked,
            shared=shared,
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
        ledger: accounting.Ledger | None = None,
    ) -> PateState:
        """Returns the state from which `ask` answers queries, given votes from any source.

        It takes on trust that each private row reached only one teacher.

        Args:
          noise_key: See `init`. It may be the one that `shard` got.
          votes: int[queries, classes] of counts.
          queries: The row of the pool that each is about; by default 0, 1, 2 and so on.
          account: See `init`, as for `ledger`.
        """
        _check_concrete(noise_key, votes, queries, account, ledger)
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
        if ledger is not None and ledger.entries:
            use += f" after {ledger.entries}"
        noise_key = randomness.named_key(noise_key, use)
        return self._template(len(votes)).replace(
            account=account,
            ledger=self._charged(ledger, noise_key, bool(account.secret_noise)),
            votes=jnp.asarray(votes),
            noise_key=noise_key,
            queries=jnp.asarray(queries),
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
        one_noise.check_devices("Ask once, outside the map.")
        is_secret = state.ledger is not None and state.ledger.secret_noise
        noise_key = checked_key(state.noise_key, must_be_secret=is_secret)
        check_restored(state)
        go = state.accountant.can_afford(state.account, self.aggregator)
        go &= state.taken < len(state.votes)
        key = jax.random.fold_in(noise_key, state.taken)
        votes, view = jax.tree.map(
            lambda row: row[None], (state.votes[state.taken], view)
        )
        answers = _aggregate(self.aggregator, key, votes, view).capped(go.astype(int))
        answer = _refuse_vmap(jax.tree.map(lambda rows: rows[0], answers))
        account = state.accountant.spend(
            state.account, self.aggregator, answer, key=key, where=go
        )
        labels = state.labels.at[state.taken].set(answer.labels, mode="drop")
        after = state.replace(account=account, labels=labels, taken=state.taken + go)
        return after, answer

    def init_student(
        self, key: jax.Array, state: PateState, pool: chex.ArrayTree
    ) -> StudentState:
        """Initialises a student on the answers so far. More students cost no more privacy.

        From a template it makes a template, with one example for each of its queries.

        Args:
          key: The public key of its weights.
          pool: The public rows that the queries were about: `x`, if `init` got no pool.
        """
        _check_concrete(state, pool)
        randomness.check_public(key)
        if state.ledger and not np.any(jax.tree.leaves(state.ledger)):  # It is blank.
            rows = labels = np.zeros(len(state.queries), np.int32)
            pool = training.example_batch(pool)
        else:
            pool = pate_pool.checked_rows(pool, "pool's rows")
            rows, labels = self._answered(state, pool)
        examples = jax.tree.map(jnp.asarray, (shapes.take(pool, rows), labels))
        train = jax.jit(self.student.init)(key, examples, {"pool": pool})
        logits = jax.eval_shape(self.student.output, train, examples[0])
        _check_logits(logits, len(rows), self.num_classes)
        return StudentState(
            account=state.account,
            accountant=state.accountant,
            ledger=state.ledger,
            train=train,
            examples=examples,
            taken=jnp.int32(0),
        )

    def _answered(
        self, state: PateState, pool: chex.ArrayTree
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows of the pool that have an answer, and their answers."""
        is_marked = state.pool_mark is not None and np.any(state.pool_mark)
        if is_marked and np.any(state.pool_mark != pate_pool.digest(pool)):
            raise errors.SettingsError(
                "The student is public, so give it the pool that init got, and never x."
            )
        queries = shapes.row_numbers(
            np.asarray(state.queries), training.count_rows(pool)
        )
        rows, labels = answered(queries, np.asarray(state.labels), self.num_classes)
        if not len(rows):
            raise errors.SettingsError(
                "No query has been answered, so there is no student. Call ask first."
            )
        return rows, labels

    def step(
        self, state: StudentState, pool: chex.ArrayTree | None = None
    ) -> tuple[StudentState, training.StepInfo]:
        """Trains the student on a batch of its examples. FixMatch needs the `pool` too.

        After `student.steps` of them it returns `state` as it is, and a loss of 0.
        With `axis_name`, give every device the same state and the whole pool.
        """
        return self._compiled_step(state, pool)

    @functools.cached_property
    def _compiled_step(self) -> Callable[..., tuple[StudentState, training.StepInfo]]:
        return jax.jit(functools.partial(parallel.step_on_any_mesh, self._step))

    def _step(
        self, state: StudentState, pool: chex.ArrayTree | None
    ) -> tuple[StudentState, training.StepInfo]:
        check_restored(state)
        if self.student.step is None:
            return state, training.StepInfo(jnp.float32(0))
        shared = None if pool is None else {"pool": pool}
        train, info = self.student.step_with_info(
            state.train, state.taken, state.examples, shared
        )
        goes_on = state.taken < self.student.steps
        idle = state.train, optax.tree.zeros_like(info)
        train, info = optax.tree.where(goes_on, (train, info), idle)
        return state.replace(train=train, taken=state.taken + goes_on), info

    def logits(self, state: StudentState, x: chex.ArrayTree) -> jax.Array:
        """Returns the student's logits in evaluation mode."""
        return self.student.output(state.train, x)


def _seed(key: jax.Array, use: str) -> np.ndarray:
    """Returns one uint32 that `key` draws for this use."""
    return np.asarray(jax.random.bits(randomness.named_key(key, use), (), jnp.uint32))


def refuse_beside_members(
    who: str, models: tuple[training.Model | training.Member, ...], **settings: object
) -> None:
    """Raises if a setting is given for `models` that are all members, which would ignore it."""
    given = [name for name, value in settings.items() if value is not None]
    if given and all(isinstance(model, training.Member) for model in models):
        raise errors.SettingsError(
            f"{given[0]} would have no effect on {who}, since a Member brings its own "
            "training. Build that into the Member, or give a model."
        )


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
    teacher_steps: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    axis_name: parallel.AxisName = None,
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
      teacher_steps: The training steps of a teacher that is a model; by default, 200.
      steps: The training steps of a student that is a model; by default, 1,000.
      batch_size: The rows of each of those steps, on all devices together; by default, 64.
      axis_name: For a student that is a model, the axis of a `pmap` or `shard_map` whose
        devices share each of its batches. `jit` on a mesh needs none.
    """
    refuse_beside_members("the teachers", (teacher,), teacher_steps=teacher_steps)
    refuse_beside_members("the student", (student,), steps=steps, axis_name=axis_name)
    refuse_beside_members(
        "either model", (teacher, student), optimizer=optimizer, batch_size=batch_size
    )

    def member(
        model: training.Model | training.Member,
        steps: int,
        axis_name: parallel.AxisName = None,
    ) -> training.Member:
        if isinstance(model, training.Member):
            return model
        trainer = training.Trainer(
            training.as_module(model),
            optimizer or optax.adam(3e-3),
            optax.softmax_cross_entropy_with_integer_labels,
            axis_name=axis_name,
        )
        size = 64 if batch_size is None else batch_size
        return members.supervised(trainer, steps=steps, batch_size=size)

    budget = accounting.Budget(epsilon, delta)
    return PateMethod(
        teacher=member(teacher, 200 if teacher_steps is None else teacher_steps),
        student=member(student, 1000 if steps is None else steps, axis_name),
        aggregator=aggregator,
        accountant=accounting.Accountant(
            protect, "replace-one", budget, _composition(aggregator, delta)
        ),
        num_teachers=num_teachers,
        num_classes=num_classes,
    )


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
    voting.check_teachers(aggregator, teachers)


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
