"""Hot PATE (Cohen et al., arXiv 2312.02132) as an `init` and a pure step for one token.

1. Each record goes to one teacher, which gives a distribution of the next token.
2. Coordinated sampling: all teachers add one Gumbel vector to their logits, and vote for
   the largest sum. Each vote has its teacher's law, yet like teachers agree.
3. The aggregator adds noise to the histogram of votes, and releases a token or fails.

Whatever the Gumbel vector is, a record moves at most one vote. So that vector may be
public, and an attempt costs what a query of ordinary PATE does.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from labeldp_jax import accounting, errors, mechanisms, randomness
from labeldp_jax.accounting import traces
from labeldp_jax.accounting.guarantee import Unit
from labeldp_jax.accounting.ledger import charge
from labeldp_jax.mechanisms import NO_ANSWER, Answers
from labeldp_jax.methods import one_noise, sweeps
from labeldp_jax.methods.hot_pate.design import Design, choose
from labeldp_jax.methods.hot_pate.language_models import Logits
from labeldp_jax.methods.state import STATIC, State, checked_key, mark
from labeldp_jax.runtime import hosts

# They are counted in int32, and each number has its own noise.
_MAX_ATTEMPTS = 2**31 - 1
_CHARGED_ONCE = (
    "Under vmap, or in a loop that does not carry the state, many tokens would be "
    "charged as one. Pass each ask the last one's state, as jax.lax.scan does."
)
_refuse_vmap = traces.vmap_guard(_CHARGED_ONCE)


@jax.jit
def _attempt_keys(keys: tuple[jax.Array, ...], attempt: jax.Array) -> list[jax.Array]:
    return [jax.random.fold_in(key, attempt) for key in keys]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class HotPateState(State):
    """The state of a `hot_pate` run: its two keys and its account.

    Its `noise_key` is PRIVATE, and the guarantee covers all the rest. Orbax and
    `flax.serialization` save it without that key, and restore it with a fresh one.

    Attributes:
      key: The public source of the teachers' sampling.
      noise_key: The source of all noise. Whoever has it can remove the noise.
      ledger: The account, in which all the attempts are charged from the start.
      taken: The attempts so far.
      left: The attempts, or under target charging the hits, that are still paid for.
      charges_mark: A digest of the noise that was paid for, with which alone it answers.
      epsilon: The budget of these attempts.
    """

    key: jax.Array
    noise_key: jax.Array | None = dataclasses.field(repr=False)
    ledger: accounting.Ledger
    taken: jax.Array
    left: jax.Array
    charges_mark: jax.Array
    epsilon: float = dataclasses.field(metadata=STATIC)

    def guarantee(self, delta: float | None = None) -> accounting.Guarantee:
        """Returns the ledger's guarantee: at the budget's delta, at least the whole budget."""
        total = self.ledger.guarantee(delta)
        if delta is not None:
            return total
        return dataclasses.replace(total, epsilon=max(total.epsilon or 0, self.epsilon))


@dataclasses.dataclass(frozen=True, eq=False)
class HotPateMethod:
    """The method that `hot_pate` returns.

    `init` pays for all the attempts, `shard` gives the teachers their records, and `ask`
    makes one.
    """

    design: Design
    protect: Unit = "record"
    coordinated: bool = True
    temperature: float = 1.0
    _paid: accounting.Ledger = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        errors.positive("temperature", self.temperature)
        if self.protect not in ("record", "user"):
            raise errors.SettingsError(
                f"protect must be record or user, got {self.protect!r}."
            )
        empty = accounting.Ledger(self.protect, "add-remove", self.design.budget)
        paid = empty.add_all(self.design.charges, secret_noise=True)
        object.__setattr__(self, "_paid", paid)

    def shard(
        self,
        state: HotPateState,
        records: Sequence[str],
        users: ArrayLike | None = None,
    ) -> list[str]:
        """Returns each teacher's records, one a line and in a random order. They are PRIVATE.

        Each record, or each user, draws its teacher alone. Shards of equal size would
        couple them: one more record would move others.

        Args:
          state: What `init` returned. The guarantee needs its noise key to draw the shards.
          users: Each record's user, if users are protected.
        """
        count = len(records)
        if (users is not None) != (self.protect == "user"):
            raise errors.SettingsError("Give users together with protect='user'.")
        owners = np.arange(count) if users is None else np.asarray(users)
        if owners.shape != (count,):
            raise errors.DataError(f"Give one user for each of {count} records.")
        owners = np.unique(owners, return_inverse=True)[1]
        teachers = self.design.num_teachers
        shard_key = randomness.named_key(_noise_key(state), "teachers")
        teacher_key, order_key = jax.random.split(shard_key)
        draws = np.asarray(jax.random.randint(teacher_key, (count,), 0, teachers))
        shards: list[list[str]] = [[] for _ in range(teachers)]
        for row in randomness.permutation(order_key, count):
            shards[draws[owners[row]]].append(records[row])
        return ["\n".join(shard) for shard in shards]

    def init(
        self,
        key: jax.Array,
        noise_key: jax.Array,
        *,
        ledger: accounting.Ledger | None = None,
    ) -> HotPateState:
        """Charges all the attempts to a ledger, and returns the state before the first.

        Args:
          key: The public key of the teachers' sampling.
          noise_key: A fresh `secret_key()`. Any other key makes the run repeatable
            and marks the guarantee as not secret.
          ledger: What these records have cost so far, and any budget.
        """
        traces.check_eager_init()
        hosts.check_alone("init")
        return self.begin(key, randomness.named_key(noise_key, "counts"), ledger)

    def begin(
        self,
        key: jax.Array,
        noise_key: jax.Array,
        ledger: accounting.Ledger | None = None,
    ) -> HotPateState:
        """Starts a run from a `noise_key` that is used nowhere else."""
        randomness.check_public(key)
        ledger = ledger or accounting.Ledger(
            self.protect, "add-remove", self.design.budget
        )
        if (ledger.protects, ledger.neighbours) != (self.protect, "add-remove"):
            raise errors.SettingsError(
                f"This run protects a {self.protect} that is added or removed. Give a "
                "ledger that does."
            )
        # If a key is used again, two noises that differ only in scale would cancel.
        use = (
            f"{ledger.entries + self._paid.entries} {jax.random.key_data(key).tolist()}"
        )
        noise_key = randomness.named_key(noise_key, use)
        for event, count in self._paid.entries:
            ledger = charge(
                ledger,
                event,
                count=count,
                secret_noise=randomness.is_secret(noise_key),
                run=sweeps.run_mark(noise_key, jax.random.key_data(key)),
            )
        return HotPateState(
            key=key,
            noise_key=noise_key,
            ledger=ledger,
            charges_mark=jnp.asarray(self._mark),
            epsilon=self.design.budget.epsilon,
            taken=jnp.int32(0),
            left=jnp.int32(min(self.design.paid_for, _MAX_ATTEMPTS)),
        )

    def ask(
        self,
        state: HotPateState,
        logits: Logits | list[Logits],
        public: Logits | None = None,
    ) -> tuple[HotPateState, Answers]:
        """Makes one attempt at the next token, and charges it to the account.

        The answer's `labels` is the teachers' token, if `from_teachers` is true. After a
        failure it is the public model's, or else `NO_ANSWER`. Once `state.left` is 0, it
        returns `state` as it is, and `NO_ANSWER`.

        The account pays for one chain of states. Asking from a state a second time
        repeats its noise: with the same logits that gives the same answer, but with
        others it is a release that nothing paid for. Keep only one.

        Args:
          logits: [teachers, vocabulary], or a list of chunks of those rows, which may
            lie on different devices. It takes on trust that a record reaches one row.
          public: [vocabulary] of logits that depend on no record. They are sampled with
            the same Gumbel vector, and cast no vote.
        """
        if not isinstance(state.taken, jax.core.Tracer) and traces.may_repeat():
            raise errors.SettingsError(_CHARGED_ONCE)
        one_noise.check_devices("Ask once, outside the map, with all teachers' logits.")
        chunks = logits if isinstance(logits, list) else [logits]
        self._check_shapes(chunks, public)
        self._check_paid(state)
        key, noise_key = _attempt_keys((state.key, _noise_key(state)), state.taken)
        votes = [self._vote(key, index, chunk) for index, chunk in enumerate(chunks)]
        public_token = None if public is None else self._vote(key, len(chunks), public)
        # The votes of different devices meet on the host. A trace passes through.
        votes, public_token = jax.device_get((votes, public_token))
        return self._compiled_aggregate(state, noise_key, votes, public_token)

    def _vote(self, key: jax.Array, chunk: int, logits: Logits) -> jax.Array:
        """Samples a token from each row of [..., vocabulary]."""
        if self.coordinated:
            return mechanisms.coordinated_votes(key, logits, self.temperature)
        chunk_key = jax.random.fold_in(key, chunk)
        return mechanisms.independent_votes(chunk_key, logits, self.temperature)

    def _aggregate(
        self,
        state: HotPateState,
        noise_key: jax.Array,
        votes: list[jax.Array],
        public_token: jax.Array | None,
    ) -> tuple[HotPateState, Answers]:
        """Releases a token from the noisy histogram of `votes`, if the attempt is paid for."""
        design = self.design
        histogram = jnp.zeros((1, design.vocabulary), jnp.int32)
        histogram = _refuse_vmap(histogram.at[0, jnp.concatenate(votes)].add(1))
        token = design.aggregator.aggregate(noise_key, histogram).labels[0]

        fallback = NO_ANSWER if public_token is None else public_token
        is_paid = (state.left > 0) & (state.taken < _MAX_ATTEMPTS)
        is_paid &= (state.charges_mark == self._mark).all()
        is_hit = is_paid & (token != NO_ANSWER)
        if design.charges_hits:
            # Failing and agreeing with the public model are one outcome, which is free.
            is_hit &= token != fallback
        token = jnp.where(is_hit, token, jnp.where(is_paid, fallback, NO_ANSWER))
        cost = is_hit if design.charges_hits else is_paid
        after = state.replace(taken=state.taken + is_paid, left=state.left - cost)
        return after, _refuse_vmap(Answers(token, is_hit))

    @functools.cached_property
    def _compiled_aggregate(self) -> Callable[..., tuple[HotPateState, Answers]]:
        return jax.jit(self._aggregate)

    def _check_shapes(self, chunks: list[Logits], public: Logits | None) -> None:
        teachers, vocabulary = self.design.num_teachers, self.design.vocabulary
        shapes = [np.shape(chunk) for chunk in chunks]
        are_rows = all(shape[1:] == (vocabulary,) for shape in shapes)
        if not are_rows or sum(shape[0] for shape in shapes) != teachers:
            raise errors.DataError(
                f"Give an array of logits of shape {(teachers, vocabulary)}, with a row "
                f"for each teacher, or a list of its chunks; got {shapes[:3]}."
            )
        if public is not None and np.shape(public) != (vocabulary,):
            raise errors.DataError(
                f"The public logits must be one row of {vocabulary}, "
                f"got the shape {list(np.shape(public))}."
            )

    @functools.cached_property
    def _mark(self) -> np.ndarray:
        return mark(f"{self.protect} {self._paid.entries}".encode())

    def _check_paid(self, state: HotPateState) -> None:
        """Raises if the state visibly has not paid for this method's attempts."""
        paid = dict(state.ledger.entries)
        is_paid = all(paid.get(event, 0) >= n for event, n in self._paid.entries)
        if not isinstance(state.charges_mark, jax.core.Tracer):
            is_paid &= np.array_equal(state.charges_mark, self._mark)
        if not is_paid or state.ledger.protects != self.protect:
            raise errors.SettingsError(
                "This state's ledger has not paid for this method's attempts. Ask with "
                "the settings that began it."
            )


