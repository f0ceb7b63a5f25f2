"""Trains a network by ALIBI on a release that exists already: from a prior, or in rounds.

At a small epsilon a network's first guesses are a poor prior, and it fits the noise before
it improves on them. Any model that was fitted to the same release is a better start, and
costs no privacy.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from scipy import optimize, special

from labeldp_jax import array_ops, errors, mechanisms, training
from labeldp_jax.base import Json, Progress
from labeldp_jax.learners import Fitted, Learner, search
from labeldp_jax.learners.minibatch import NetworkLearner, Validate
from labeldp_jax.learners.targets import CountTargets, RowTargets
from labeldp_jax.learners.validation import ClassValidation
from labeldp_jax.methods import alibi_parts
from labeldp_jax.methods.alibi import Alibi, AlibiState, posterior_loss_of
from labeldp_jax.methods.alibi_on_counts import AlibiOnCountsState, first_state
from labeldp_jax.methods.alibi_on_counts import loss as loss_on_counts
from labeldp_jax.methods.alibi_on_counts import step as step_on_counts
from labeldp_jax.models import FastCNN
from labeldp_jax.randomness import named_key
from labeldp_jax.training import loop
from labeldp_jax.training.trainer import StepInfo, TrainState

# How much surer than the first prior each round's is made, as a factor on its odds.
_ODDS = (1.0, 1.7, 2.4)
_LATER_RATE = 2 / 3
_SAMPLE_ROWS = 10_000


class _OnCounts(NamedTuple):
    """What a step on counts changes, in the form that the loop takes."""

    train: TrainState
    predictions: jax.Array
    moments: jax.Array

    @property
    def average(self) -> training.Variables:
        return self.train.average


@dataclasses.dataclass(frozen=True)
class RoundProgress(Progress):
    """Reports one round as a part of the whole run."""

    whole: Progress
    title: str
    epochs_before: int
    steps_before: int
    steps: int

    def say(self, text: str) -> None:
        self.whole.say(f"{self.title}, {text}")

    def status(self, text: str) -> None:
        self.whole.status(f"{self.title}, {text}")

    def record(self, figures: Json) -> None:
        self.whole.record(figures | {"epoch": figures["epoch"] + self.epochs_before})

    def bar(  # type: ignore[override]
        self, title: str, total: int, done: int = 0
    ) -> contextlib.AbstractContextManager[Callable[[], None]]:
        return self.whole.bar(title, self.steps, self.steps_before + done)


def _confidence(logits: np.ndarray) -> float:
    return float(special.softmax(logits, axis=-1).max(-1).mean())


def recalibrated(logits: np.ndarray, like: np.ndarray, odds: float) -> np.ndarray:
    """Scales and shifts `logits` to the class shares of `like`, and `odds` times its confidence.

    A network is too sure of the rows that it trained on, and its large classes would grow
    from round to round. Confidence is the mean chance of the likeliest class.
    """
    shares = special.softmax(like, axis=-1).mean(0) + 1e-9
    chance = _confidence(like)
    wanted = odds * chance / (odds * chance + 1 - chance)
    sample = logits[:: max(1, len(logits) // _SAMPLE_ROWS)]
    counted = np.full(len(sample), 1 / len(sample))

    def scaled(log_gain: float, rows: np.ndarray) -> np.ndarray:
        gain = np.exp(log_gain)
        return gain * rows + search.matching_shift(gain * sample, counted, shares)

    found = optimize.minimize_scalar(
        lambda log_gain: abs(_confidence(scaled(log_gain, sample)) - wanted),
        bounds=(-2, 2),
        options={"xatol": 1e-2},
    )
    return scaled(found.x, logits).astype(np.float32)


def _mechanism_of(targets: RowTargets) -> mechanisms.Randomizer | None:
    """Returns what randomized the targets' labels, if they are classes with noise."""
    validation = targets.validation
    mechanism = isinstance(validation, ClassValidation) and validation.mechanism
    return mechanism if isinstance(mechanism, mechanisms.Randomizer) else None


def _posteriors(targets: RowTargets | CountTargets, logits: np.ndarray) -> np.ndarray:
    """Returns [rows of the features, classes]; a row that was not counted keeps its prior."""
    if isinstance(targets, CountTargets):
        log_likelihood = np.zeros_like(logits)
        log_likelihood[targets.rows] = mechanisms.count_log_likelihood(
            targets, targets.counts, targets.bags, logits[targets.rows]
        )
    else:
        mechanism = cast(mechanisms.Randomizer, _mechanism_of(targets))
        release = cast(tuple[np.ndarray, np.ndarray], targets.values)[0]
        log_likelihood = np.asarray(mechanism.log_likelihood(jnp.asarray(release)))
    return special.softmax(logits + log_likelihood, axis=-1).astype(np.float32)


