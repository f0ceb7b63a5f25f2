"""The methods that randomize each label once and train on the release."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from labeldp_jax import accounting, features, mechanisms, training
from labeldp_jax.api.settings import Settings, describe_mechanism
from labeldp_jax.errors import SettingsError
from labeldp_jax.learners import choosing as learner
from labeldp_jax.learners import defaults
from labeldp_jax.learners.predictor import Mixture, Network, mix
from labeldp_jax.mechanisms.post_processing import check_post_processing
from labeldp_jax.methods.alibi import check_randomizer, release_loss
from labeldp_jax.runs.job import (
    Facts,
    Job,
    Lineup,
    Outcome,
    Plan,
    empty_ledger,
    gaussian_mu,
    randomized,
    stated,
)

_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


def build_mechanism(
    settings: Settings, facts: Facts, default: str
) -> mechanisms.Randomizer:
    """Returns the user's randomizer, or the named one at the user's epsilon."""
    chosen = default if settings.mechanism is None else settings.mechanism
    if not isinstance(chosen, str):
        check_randomizer(chosen)
        if chosen.num_classes != facts.num_classes:
            raise SettingsError(
                f"The mechanism has {chosen.num_classes} classes and the data have "
                f"{facts.num_classes}."
            )
        return chosen
    if chosen != "gaussian" and chosen not in mechanisms.PURE:
        raise SettingsError(
            f"Unknown mechanism {chosen!r}; use {', '.join(mechanisms.PURE)} or gaussian."
        )
    if chosen == "gaussian":
        least = mechanisms.Gaussian.calibrated(
            epsilon=settings.needed_epsilon,
            delta=settings.delta or 0.0,
            num_classes=facts.num_classes,
        )
        stddev = facts.begun.at_least("release", "stddev", least.stddev)
        return dataclasses.replace(least, stddev=stddev)
    return mechanisms.PURE[chosen](
        epsilon=settings.needed_epsilon, num_classes=facts.num_classes
    )


def _learn(
    job: Job,
    learners: list[learner.Learner],
    mechanism: Any,
    release: np.ndarray,
    post_processing: str,
) -> tuple[Mixture, dict[str, Any]]:
    """Fits one learner, or two that the held-out rows then weigh."""
    rows, held_out = job.split(learners[0].recipe.validation_fraction)
    validation = learner.Validation(held_out, release[held_out], mechanism)
    loss = release_loss(mechanism, post_processing)
    targets = (release, np.arange(len(release), dtype=np.int32))
    flat = post_processing != "posterior"
    networks, fits = [], []
    for planned, name in zip(learners, ("checkpoint", "checkpoint-2"), strict=False):
        encoder, x = planned.encode(job)
        task = learner.Task(x, loss, targets, rows, validation, flat)
        fits.append(planned.fit(job, task, name=name))
        networks.append(Network(encoder, planned.model, fits[-1].variables))

    fitted, weights = fits[0], [1.0]
    chosen: dict[str, Any] = {"post_processing": post_processing}
    if len(fits) == 2:
        both: Any = [fit.held_out_logits for fit in fits]
        mixes = {share: mix(both, (1 - share, share)) for share in _SHARES}
        share = min(
            mixes, key=lambda share: validation.score(mixes[share])["validation_loss"]
        )
        fitted, weights = (
            fitted._replace(held_out_logits=mixes[share]),
            [1 - share, share],
        )
        chosen["averaged_with"] = {"weight": share, **fits[1].chosen}
    kept = [pair for pair in zip(networks, weights, strict=True) if pair[1]]
    return Mixture(*zip(*kept, strict=True)), learner.report(fitted, validation, chosen)


def _lineup(
    learners: list[learner.Learner], mechanism: Any, post_processing: str
) -> Any:
    """Returns the plan's `lineup`, if it trains one network for all its epochs."""
    planned = learners[0]
    if (
        len(learners) > 1
        or planned.encoder in features.SPECTRAL
        or planned.recipe.patience
    ):
        return None

    def lineup(
        x: np.ndarray, y: np.ndarray, rows: np.ndarray, key: jax.Array
    ) -> Lineup:
        used, places = np.unique(rows, return_inverse=True)
        places, release = places.reshape(rows.shape).astype(np.int32), y[rows]
        if not isinstance(mechanism, _Exact):
            release = randomized(mechanism, key, release.ravel())
            release = release.reshape(*rows.shape, *release.shape[1:])
        loss, judge = (
            release_loss(mechanism, n) for n in (post_processing, "posterior")
        )
        member = training.members.by_recipe(
            planned.model, planned.recipe, loss, judge, rows.shape[1]
        )
        encoder = features.fit_encoder(planned.encoder, x[used])
        return Lineup(member, (places, (release, places)), encoder(x[used]), encoder)

    return lineup


