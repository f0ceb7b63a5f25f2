"""ALIBI, Additive Laplace with Iterative Bayesian Inference (Malek et al., 2021).

1. Randomize, once: release o = one_hot(y) + Laplace noise, for each label y.
2. At each step, take the model's own prediction as the prior p(y = c), and infer the
   posterior p(y = c | o), in proportion to p(o | y = c) p(y = c).
3. Descend on the cross-entropy against that posterior.

`Alibi.init` is the first step and `Alibi.step` the other two. The gradient of that
cross-entropy is that of -log sum_c p(o | c) p(c), which is `mechanisms.marginal_loss`.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from labeldp_jax import accounting, mechanisms, training
from labeldp_jax.accounting.ledger import blank, lane_kinds
from labeldp_jax.errors import SettingsError
from labeldp_jax.mechanisms import by_lane
from labeldp_jax.mechanisms.post_processing import check_post_processing
from labeldp_jax.mechanisms.protocol import Likelihood
from labeldp_jax.methods import alibi_parts
from labeldp_jax.training import parallel
from labeldp_jax.training.trainer import Augment, Loss, Mix

_Targets = tuple[chex.ArrayTree, ...]
"""A batch's release and rows, and a prior's input."""


class AlibiState(NamedTuple):
    """The state of an `alibi` run: the train state, the noisy labels and their ledger.

    It holds no true label and no secret key.
    """

    train: training.TrainState
    release: jax.Array
    ledger: accounting.Ledger | None

    def guarantee(self, delta: float | None = None) -> accounting.Guarantee:
        """Returns the guarantee of the ledger: for a `stack`, of all its lanes together."""
        return alibi_parts.guarantee(self.ledger, delta)

    def replace(self, **fields: object) -> "AlibiState":
        """Returns a copy with these fields changed."""
        return self._replace(**fields)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, eq=False)
class _Loss:
    """Maps logits and `_Targets` to each row's loss. See `alibi` for the fields."""

    mechanism: Likelihood
    post_processing: str
    loss: Callable[[jax.Array, jax.Array], jax.Array] | None
    prior: Callable[[jax.Array, chex.ArrayTree], jax.Array] | None

    def __call__(self, logits: jax.Array, targets: _Targets) -> jax.Array:
        if self.prior is not None:
            posterior = _posterior(self.mechanism, self.prior, logits, targets)
            return optax.softmax_cross_entropy(logits, posterior)
        if self.loss is not None:
            return self.loss(logits, self.mechanism.log_likelihood(targets[0]))
        loss = mechanisms.release_loss(self.mechanism, self.post_processing)
        return loss(logits, targets)  # type: ignore[arg-type]


def _posterior(
    mechanism: Likelihood,
    prior: Callable[[jax.Array, chex.ArrayTree], jax.Array] | None,
    logits: jax.Array,
    targets: _Targets,
) -> jax.Array:
    """Returns [rows, classes] of the chances of each true class, without a gradient."""
    log_prior = logits if prior is None else prior(logits, targets[2])
    alibi_parts.check_prior(log_prior, logits.shape)
    log_likelihood = mechanism.log_likelihood(targets[0])
    return jax.lax.stop_gradient(jax.nn.softmax(log_prior + log_likelihood))


def posterior_loss_of(mechanism: Likelihood) -> Loss:
    """Returns ALIBI's usual loss, for a trainer whose steps may be given a prior."""
    return _Loss(mechanism, "posterior", None, None)


