"""Adversarial regularisation (Nasr et al., 2018): train against a membership attacker."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from experiments.leakage.baselines import plain


class Attacker(nn.Module):
    """The log-odds of membership, from a model's output and the label.

    Attributes:
      unit: 64 gives the published widths.
    """

    unit: int

    @nn.compact
    def __call__(self, probabilities, one_hot):
        def tower(x, widths):
            for width in widths:
                x = nn.relu(nn.Dense(width * self.unit)(x))
            return x

        joined = jnp.concatenate(
            [tower(probabilities, (16, 8, 1)), tower(one_hot, (2, 1))], -1
        )
        return nn.Dense(1)(tower(joined, (8, 4, 2, 1)))[:, 0]


@functools.partial(jax.jit, static_argnames=("setup", "unit", "attacker_steps"))
def advreg(
    setup: plain.Setup,
    key,
    x,
    y,
    outsiders,
    strength,
    unit: int = 64,
    attacker_steps: int = 13,
):
    """Returns the classifier's variables. `outsiders` are features and labels of non-members."""
    attacker, optimizer, eye = Attacker(unit), optax.adam(1e-3), jnp.eye(setup.classes)

    def draw(key, rows):
        picked = jax.random.choice(key, len(rows[0]), (setup.batch_size,))
        return rows[0][picked], eye[rows[1][picked]]

    def odds(weights, variables, batch):
        return attacker.apply(
            weights, jax.nn.softmax(setup.model.apply(variables, batch[0])), batch[1]
        )

    def one_round(carried, inputs):
        (state, attack), (number, key) = carried, inputs

        def attack_step(attack, key):
            inside, outside = map(draw, jax.random.split(key), ((x, y), outsiders))

            def loss(weights):
                members, others = (
                    odds(weights, state.variables, batch) for batch in (inside, outside)
                )
                return jnp.mean(jax.nn.softplus(-members) + jax.nn.softplus(others))

            updates, opt_state = optimizer.update(jax.grad(loss)(attack[0]), attack[1])
            return (optax.apply_updates(attack[0], updates), opt_state), None

        keys = jax.random.split(key, attacker_steps + 1)
        attack, _ = jax.lax.scan(attack_step, attack, keys[1:])
        weight = strength * (
            number >= len(x) // setup.batch_size
        )  # The first epoch is plain.

        def loss(logits, one_hot):
            seen = jax.nn.log_sigmoid(
                attacker.apply(attack[0], jax.nn.softmax(logits), one_hot)
            )
            return optax.softmax_cross_entropy(logits, one_hot) + weight * seen

        return (
            setup.trainer(loss).step(state, *draw(keys[0], (x, y)))[0],
            attack,
        ), None

    keys = jax.random.split(key, 3)
    weights = attacker.init(keys[0], eye, eye)
    first = (setup.trainer().init(keys[1], x[:2]), (weights, optimizer.init(weights)))
    (state, _), _ = jax.lax.scan(
        one_round,
        first,
        (jnp.arange(setup.steps), jax.random.split(keys[2], setup.steps)),
    )
    return state.average