def _plan(
    settings: Settings,
    facts: Facts,
    default: str,
    learners: list[learner.Learner] | None = None,
) -> Plan:
    mechanism = build_mechanism(settings, facts, default)
    empty = empty_ledger(settings)
    promised = empty.add(mechanism.event, secret_noise=True)
    promise = stated(settings, promised)
    planned = learners or [learner.plan(settings, facts, prefer_head=False)]
    post_processing = settings.post_processing or "posterior"
    check_post_processing(post_processing, mechanism)

    def run(job: Job) -> Outcome:
        release, ledger = job.release(mechanism, empty)
        mixture, report = _learn(job, planned, mechanism, release, post_processing)
        report["chosen"]["mechanism"] = describe_mechanism(mechanism)
        return Outcome(mixture, stated(settings, ledger), report)

    lineup = _lineup(planned, mechanism, post_processing)
    return Plan(promise, ("release",), run, lineup, mu=gaussian_mu(settings, promised))


def alibi(settings: Settings, facts: Facts) -> Plan:
    """Laplace noise, or any other randomizer, and the posterior loss."""
    return _plan(settings, facts, "laplace")


def named(settings: Settings, facts: Facts) -> Plan:
    """The randomizer that has the method's name, and the posterior loss."""
    settings.refuse("mechanism")
    return _plan(settings, facts, settings.method)


def _best_learners(settings: Settings, facts: Facts) -> list[learner.Learner]:
    learners = [learner.plan(settings, facts, prefer_head=True)]
    is_free = settings.model is None and settings.encoder is None and learners[0].passes
    can_weigh = (
        facts.rows >= defaults.FEW_ROWS
        and learners[0].recipe.validation_fraction >= 0.01
    )
    if is_free and can_weigh and (settings.effort == "high" or not facts.is_image):
        learners.append(learner.plan(settings, facts, prefer_head=False))
    return learners


def best_local(settings: Settings, facts: Facts) -> Plan:
    """A linear head, averaged with a network where one is likely to earn its time."""
    return _plan(settings, facts, "laplace", _best_learners(settings, facts))


def handed_over(settings: Settings, facts: Facts) -> Plan:
    """Trains on labels that are randomized already: it draws nothing and spends nothing."""
    manifest = facts.manifest
    settings.refuse("mechanism", "noise_seed", *settings.options)
    if settings.method not in ("auto", "alibi", manifest.mechanism):
        raise SettingsError(
            f"These labels are randomized already, so the method {settings.method} does not apply."
        )
    if (settings.epsilon or manifest.epsilon) < manifest.epsilon:
        raise SettingsError(
            f"These labels were released at epsilon {manifest.epsilon:g}. Leave out --epsilon."
        )
    learners = _best_learners(settings, facts)
    if settings.method != "auto":
        learners = [learner.plan(settings, facts, prefer_head=False)]
    mechanism, post_processing = (
        manifest.randomizer,
        settings.post_processing or "posterior",
    )
    check_post_processing(post_processing, mechanism)

    def run(job: Job) -> Outcome:
        mixture, report = _learn(
            job, learners, mechanism, job.true_labels, post_processing
        )
        report["chosen"]["mechanism"] = describe_mechanism(mechanism)
        report["chosen"]["guarantee_from"] = "the manifest"
        return Outcome(mixture, manifest.guarantee, report)

    return Plan(manifest.guarantee, (), run)


@dataclasses.dataclass(frozen=True)
class _Exact:
    """The likelihood of labels without noise. It has no event, so no guarantee."""

    num_classes: int

    def log_likelihood(self, release: jax.Array) -> jax.Array:
        return jnp.log(self.unbiased_one_hot(release))

    def unbiased_one_hot(self, release: jax.Array) -> jax.Array:
        return jax.nn.one_hot(release, self.num_classes)


def none(settings: Settings, facts: Facts) -> Plan:
    """Ordinary training on the true labels, as a baseline."""
    settings.refuse("epsilon", "delta", "mechanism", "post_processing")
    planned, exact = (
        [learner.plan(settings, facts, prefer_head=False)],
        _Exact(facts.num_classes),
    )

    def run(job: Job) -> Outcome:
        mixture, report = _learn(job, planned, exact, job.true_labels, "posterior")
        return Outcome(mixture, accounting.Guarantee(), report)

    return Plan(accounting.Guarantee(), (), run, _lineup(planned, exact, "posterior"))
