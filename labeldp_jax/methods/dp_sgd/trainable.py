"""DP-SGD as an `init` and a pure `step`, for a training loop of your own."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, NoReturn, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from labeldp_jax import accounting, errors, randomness, training
from labeldp_jax.accounting.guarantee import Neighbours, warn_of_large_delta
from labeldp_jax.accounting.ledger import blank, charge
from labeldp_jax.methods import keyed_state, one_noise, sweeps
from labeldp_jax.methods.dp_sgd.step import DpSgd
from labeldp_jax.methods.state import STATIC, checked_key, has_shapes, mark
from labeldp_jax.training import parallel
from labeldp_jax.training.trainer import Augment, Figures, Loss


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DpSgdState(keyed_state.KeyedState):
    """The state of a `dp_sgd` run: the weights, the secret noise key and the ledger.

    Its `noise_key` is private, and the guarantee covers all the rest.

    Orbax and `flax.serialization` save it without the key, and restore it with a fresh
    one. For any other checkpoint, save `state.replace(noise_key=None)`, and go on from
    `restored.replace(noise_key=secret_key())`.

    Attributes:
      train: The weights and the optimiser's state.
      noise_key: The source of every batch and all noise. Whoever has it can remove the
        noise. The last step replaces it by a key that tells nothing of the run.
      taken: The steps so far.
      rows: The number of rows, which is public.
      steps: The steps that were paid for.
      event: The noise and the sampling rate of each. It is None in a sweep, where
        each lane finds its own in the ledger.
      event_mark: A digest of `event`. A checkpoint holds it, so that a template with
        another event takes no step.
      ledger: The account, in which all of `steps` are charged from the start.
      sweep_rate: In a sweep, the sampling rate, which all lanes share.
    """

    steps: jax.Array | np.int32
    event: accounting.SampledGaussianEvent | None = dataclasses.field(metadata=STATIC)
    event_mark: jax.Array
    ledger: accounting.Ledger
    sweep_rate: float | None = dataclasses.field(default=None, metadata=STATIC)

    def guarantee(self, delta: float | None = None) -> accounting.Guarantee:
        """Returns the privacy guarantee of all the steps that were paid for."""
        if delta is not None:
            warn_of_large_delta(delta, self.rows, stacklevel=2)
        return self.ledger.guarantee(delta)

    def _events(self) -> list[accounting.SampledGaussianEvent]:
        """Returns the events in the ledger that this state, or one of its lanes, may have."""
        paid = [event for event, _ in self.ledger.entries]
        if self.event is not None:
            return [self.event] if self.event in paid else []
        replaces = self.ledger.neighbours == "replace-one"
        return [
            event
            for event in paid
            if isinstance(event, accounting.SampledGaussianEvent)
            and (event.rate, event.replaces) == (self.sweep_rate, replaces)
        ]

    def _released(self) -> chex.ArrayTree:
        return self.train.variables

    def _as_lane(self) -> Self:
        if self.event is None:
            return self
        return self.replace(event=None, sweep_rate=self.event.rate)

    def _alone(self) -> Self:
        for event in self._events():
            if np.array_equal(self.event_mark, _mark(event)):
                return self.replace(event=event, sweep_rate=None)
        return self


class DpSgdInfo(NamedTuple):
    """The diagnostics of one step of DP-SGD.

    The guarantee covers them once for each step, so publish none that a restore may take again.

    Attributes:
      stepped: Whether a step was taken.
      remaining: How many are left.
      figures: "gradient_norm", the length of the noisy mean gradient in units of
        `clip_norm`; and "noise_norm", the usual length of its noise alone.
    """

    stepped: jax.Array
    remaining: jax.Array
    figures: Figures


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DpSgdMethod:
    """The method that `dp_sgd` returns: `init` pays for all the steps, and `step` takes one."""

    trainer: training.Trainer
    steps: int
    batch_size: int
    clip_norm: float
    budget: accounting.Budget | None = None
    noise_multiplier: float | None = None
    protect: str = "record"
    microbatch_size: int | None = None

    def __post_init__(self) -> None:
        errors.integer("steps", self.steps, 1, 2**31 - 1)
        errors.integer("batch_size", self.batch_size, 1)
        if self.microbatch_size is not None:
            errors.integer("microbatch_size", self.microbatch_size, 1)
        errors.positive("clip_norm", self.clip_norm)
        if (self.budget is None) == (self.noise_multiplier is None):
            raise errors.SettingsError(
                "Give either epsilon and delta, or a noise_multiplier."
            )
        if self.noise_multiplier is not None:
            errors.positive("noise_multiplier", self.noise_multiplier)
        if self.protect not in ("record", "label"):
            raise errors.SettingsError(
                f"protect must be record or label, got {self.protect!r}."
            )

    def init(
        self,
        key: jax.Array,
        noise_key: jax.Array,
        x: chex.ArrayTree,
        y: chex.ArrayTree,
        *,
        ledger: accounting.Ledger | None = None,
    ) -> DpSgdState:
        """Charges all the steps to a ledger, and initialises the model.

        Args:
          key: The public key of the first weights.
          noise_key: A fresh `secret_key()`. Any other key makes the run repeatable
            and marks the guarantee as not secret.
          x: The features: any pytree of rows, or of their `jax.ShapeDtypeStruct`s.
            Their number is public.
          y: The labels, from 0; or with a loss of your own, any pytree of rows.
            With a `ShapeDtypeStruct` nothing is charged, and the result is only a
            template to restore a checkpoint into.
          ledger: What these rows have cost so far, and any budget. One for replacing
            a record makes the run hold for that, and not for adding or removing one.
        """
        train = keyed_state.first_train_state(self.trainer, key, x, y)
        rows, ledger = training.count_rows(x), ledger or self.empty_ledger()
        if not has_shapes(y):
            return self.begin(train, noise_key, rows, ledger)
        return _template(train, rows, self.event(rows, ledger.neighbours), ledger)

    def begin(
        self,
        train: training.TrainState,
        noise_key: jax.Array,
        rows: int,
        ledger: accounting.Ledger,
    ) -> DpSgdState:
        """Charges all the steps, and starts a run from a `train` state that has read no row."""
        if ledger.protects != self.protect:
            raise errors.SettingsError(
                f"This run protects a {self.protect}, and the ledger a "
                f"{ledger.protects}. Make them agree."
            )
        event = self.event(rows, ledger.neighbours)
        use = f"dp-sgd {ledger.entries} {event} {self.steps}"
        noise_key = keyed_state.run_key(noise_key, train, use)
        ledger = charge(
            ledger,
            event,
            count=self.steps,
            secret_noise=randomness.is_secret(noise_key),
            run=sweeps.run_mark(noise_key),
        )
        return _template(train, rows, event, ledger).replace(
            noise_key=noise_key, steps=jnp.int32(self.steps), ledger=ledger
        )

    def step(
        self, state: DpSgdState, x: chex.ArrayTree, y: chex.ArrayTree
    ) -> tuple[DpSgdState, DpSgdInfo]:
        """Draws a batch from all the rows given to `init`, and takes a noisy step.

        Once the paid steps are taken, it returns `state` as it is, and `info.stepped`
        is false.

        The ledger pays for one chain of states. Stepping from a state a second time
        repeats its noise: on the same data that gives the same result, but on other
        data or weights the noise cancels between the two. Keep only one of them. A
        restored state draws fresh noise, so publish nothing from steps that a restore
        may take again.

        Under `vmap`, each lane must be a run of its own, as `methods.stack` joins them.
        If two are copies of one state, none steps, and their weights become NaN.
        """
        is_concrete = not isinstance(state.event_mark, jax.core.Tracer)
        event = state.event
        if is_concrete and event and not np.array_equal(state.event_mark, _mark(event)):
            _refuse_unpaid(state)
        return self._compiled(state, x, y)

    def logits(self, state: DpSgdState, x: chex.ArrayTree) -> jax.Array:
        """Returns the model's logits in evaluation mode."""
        return self.trainer.logits(state.train, x)

    @functools.cached_property
    def _compiled(self) -> Callable[..., tuple[DpSgdState, DpSgdInfo]]:
        return jax.jit(functools.partial(parallel.step_on_any_mesh, self._step))

    def _step(
        self, state: DpSgdState, x: chex.ArrayTree, y: chex.ArrayTree
    ) -> tuple[DpSgdState, DpSgdInfo]:
        keyed_state.check_step(self.trainer, state, x, y)
        state = one_noise.of_first_device(state, self.trainer.axis_name)
        key = checked_key(state.noise_key, must_be_secret=state.ledger.secret_noise)
        if not (events := state._events()):
            _refuse_unpaid(state)
        is_own = (state.event_mark == np.stack([*map(_mark, events)])).all(-1)
        is_paid = jnp.less(state.taken, state.steps) & is_own.any()
        multipliers, own = [e.noise_multiplier for e in events], is_own.argmax()
        params = state.train.variables["params"]

        def descend() -> tuple[training.TrainState, jax.Array]:
            mean = self.stepper(events[0]).noisy_gradient(
                jax.random.fold_in(key, state.taken), params, x, y, (multipliers, own)
            )
            length = optax.tree.norm(mean).astype(jnp.float32)
            return self.trainer.update(state.train, mean, {}), length

        idle = state.train, jnp.float32(0)
        result = jax.lax.cond(is_paid, descend, lambda: idle)
        (train, length), is_apart = one_noise.unless_shared(
            result, idle, key, state.ledger
        )
        stepped = is_paid & is_apart
        taken = stepped + state.taken
        # No step uses this child, and it does not reveal its parent.
        spent_key = jax.random.fold_in(key, state.steps)
        is_last = stepped & (taken == state.steps)
        after = state.replace(
            train=train, noise_key=jax.lax.select(is_last, spent_key, key), taken=taken
        )
        unit = math.sqrt(optax.tree.size(params)) / self.batch_size
        noise = stepped * unit * jnp.float32(multipliers)[own]
        figures = {"gradient_norm": length, "noise_norm": noise}
        return after, DpSgdInfo(stepped, jnp.subtract(state.steps, taken), figures)

    def stepper(self, event: accounting.SampledGaussianEvent) -> DpSgd:
        """Returns the bare `DpSgd` step for `event`, which keeps no account."""
        return DpSgd(
            self.trainer, event, self.clip_norm, self.batch_size, self.microbatch_size
        )

    def empty_ledger(self) -> accounting.Ledger:
        """Returns the ledger that `init` charges unless it is given one."""
        if self.protect == "label":
            return accounting.Ledger("label", "replace-one", self.budget)
        return accounting.Ledger("record", "add-remove", self.budget)

    def event(
        self, rows: int, neighbours: Neighbours
    ) -> accounting.SampledGaussianEvent:
        """Returns the privacy cost of one step on a data set of `rows` rows."""
        rate = errors.integer("batch_size", self.batch_size, 1, rows) / rows
        replaces = neighbours == "replace-one"
        noise = self.noise_multiplier or self._calibrated(rows, rate, replaces)
        event = accounting.SampledGaussianEvent(noise, rate, replaces)
        return self.stepper(event).event  # It refuses too little noise.

    def _calibrated(self, rows: int, rate: float, replaces: bool) -> float:
        assert self.budget is not None
        warn_of_large_delta(self.budget.delta, rows, stacklevel=2)
        return accounting.calibrate_sampled(
            epsilon=self.budget.epsilon,
            delta=self.budget.delta,
            rate=rate,
            steps=self.steps,
            replaces=replaces,
        )