def _check_prior(
    prior: np.ndarray, rows: int, targets: RowTargets | CountTargets
) -> None:
    if prior.shape != (shape := (rows, targets.num_outputs)):
        raise errors.DataError(
            f"Give the prior as logits of shape {shape}, with a row for each row of the "
            f"features; got {prior.shape}."
        )
    if isinstance(targets, CountTargets):
        return
    if targets.is_flat or _mechanism_of(targets) is None:
        raise errors.SettingsError(
            "A prior needs noisy classes, with the post-processing posterior."
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AlibiLearner(NetworkLearner):
    """The `Learner` that `alibi_learner` returns."""

    takes: ClassVar = (RowTargets, CountTargets)

    prior: np.ndarray | None = dataclasses.field(default=None, repr=False)
    rounds: int = 1

    def _train(
        self,
        key: jax.Array,
        x: np.ndarray,
        targets: RowTargets | CountTargets,
        validate: Validate | None,
    ) -> loop.Trained:
        if self.prior is not None:
            _check_prior(self.prior, len(x), targets)
        if self.rounds > 1:
            return self._in_rounds(key, x, targets, validate)
        run = functools.partial(
            loop.run_epochs,
            recipe=self.recipe,
            key=key,
            x=x,
            targets=(np.arange(len(x), dtype=np.int32), self.prior),
            rows=targets.rows,
            validate=validate,
            store=self.store,
            name=targets.name,
            progress=self.progress,
        )
        if isinstance(targets, CountTargets):
            return self._on_counts(run, key, x, targets)
        if (mechanism := _mechanism_of(targets)) is None:
            return super()._train(key, x, targets, validate)
        return self._on_labels(run, key, x, targets, mechanism)

    def _weight(self, rows: int) -> optax.Schedule:
        return alibi_parts.handover(
            self.recipe.epochs * self.recipe.steps_per_epoch(rows)
        )

    def _on_labels(
        self,
        run: Callable[..., loop.Trained],
        key: jax.Array,
        x: np.ndarray,
        targets: RowTargets,
        mechanism: mechanisms.Randomizer,
    ) -> loop.Trained:
        loss = None if self.prior is None else posterior_loss_of(mechanism)
        trainer, first = self._begin(key, x, targets, loss)
        method, weight = Alibi(trainer, mechanism), self._weight(len(targets.rows))

        def step(
            train: TrainState,
            release: jax.Array,
            x: jax.Array,
            batch: tuple[jax.Array, jax.Array | None],
        ) -> tuple[TrainState, StepInfo]:
            # The release has been paid for, so the state needs no ledger.
            state, info = method.step(
                AlibiState(train, release, None),
                x,
                batch[0],
                prior_logits=batch[1],
                prior_weight=weight(train.step),
            )
            return state.train, StepInfo(info.loss)  # Unused figures are not computed.

        release = cast(tuple[np.ndarray, np.ndarray], targets.values)[0]
        return run(step, first, constants=release)

    def _on_counts(
        self,
        run: Callable[..., loop.Trained],
        key: jax.Array,
        x: np.ndarray,
        targets: CountTargets,
    ) -> loop.Trained:
        trainer = self.recipe.trainer(self.model, loss_on_counts, len(targets.rows))
        weight = self._weight(len(targets.rows))

        def step(
            changing: _OnCounts,
            release: tuple[jax.Array, jax.Array],
            x: jax.Array,
            batch: tuple[jax.Array, jax.Array | None],
        ) -> tuple[_OnCounts, StepInfo]:
            train, *latest = changing
            state = AlibiOnCountsState(train, *release, *latest, None)  # type: ignore[call-arg, arg-type]
            state, info = step_on_counts(
                trainer, targets, state, x, *batch, weight(train.step)
            )
            changed = _OnCounts(state.train, state.predictions, state.moments)
            return changed, StepInfo(info.loss)

        # The rows that were not counted lie in a further bag, which no step reads.
        bags = np.full(len(x), len(targets.counts))
        bags[targets.rows] = targets.bags
        counts = np.pad(targets.counts, ((0, 1), (0, 0)))
        state = first_state(jax.jit(trainer.init)(key, x[:2]), counts, bags, None)
        if self.prior is not None:
            state = state.with_predictions(self.prior)
        first = _OnCounts(state.train, state.predictions, state.moments)
        return run(step, first, constants=(state.release, state.bags))

    def _in_rounds(
        self,
        key: jax.Array,
        x: np.ndarray,
        targets: RowTargets | CountTargets,
        validate: Validate | None,
    ) -> loop.Trained:
        """Trains each round on fixed posteriors, whose prior is the round before."""
        prior = cast(np.ndarray, self.prior)
        steps = self.recipe.steps_per_epoch(len(targets.rows))
        so_far = loop.Trained({}, 0, [])
        # Predicting on shifted views would add a third to the time of each round.
        is_fast = isinstance(self.model, FastCNN)
        unshifted = self.model.clone(shift=False) if is_fast else self.model

        def posteriors(number: int) -> np.ndarray:
            if not number:
                return _posteriors(targets, prior)
            logits = training.predict_logits(unshifted, so_far.variables, x)
            odds = _ODDS[min(number, len(_ODDS) - 1)]
            return _posteriors(targets, recalibrated(logits, prior, odds))

        shares = np.array_split(np.arange(self.recipe.epochs), self.rounds)
        for number, epochs in enumerate(shares):
            name, before = f"{targets.name}-round-{number + 1}", int(epochs[0])
            recipe = self._recipe_of_round(number, len(epochs))
            loss = optax.softmax_cross_entropy
            trainer = recipe.trainer(self.model, loss, len(targets.rows))
            round_key = named_key(key, f"round {number}")
            state = jax.jit(trainer.init)(round_key, x[:2])
            if number:
                state = state.starting_from(so_far.variables)
            fixed = functools.partial(posteriors, number)
            trained = training.train(
                trainer,
                recipe,
                round_key,
                x,
                self.store.once(f"{name}-posteriors", fixed),
                rows=targets.rows,
                state=state,
                validate=validate,
                workspace=self.store,
                name=name,
                progress=RoundProgress(
                    self.progress,
                    f"round {number + 1}/{self.rounds}",
                    before,
                    before * steps,
                    self.recipe.epochs * steps,
                ),
            )
            history = [e | {"epoch": e["epoch"] + before} for e in trained.history]
            so_far = loop.Trained(
                trained.variables, before + trained.epoch, so_far.history + history
            )
        return so_far

    def _recipe_of_round(self, number: int, epochs: int) -> training.Recipe:
        recipe = self.recipe.replace(epochs=epochs)
        if not number or not isinstance(recipe.optimizer, str):
            return recipe
        return recipe.replace(learning_rate=_LATER_RATE * recipe.learning_rate)


def check_rounds(rounds: int, epochs: int, *, has_prior: bool) -> int:
    """Returns `rounds`, if each can have an epoch and the first has a prior."""
    rounds = errors.integer("rounds", rounds, 1)
    if rounds > epochs:
        raise errors.SettingsError(
            f"{rounds} rounds need as many epochs or more, but there are {epochs}."
        )
    if rounds > 1 and not has_prior:
        raise errors.SettingsError("Training in rounds needs a prior for the first.")
    return rounds


def alibi_learner(
    model: training.Model,
    recipe: training.Recipe,
    *,
    prior: ArrayLike | None = None,
    rounds: int = 1,
) -> Learner[Fitted]:
    """Returns a learner that trains `model` by ALIBI, on randomized labels or on noisy counts.

    It spends nothing. With one round it drives the steps of `alibi` or `alibi_on_counts`,
    and a prior gives way to the network as `handover` says. With several, the epochs are
    shared among them. Each trains on fixed posteriors, whose prior is the network of the
    round before. For those, `fit` sets the recipe's `mixup` to 0.5.

    >>> import labeldp_jax as ldp
    >>> x, y = ldp.data.read("digits").train
    >>> x = ldp.features.featurizer("whiten").fit(x)(x)
    >>> key, labels = jax.random.key(0), ldp.PrivateLabels(y, ldp.secret_key())
    >>> head = ldp.methods.cluster_counts(key, labels, x, ldp.learners.linear(),
    ...                                   epsilon=1.0, num_classes=10)
    >>> learner = alibi_learner(ldp.models.MLP(10), ldp.training.Recipe(epochs=2),
    ...                         prior=head.logits(x))
    >>> learner.fit(key, x, head.targets).logits(x).shape == (len(x), 10)
    True

    Args:
      prior: float[rows, classes] of logits for all rows of the features, from any model
        that has seen no true label: one that was fitted to the same release, or a public one.
      rounds: More than one needs a prior.
    """
    if prior is not None:
        prior = np.asarray(prior, np.float32)
        array_ops.check_features(prior)
    return AlibiLearner(
        model=training.as_module(model),
        recipe=recipe,
        prior=prior,
        rounds=check_rounds(rounds, recipe.epochs, has_prior=prior is not None),
    )
