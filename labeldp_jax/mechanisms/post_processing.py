"""The ways of turning a release into a target for cross-entropy."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from labeldp_jax.errors import SettingsError
from labeldp_jax.mechanisms import losses
from labeldp_jax.mechanisms.protocol import Likelihood


def project_to_simplex(noisy: jax.Array) -> jax.Array:
    """Returns the probability vector nearest to each row."""
    noisy = noisy - noisy.max(-1, keepdims=True)  # Keeps precision under large noise.
    return jnp.vectorize(optax.projections.projection_simplex, signature="(k)->(k)")(
        noisy
    )


def _min_max(noisy: jax.Array) -> jax.Array:
    raised = noisy - noisy.min(-1, keepdims=True)
    raised = jnp.where(raised.sum(-1, keepdims=True) > 0, raised, 1)
    return raised / raised.sum(-1, keepdims=True)


def _argmax(noisy: jax.Array) -> jax.Array:
    """Shares the mass among tied classes, which a grid makes possible."""
    is_top = noisy == noisy.max(-1, keepdims=True)
    return is_top / is_top.sum(-1, keepdims=True)


_OF_NOISY_ONE_HOT: dict[str, Callable[[jax.Array], jax.Array]] = {
    "softmax": jax.nn.softmax,
    "min-max": _min_max,
    "projection": project_to_simplex,
    "argmax": _argmax,
}

POST_PROCESSINGS = ("posterior", "debiased", "uniform-prior", *_OF_NOISY_ONE_HOT)


def check_post_processing(name: str, mechanism: Likelihood) -> None:
    """Raises unless `name` can be applied to what `mechanism` releases."""
    if name not in POST_PROCESSINGS:
        raise SettingsError(
            f"Unknown post-processing {name!r}; use {', '.join(POST_PROCESSINGS)}."
        )
    needed = "unbiased_one_hot" if name == "debiased" else "noisy_one_hot"
    if name not in ("posterior", "uniform-prior") and not hasattr(mechanism, needed):
        raise SettingsError(
            f"Post-processing {name!r} needs a mechanism with {needed}; use 'posterior'."
        )


def soft_targets(
    name: str,
    mechanism: Likelihood,
    release: jax.Array,
    *,
    logits: jax.Array,
    rows: jax.Array,
) -> jax.Array:
    """Returns a target [rows, classes] for cross-entropy, without a gradient.

    Args:
      name: One of `POST_PROCESSINGS`.
      mechanism: What made the release.
      release: The release of the rows.
      logits: The model's output on them; only "posterior" reads it.
      rows: Their indices, so that a row's noisy one-hot is the same in every epoch.
    """
    check_post_processing(name, mechanism)
    if name == "posterior":
        log_likelihood = mechanism.log_likelihood(release)
        return jax.lax.stop_gradient(losses.posterior(logits, log_likelihood))
    if name == "debiased":
        # Cross-entropy is linear in its target, so this is unbiased.
        return mechanism.unbiased_one_hot(release)  # type: ignore[attr-defined]
    if name == "uniform-prior":
        return jax.nn.softmax(mechanism.log_likelihood(release))

    def noisy_row(row: jax.Array, released: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(0x7A115), row)
        return mechanism.noisy_one_hot(key, released[None])[0]  # type: ignore[attr-defined]

    return _OF_NOISY_ONE_HOT[name](jax.vmap(noisy_row)(rows, release))


def release_loss(
    mechanism: Likelihood, post_processing: str
) -> Callable[[jax.Array, tuple[jax.Array, jax.Array]], jax.Array]:
    """Returns each row's loss, from logits and the targets `(release, rows)`."""
    check_post_processing(post_processing, mechanism)

    def loss(logits: jax.Array, targets: tuple[jax.Array, jax.Array]) -> jax.Array:
        release, rows = targets
        if post_processing == "posterior":
            # The gradient of `posterior_loss`, with a value that compares across steps.
            return losses.marginal_loss(logits, mechanism.log_likelihood(release))
        soft = soft_targets(
            post_processing, mechanism, release, logits=logits, rows=rows
        )
        return optax.softmax_cross_entropy(logits, soft)

    return loss
