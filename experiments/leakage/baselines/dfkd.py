"""Data-free distillation, in the form that Aerni et al. (2024) audit.

A generator learns inputs that match a teacher's batch statistics, and a student learns
the teacher's answers on those alone.
"""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from experiments.leakage.baselines import plain

BATCH, LATENTS, TEMPERATURE = 256, 64, 20.0


class Teacher(nn.Module):
    """An MLP with batch norm, which also reports what each batch norm was given."""

    widths: tuple[int, ...]
    classes: int

    @nn.compact
    def __call__(self, x, train=False):
        for index, width in enumerate((*self.widths, self.classes)):
            if not self.is_initializing():
                self.sow("seen", f"{index}", {"mean": x.mean(0), "var": x.var(0)})
            # Without a floor, a nearly constant pixel would magnify the generator's errors.
            floor = 1e-5 if index else 1.0
            x = nn.BatchNorm(
                not train, momentum=0.9, epsilon=floor, name=f"norm{index}"
            )(x)
            x = nn.Dense(width)(nn.relu(x) if index else x)
        return x


@functools.partial(jax.jit, static_argnames=("setup", "columns", "rounds", "passes"))
def distil(
    setup: plain.Setup, key, variables, columns: int, rounds: int = 240, passes: int = 5
):
    """Returns a student's variables, from the teacher's alone."""
    teacher, running, warm_up = (
        Teacher(setup.widths, setup.classes),
        variables["batch_stats"],
        rounds // 12,
    )
    # For an MLP teacher, one layer at a higher rate than the published 5e-3 distils better.
    generator = nn.Dense(columns)
    adam, rates = optax.scale_by_adam(), (-2e-2, -0.015)

    def mismatch(moved, smoothed):
        images = jnp.tanh(generator.apply(*moved))
        seen = teacher.apply(variables, images, mutable="seen")[1]["seen"]
        smoothed = jax.tree.map(
            lambda old, new: 0.9 * old + 0.1 * new,
            smoothed,
            {f"norm{n}": v[0] for n, v in seen.items()},
        )
        gaps = jax.tree.map(
            lambda a, b: optax.safe_norm(a - b, 1e-9), smoothed, running
        )
        return sum(jax.tree.leaves(gaps)), (images, smoothed)

    def soft_loss(logits, targets):
        return TEMPERATURE**2 * optax.softmax_cross_entropy(
            logits / TEMPERATURE, targets
        )

    steps = passes * (rounds**2 - warm_up**2 + rounds) // 2
    trainer = dataclasses.replace(setup, steps=steps).trainer(soft_loss)

    def one_round(number, carried):
        weights, moments, smoothed, pool, answers, student = carried
        latent_key, batch_key = jax.random.split(jax.random.fold_in(key, number))
        moved, tried = (weights, jax.random.normal(latent_key, (BATCH, LATENTS))), []
        moments = (moments, adam.init(moved[1]))
        for _ in range(2):
            (loss, (images, smoothed)), slopes = jax.value_and_grad(
                mismatch, has_aux=True
            )(moved, smoothed)
            tried.append((loss, images))
            updates, moments = zip(*map(adam.update, slopes, moments), strict=True)
            moved = tuple(map(optax.tree.add_scale, moved, rates, updates))
        images = jnp.where(tried[0][0] < tried[1][0], tried[0][1], tried[1][1])
        pool = pool.at[number].set(images)
        answers = answers.at[number].set(
            jax.nn.softmax(teacher.apply(variables, images) / TEMPERATURE)
        )

        def learn(step, student):
            which = (
                jax.random.randint(
                    jax.random.fold_in(batch_key, step), (BATCH,), 0, number + 1
                ),
                jnp.arange(BATCH),
            )
            return trainer.step(student, pool[which], answers[which])[0]

        student = jax.lax.fori_loop(
            0, (number >= warm_up) * passes * (number + 1), learn, student
        )
        return moved[0], moments[0], smoothed, pool, answers, student

    keys = jax.random.split(jax.random.fold_in(key, rounds))
    weights, pool = (
        generator.init(keys[0], jnp.zeros((1, LATENTS))),
        jnp.zeros((rounds, BATCH, columns)),
    )
    answers = jnp.zeros((rounds, BATCH, setup.classes))
    first = (
        weights,
        adam.init(weights),
        running,
        pool,
        answers,
        trainer.init(keys[1], pool[0]),
    )
    return jax.lax.fori_loop(0, rounds, one_round, first)[-1].average


def dfkd(setup: plain.Setup, key, x, y, rounds: int = 240, passes: int = 5):
    """Returns the student's variables. The features must lie between -1 and 1."""
    train_key, distil_key = jax.random.split(key)
    teacher = Teacher(setup.widths, setup.classes)
    variables = plain.train(
        setup, train_key, x, jnp.eye(setup.classes)[y], model=teacher
    )
    return distil(setup, distil_key, variables, x.shape[1], rounds, passes)