def _template(
    train: training.TrainState,
    rows: int,
    event: accounting.SampledGaussianEvent,
    like: accounting.Ledger,
) -> DpSgdState:
    """Returns a state that has no key, and has paid for no step."""
    return DpSgdState(
        train=train,
        noise_key=None,
        taken=jnp.int32(0),
        rows=rows,
        steps=jnp.int32(0),
        event=event,
        event_mark=jnp.asarray(_mark(event)),
        ledger=blank(like.protects, like.neighbours),
    )


def _mark(event: accounting.SampledGaussianEvent) -> np.ndarray:
    """Returns a digest of the event, int32[4]."""
    numbers = np.array(dataclasses.astuple(event), "<f8")
    return mark(numbers.tobytes())


def _refuse_unpaid(state: DpSgdState) -> NoReturn:
    raise errors.SettingsError(
        f"This state's ledger has not paid for {state.event or 'its steps'}. Restore a checkpoint "
        "into a state with the settings and the rows that began it."
    )


def dp_sgd(
    model: training.Model,
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    batch_size: int,
    clip_norm: float,
    epsilon: float | None = None,
    delta: float | None = None,
    noise_multiplier: float | None = None,
    protect: str = "record",
    loss: Loss = keyed_state.LOSS,
    microbatch_size: int | None = None,
    ema_decay: float = 0.0,
    augment: Augment | None = None,
    axis_name: parallel.AxisName = None,
) -> DpSgdMethod:
    """Builds DP-SGD, differentially private stochastic gradient descent (Abadi et al., 2016).

    Each step samples a batch, clips each row's gradient, and adds Gaussian noise to the
    sum.

    >>> import labeldp_jax as ldp
    >>> x, y = ldp.data.read("digits").train
    >>> method = dp_sgd(ldp.models.Linear(10), optax.adam(1e-2), steps=50,
    ...                 batch_size=128, clip_norm=1.0, epsilon=3.0, delta=1e-5)
    >>> state = method.init(jax.random.key(0), ldp.secret_key(), x, y)
    >>> state, info = jax.lax.scan(lambda s, _: method.step(s, x, y), state, length=60)
    >>> int(info.stepped.sum())
    50
    >>> print(state.ledger.guarantee())
    epsilon = 3, delta = 1e-05 for each record (add-remove)

    Args:
      model: A model with float32 parameters and no batch statistics.
      optimizer: An optax optimiser. It gets the noisy mean gradient, in units of
        `clip_norm`.
      steps: The number of steps to pay for. Any further step changes nothing.
      batch_size: The expected size of a step's Poisson sample.
      clip_norm: The bound on the L2 norm of one row's gradient.
      epsilon: With `delta`, what all the steps may cost. The noise is calibrated to them.
      noise_multiplier: In their place, the noise's standard deviation divided by
        `clip_norm`. The guarantee is then `state.guarantee(delta)`.
      protect: "record" (added or removed), or "label" (replaced; features are public).
      loss: Maps logits and labels to a loss for each row; by default, cross-entropy.
      microbatch_size: The rows whose gradients are held at once. By default 32 on a
        CPU, and up to 512 on an accelerator.
      ema_decay: See `training.Trainer`.
      augment: Maps a key and a batch to a batch. It sees one row at a time.
      axis_name: The axis of a `pmap` or `shard_map` whose devices share each step. Give
        each the same state and all the rows: only the first one's are read. They split
        one secret sample, and add noise once. `jit` on a mesh needs none.
    """
    budget = None
    if epsilon is not None and delta:
        budget = accounting.Budget(epsilon, delta)
    elif epsilon is not None or delta is not None:
        raise errors.SettingsError(
            "Give epsilon together with a delta above 0, such as 1e-5. With a "
            "noise_multiplier give neither, and ask for state.guarantee(delta)."
        )
    return DpSgdMethod(
        trainer=training.Trainer(
            training.as_module(model),
            optimizer,
            loss,
            ema_decay,
            augment,
            axis_name=axis_name,
        ),
        steps=steps,
        batch_size=batch_size,
        clip_norm=clip_norm,
        budget=budget,
        noise_multiplier=noise_multiplier,
        protect=protect,
        microbatch_size=microbatch_size,
    )
