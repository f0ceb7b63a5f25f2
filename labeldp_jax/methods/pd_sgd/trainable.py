"""PD-SGD as an `init` and a pure `step`, for a training loop of your own."""

import dataclasses
import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax

from labeldp_jax import accounting, errors, training
from labeldp_jax.mechanisms import PrivacyTest
from labeldp_jax.methods import keyed_state, one_noise
from labeldp_jax.methods.pd_sgd.step import PdInfo, PdSgd
from labeldp_jax.methods.state import checked_key, has_shapes
from labeldp_jax.training import parallel
from labeldp_jax.training.trainer import Augment, Loss


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PdSgdState(keyed_state.KeyedState):
    """The state of a `pd_sgd` run: the weights, the secret noise key and the privacy test.

    All of it is private, except for the last state's `train.average`.

    The defence assumes that nobody learns which steps were rejected, or how many. The
    state is checkpointed as a `DpSgdState` is, without its key.

    Attributes:
      train: The weights and the optimiser's state. Its `step` counts accepted steps.
      noise_key: The source of every batch and all noise.
      taken: The steps so far, accepted or not.
      rows: The number of rows.
      test: What a noisy gradient must pass.
    """

    test: PrivacyTest

    @property
    def ledger(self) -> None:
        """None, since no ledger can state what rows have cost once PD-SGD has read them."""
        return None

    def guarantee(self, delta: float | None = None) -> accounting.Guarantee:
        """Returns an empty `Guarantee`, since PD-SGD has no epsilon at any delta."""
        return accounting.Guarantee()


@dataclasses.dataclass(frozen=True, eq=False)
class PdSgdMethod:
    """The method that `pd_sgd` returns: `init` starts a run, and `step` proposes one update."""

    stepper: PdSgd
    test: PrivacyTest

    def init(
        self,
        key: jax.Array,
        noise_key: jax.Array,
        x: chex.ArrayTree,
        y: chex.ArrayTree,
        *,
        ledger: accounting.Ledger | None = None,
    ) -> PdSgdState:
        """Initialises the model.

        Args:
          key: The public key of weights, dropout and augmentation.
          noise_key: A fresh `secret_key()`. Any other key makes the run repeatable.
          x: The features: any pytree of rows, or of their `jax.ShapeDtypeStruct`s.
          y: The labels, from 0; or with a loss of your own, any pytree of rows.
            With a `ShapeDtypeStruct`, the result is only a template to restore into.
          ledger: Refused, since this run would void the guarantee that it states.
        """
        if ledger is not None:
            raise errors.SettingsError(
                "PD-SGD has no epsilon, so no ledger holds after it. Leave out ledger, "
                "or use dp_sgd."
            )
        train = keyed_state.first_train_state(self.stepper.trainer, key, x, y)
        state = self.begin(train, noise_key, training.count_rows(x))
        return state.replace(noise_key=None) if has_shapes(y) else state

    def begin(
        self, train: training.TrainState, noise_key: jax.Array, rows: int
    ) -> PdSgdState:
        """Starts a run from a `train` state that has read no row."""
        others = max(rows // self.stepper.batch_size - 1, 0)
        if others < self.test.threshold:
            raise errors.SettingsError(
                f"The threshold is {self.test.threshold} other batches, and there are "
                f"{others}. Lower it or the batch size."
            )
        return PdSgdState(
            train=train,
            noise_key=keyed_state.run_key(noise_key, train, f"pd-sgd {self.test}"),
            taken=jnp.int32(0),
            rows=rows,
            test=PrivacyTest(
                jnp.float32(self.test.sigma),
                jnp.float32(self.test.gamma),
                jnp.int32(self.test.threshold),
            ),
        )

    def step(
        self, state: PdSgdState, x: chex.ArrayTree, y: chex.ArrayTree
    ) -> tuple[PdSgdState, PdInfo]:
        """Proposes one update from all the rows given to `init`.

        The info is private: whether the update was `accepted`, the `rows` of its batch,
        and how many other batches were `checked`.

        Under `vmap`, each lane must be a run of its own, as `methods.stack` joins them.
        If two are copies of one state, their weights become NaN.
        """
        return self._compiled(state, x, y)

    def logits(self, state: PdSgdState, x: chex.ArrayTree) -> jax.Array:
        """Returns the model's logits in evaluation mode."""
        return self.stepper.trainer.logits(state.train, x)

    @functools.cached_property
    def _compiled(self) -> Callable[..., tuple[PdSgdState, PdInfo]]:
        return jax.jit(functools.partial(parallel.step_on_any_mesh, self._step))

    def _step(
        self, state: PdSgdState, x: chex.ArrayTree, y: chex.ArrayTree
    ) -> tuple[PdSgdState, PdInfo]:
        trainer = self.stepper.trainer
        keyed_state.check_step(trainer, state, x, y)
        state = one_noise.of_first_device(state, trainer.axis_name)
        key = checked_key(state.noise_key, must_be_secret=False)
        train, info = self.stepper.propose(
            jax.random.fold_in(key, state.taken), state.train, state.test, x, y
        )
        train, is_apart = one_noise.unless_shared(train, state.train, key)
        info = info._replace(accepted=info.accepted & is_apart)
        return state.replace(train=train, taken=state.taken + 1), info


def pd_sgd(
    model: training.Model,
    optimizer: optax.GradientTransformation,
    *,
    sigma: float,
    gamma: float,
    threshold: int,
    batch_size: int,
    loss: Loss = keyed_state.LOSS,
    ema_decay: float = 0.0,
    augment: Augment | None = None,
    axis_name: parallel.AxisName = None,
) -> PdSgdMethod:
    """Builds PD-SGD, plausibly deniable stochastic gradient descent (Bao et al., 2025).

    It applies a batch's noisy gradient only if enough other batches could have given
    it. It is an empirical defence against membership inference, and has no epsilon.

    `sigma`, `gamma` and `threshold` are those of `mechanisms.PrivacyTest`. `loss`,
    `ema_decay` and `augment` are those of `training.Trainer`; the default loss is
    cross-entropy. `axis_name` is as for `dp_sgd`: the devices check other batches at once.

    >>> import labeldp_jax as ldp
    >>> x, y = ldp.data.read("digits").train
    >>> method = pd_sgd(ldp.models.Linear(10), optax.adam(1e-2),
    ...                 sigma=0.5, gamma=100.0, threshold=2, batch_size=128)
    >>> state = method.init(jax.random.key(0), ldp.secret_key(), x, y)
    >>> state, info = jax.jit(method.step)(state, x, y)
    >>> print(state.guarantee())
    none: this result does not protect its training data
    """
    test = PrivacyTest(
        errors.positive("sigma", sigma),
        errors.positive("gamma", gamma),
        errors.integer("threshold", threshold, 1),
    )
    trainer = training.Trainer(
        training.as_module(model),
        optimizer,
        loss,
        ema_decay,
        augment,
        axis_name=axis_name,
    )
    return PdSgdMethod(
        PdSgd(trainer, errors.integer("batch_size", batch_size, 1)), test
    )