def _with_given_prior(loss: Loss) -> _Loss:
    """Returns the loss whose prior blends the logits with those that the targets hold."""
    is_usual = isinstance(loss, _Loss) and loss.post_processing == "posterior"
    if not (isinstance(loss, _Loss) and is_usual and loss.loss is loss.prior is None):
        raise SettingsError(
            "prior_logits need the usual posterior. Build the method without "
            "post_processing, loss and prior."
        )
    return dataclasses.replace(
        loss, prior=lambda logits, given: alibi_parts.blend(logits, *given)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Alibi:
    """The method that `alibi` returns: `init` randomizes the labels, and `step` trains on them."""

    trainer: training.Trainer
    mechanism: mechanisms.Randomizer

    def init(
        self,
        key: jax.Array,
        noise_key: jax.Array,
        x: chex.ArrayTree,
        y: np.ndarray | jax.Array | jax.ShapeDtypeStruct,
        *,
        ledger: accounting.Ledger | None = None,
    ) -> AlibiState:
        """Randomizes the labels, once, and initialises the model.

        To train several models on one release, vmap over `key` alone. For several
        releases, call it for each and `stack` the states.

        Args:
          key: The public key of weights, dropout and augmentation.
          noise_key: A fresh `secret_key()`. Any other key makes the run repeatable
            and marks the guarantee as not secret.
          x: The features: any pytree of arrays, or of `jax.ShapeDtypeStruct`s, with a
            first axis of rows. Their order is treated as public, like their values.
          y: The labels, from 0 to `num_classes - 1`. With a `jax.ShapeDtypeStruct`
            nothing is drawn, and the result is only a template to restore into.
          ledger: What these labels have cost so far, and any budget.
        """
        train, rows = alibi_parts.first_train_state(
            self.trainer, self.mechanism.num_classes, key, noise_key, x, y
        )
        if isinstance(y, jax.ShapeDtypeStruct):
            return AlibiState(train, self._zeros(rows), blank("label", "replace-one"))
        kind = by_lane.kind(self.mechanism)
        released = alibi_parts.release(self.mechanism, noise_key, y, ledger, kind=kind)
        return AlibiState(train, *released)

    def _zeros(self, rows: int) -> jax.Array:
        """Returns zeros in the form of a release."""
        labels = jax.ShapeDtypeStruct((rows,), jnp.int32)
        form = jax.eval_shape(self.mechanism.randomize, jax.random.key(0), labels)
        return jnp.zeros(form.shape, form.dtype)

    def step(
        self,
        state: AlibiState,
        x: chex.ArrayTree,
        rows: jax.Array,
        *,
        prior_logits: jax.Array | None = None,
        prior_weight: ArrayLike = 1.0,
    ) -> tuple[AlibiState, training.StepInfo]:
        """Trains on the batch `x`, which is `rows` of the features given to `init`.

        A row number out of range is an error. Under `jit`, where none can be raised, it
        makes the loss and the gradient NaN.

        The info's `figures["entropy"]` is the mean entropy of the posteriors, in nats.

        Args:
          prior_logits: float[batch, classes] from another model that has seen no true
            label, such as a linear head that was fitted to `state.release`.
          prior_weight: Their share of the posterior's log-prior, from 0 to 1. The model's
            own prediction has the rest. `handover` gives a schedule for it.
        """
        alibi_parts.check_single(state.train)
        variants, is_own = self._variants(state.ledger)
        training.check_rows(rows, len(state.release))
        given = None
        if prior_logits is not None:
            shape = (len(rows), self.mechanism.num_classes)
            given = alibi_parts.prior_of_rows(prior_logits, prior_weight, shape)
        train, info = parallel.step_on_any_mesh(
            lambda *arrays: self._step(variants, *arrays),
            state.train,
            jnp.asarray(state.release),
            x,
            jnp.asarray(rows),
            is_own,
            given,
        )
        return state._replace(train=train), info

    def _step(
        self,
        variants: tuple[mechanisms.Randomizer, ...],
        train: training.TrainState,
        release: jax.Array,
        x: chex.ArrayTree,
        rows: jax.Array,
        is_own: jax.Array | None,
        given: tuple[jax.Array, jax.Array] | None,
    ) -> tuple[training.TrainState, training.StepInfo]:
        mechanism = variants[0] if is_own is None else by_lane.ByLane(variants, is_own)
        loss, prior = self.trainer.loss, None
        if given is not None:
            loss = _with_given_prior(loss)
        if isinstance(loss, _Loss):
            loss, prior = dataclasses.replace(loss, mechanism=mechanism), loss.prior
        rows = rows.astype(int)
        one_or_nan = alibi_parts.nan_unless_in_range(rows, len(release))

        def checked_loss(logits: jax.Array, targets: _Targets) -> jax.Array:
            return loss(logits, targets) * one_or_nan

        def measure(logits: jax.Array, targets: _Targets) -> dict[str, jax.Array]:
            posterior = _posterior(mechanism, prior, logits, targets)
            return {"entropy": jax.scipy.special.entr(posterior).sum(-1)}

        targets: _Targets = (release[rows], rows)
        if prior is not None:
            targets += (x if given is None else given,)
        trainer = dataclasses.replace(self.trainer, loss=checked_loss)
        return trainer.step(train, x, targets, measure=measure)

    def logits(self, state: AlibiState, x: chex.ArrayTree) -> jax.Array:
        """Returns the model's logits in evaluation mode."""
        return self.trainer.logits(state.train, x)

    def _variants(
        self, ledger: accounting.Ledger | None
    ) -> tuple[tuple[mechanisms.Randomizer, ...], jax.Array | None]:
        """Returns the mechanisms of a state's lanes, and if several, a mask of this lane's.

        It raises if the ledger shows that another mechanism made a release.
        """
        if ledger is None:  # A checkpoint that holds no ledger states no guarantee.
            return (self.mechanism,), None
        kinds, is_own = lane_kinds(ledger)
        if kinds and not isinstance(self.trainer.loss, _Loss):
            raise SettingsError(
                "These lanes have different mechanisms, and the trainer's loss knows "
                "one. Build the method with alibi(loss=...)."
            )
        if kinds:
            return tuple(by_lane.variant_of(self.mechanism, *k) for k in kinds), is_own
        alibi_parts.check_paid(ledger, self.mechanism)
        return (self.mechanism,), None


def alibi(
    model: training.Model,
    optimizer: optax.GradientTransformation,
    mechanism: mechanisms.Randomizer,
    *,
    post_processing: str = "posterior",
    loss: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    prior: Callable[[jax.Array, chex.ArrayTree], jax.Array] | None = None,
    ema_decay: float = 0.0,
    augment: Augment | None = None,
    mix: Mix | None = None,
    bfloat16: bool = False,
    axis_name: str | tuple[str, ...] | None = None,
) -> Alibi:
    """Builds ALIBI, which trains a model on labels that were each randomized once.

    ALIBI is Additive Laplace with Iterative Bayesian Inference (Malek et al., 2021). By
    default the target at each step is the posterior over the true class, given the
    noisy label and the model's own prediction. `mechanism` may be any `Randomizer`.

    Give at most one of `post_processing`, `loss` and `prior`. None of them sees a true
    label, so none affects the guarantee. The other keywords are those of `training.Trainer`.

    >>> import labeldp_jax as ldp
    >>> x, y = ldp.data.read("digits").train
    >>> method = alibi(ldp.models.MLP(10), optax.adamw(1e-3),
    ...                ldp.mechanisms.Laplace(epsilon=2.0, num_classes=10))
    >>> state = method.init(jax.random.key(0), ldp.secret_key(), x, y)
    >>> rows = jnp.arange(64)
    >>> state, info = jax.jit(method.step)(state, x[rows], rows)
    >>> print(state.guarantee())
    epsilon = 2, delta = 0 for each label (replace-one)

    Args:
      post_processing: One of `mechanisms.POST_PROCESSINGS`.
      loss: Maps the logits and the log-likelihood of the noisy labels, both [rows,
        classes], to each row's loss, as `posterior_loss` does.
      prior: Maps the logits and the batch's features to the logits of the prior,
        [rows, classes] or [classes], in place of the model's own prediction.
    """
    mechanisms.checked_randomizer(mechanism)
    check_post_processing(post_processing, mechanism)
    functions = [function for function in (loss, prior) if function is not None]
    if len(functions) + (post_processing != "posterior") > 1:
        raise SettingsError("Give only one of post_processing, loss and prior.")
    if not all(map(callable, functions)):
        raise SettingsError("Give loss or prior as a function of the logits.")
    return Alibi(
        training.Trainer(
            training.as_module(model),
            optimizer,
            _Loss(mechanism, post_processing, loss, prior),
            ema_decay,
            augment,
            mix,
            bfloat16=bfloat16,
            axis_name=axis_name,
        ),
        mechanism,
    )