def _noise_key(state: HotPateState) -> jax.Array:
    return checked_key(state.noise_key, must_be_secret=state.ledger.secret_noise)


def hot_pate(
    *,
    num_teachers: int,
    vocabulary: int,
    attempts: int,
    epsilon: float,
    delta: float = 0.0,
    protect: Unit = "record",
    aggregator: str | mechanisms.Aggregator = "plurality",
    noise: str | None = None,
    threshold: float | None = None,
    max_hits: int | None = None,
    coordinated: bool = True,
    temperature: float = 1.0,
) -> HotPateMethod:
    """Builds Hot PATE (Cohen et al., arXiv 2312.02132), which releases one token at a time.

    Teachers with disjoint records sample the next token with shared randomness, and an
    aggregator adds noise to their votes. `labeldp_jax.generate` drives this method, and
    describes the arguments from `aggregator` on.

    >>> import labeldp_jax as ldp
    >>> method = hot_pate(num_teachers=200, vocabulary=4, attempts=8, epsilon=4, delta=1e-5)
    >>> logits = jnp.log(jnp.array([[0.5, 0.5, 0, 0]] * 200))
    >>> state = method.init(jax.random.key(0), ldp.secret_key())
    >>> state, answers = jax.lax.scan(lambda s, _: method.ask(s, logits), state, length=10)
    >>> int(answers.from_teachers.sum()), answers.labels[8:].tolist()
    (8, [-1, -1])
    >>> print(state.guarantee())
    epsilon = 4, delta = 1e-05 for each record (add-remove)

    Args:
      num_teachers: The number of teachers, fixed in advance. Those without records vote too.
      vocabulary: The number of tokens.
      attempts: How many to pay for, failures included. The noise is calibrated to them;
        or, under target charging, to `max_hits`, and the attempts are then unlimited.
      epsilon: With `delta`, what all the attempts cost.
      protect: "record" or "user", added or removed.
    """
    design = choose(
        epsilon=epsilon,
        delta=delta,
        teachers=errors.integer("num_teachers", num_teachers, 1),
        vocabulary=errors.integer("vocabulary", vocabulary, 1),
        attempts=errors.integer("attempts", attempts, 1),
        aggregator=aggregator,
        noise=noise,
        threshold=threshold,
        max_hits=None if max_hits is None else errors.integer("max_hits", max_hits, 1),
    )
    return HotPateMethod(design, protect, coordinated, temperature)
