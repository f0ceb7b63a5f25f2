"""Plans a network whose posteriors start from a linear head on the same release."""

import dataclasses
import math

import numpy as np

from labeldp_jax import accounting, features, mechanisms, options, training
from labeldp_jax.app.plans import choosing
from labeldp_jax.app.plans.base import Context, DataInfo, Outcome
from labeldp_jax.app.plans.choosing import Spec
from labeldp_jax.app.plans.pipeline import Pipeline
from labeldp_jax.base import Json
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners import Features, Fitted
from labeldp_jax.learners.base import named_rng
from labeldp_jax.learners.targets import CountTargets, CountValidation, RowTargets
from labeldp_jax.learners.validation import is_clearly_worse
from labeldp_jax.methods.alibi_learner import AlibiLearner, check_rounds
from labeldp_jax.models import FastCNN

# The odds that a label survives randomized response, past which each no longer helps.
_MAX_ODDS_FOR_A_PRIOR, _MAX_ODDS_FOR_ROUNDS = 9.0, 3.0
_EPOCHS_A_ROUND = 4
_MIXUP_IN_ROUNDS = 0.5
_HELD_OUT_BAGS = 0.05
_CLOSE = 0.02  # The share by which a loss may be higher and still count as level.
_GAINS = (0.5, 0.7, 1.0, 1.4, 2.0)


def _is_noisy(mechanism: mechanisms.Mechanism, classes: int, max_odds: float) -> bool:
    """Tells whether a release leaves much doubt of a single label, as counts always do."""
    event = mechanism.event
    if not (mechanisms.is_local(mechanism) and isinstance(event, accounting.DpEvent)):
        return True
    return event.epsilon < math.log(max_odds * (classes - 1))


def refuse_settings(own: options.Posteriors) -> None:
    """Raises if a prior or rounds were asked of a run that can have neither."""
    if own.prior == "head" or own.rounds is not None:
        raise SettingsError(
            "prior and rounds are for a network that learns classes by the posterior. "
            "Name one with --model, or leave them out."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class FromHead:
    """A network, and how it uses a linear head that is fitted to the release first.

    Attributes:
      has_prior: Whether its posteriors start from the head.
      may_keep_head: Whether the head is the result if held-out noisy data clearly prefer it.
    """

    head: Pipeline
    network: Pipeline
    has_prior: bool
    rounds: int
    may_keep_head: bool

    @classmethod
    def plan(
        cls,
        network: Pipeline,
        mechanism: mechanisms.Mechanism,
        own: options.Posteriors,
        info: DataInfo,
        spec: Spec,
    ) -> "FromHead":
        """Chooses from the settings, the mechanism and the data's public facts."""
        is_fast = isinstance(network.model, FastCNN)
        if own.prior is not None or (own.rounds or 1) > 1:
            has_prior = own.prior != "none"
        elif mechanisms.is_local(mechanism):
            has_prior = (
                choosing.default_encoder(info) == "patches"
                and not network.featurizer.costly
                and (is_fast or info.rows >= choosing.FEW_ROWS)
                and _is_noisy(mechanism, info.num_classes, _MAX_ODDS_FOR_A_PRIOR)
            )
        else:
            has_prior = True
        epochs, rounds = network.recipe.epochs, own.rounds
        if rounds is None:
            is_noisy = _is_noisy(mechanism, info.num_classes, _MAX_ODDS_FOR_ROUNDS)
            helps = has_prior and is_fast and is_noisy
            rounds = max(1, epochs // _EPOCHS_A_ROUND) if helps else 1
        check_rounds(rounds, epochs, has_prior=has_prior)
        if rounds > 1 and "mixup" not in spec.recipe:
            recipe = network.recipe.replace(mixup=_MIXUP_IN_ROUNDS)
            network = dataclasses.replace(network, recipe=recipe)

        # A run stores one costly encoder, so the two must then share it.
        encoder = spec.encoder if network.featurizer.costly else None
        if has_prior:
            choosing.check_ranked(encoder)
        fraction = network.recipe.validation_fraction
        head = Spec(None, encoder if has_prior else None, spec.effort)
        head = head.with_recipe(validation_fraction=fraction)
        return cls(
            head.choose(info, prefer_head=True),
            network,
            has_prior,
            rounds,
            spec.may_keep_head,
        )

    def fit(
        self,
        context: Context,
        head: Fitted,
        encoder: features.Encoder,
        x: Features,
        targets: RowTargets | CountTargets,
    ) -> Outcome:
        """Trains the network, and returns the model that is kept. `x` is the head's input."""
        unseen = head
        if isinstance(targets, CountTargets) and self.may_keep_head:
            targets = _with_held_out_bags(context, targets)
            unseen = self.head.learner(context).fit(context.key, x, targets)
        # A prior that had seen the held-out rows' noise would flatter the network's score.
        variables = unseen.validated_variables or unseen.variables
        logits = context.store.once(
            "head-logits",
            lambda: training.predict_logits(head.model, variables, x.dense),
        )

        context.progress.say("training the network on the same release")
        its_encoder, its_x = self.network.encode(context)
        by_alibi = AlibiLearner(
            model=self.network.model,
            recipe=self.network.recipe,
            prior=logits if self.has_prior else None,
            rounds=self.rounds,
        )
        learner = self.network.learner(context, by_alibi)
        name = "network"
        fitted = learner.fit(
            context.public_key(name), its_x, dataclasses.replace(targets, name=name)
        )
        about: Json = {"rounds": self.rounds}
        if self.has_prior:
            about |= {"prior": {"encoder": encoder.kind, **head.chosen}}
        if not self.may_keep_head or (validator := targets.validator) is None:
            return Outcome.of(fitted, its_encoder, about)

        # Each is scored at its best temperature, which has no bearing on its accuracy.
        both = {"head": logits[validator.rows], "network": fitted.held_out_logits}
        losses = {
            kind: min((validator.losses(gain * found) for gain in _GAINS), key=np.sum)
            for kind, found in both.items()
        }
        # Noisy data tell small differences apart poorly, and those mostly favour the network.
        is_worse = is_clearly_worse(losses["network"], losses["head"])
        is_worse |= bool(losses["network"].sum() > (1 + _CLOSE) * losses["head"].sum())
        kept = "head" if is_worse else "network"
        context.progress.say(f"keeping the {kept}, by held-out noisy data")
        rows = len(validator.rows)
        means = {kind: float(found.sum()) / rows for kind, found in losses.items()}
        choice = {"kept": kept, "held_out_losses": means}
        if kept == "head":
            return Outcome.of(head, encoder, choice)
        return Outcome.of(fitted, its_encoder, about | choice)


def _with_held_out_bags(context: Context, targets: CountTargets) -> CountTargets:
    count = len(targets.sizes)
    rng = named_rng(context.key, "held-out bags")
    order = context.store.once("held-out-bags", lambda: rng.permutation(count))
    is_held_out = order < max(1, round(_HELD_OUT_BAGS * count))
    if is_held_out.all():
        return targets
    validator = CountValidation(targets.of_bags(is_held_out))
    return dataclasses.replace(targets.of_bags(~is_held_out), validator=validator)
