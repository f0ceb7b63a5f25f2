"""Our side. Each function sets its work up, and returns what is timed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import labeldp_jax as ldp
from experiments.speed.workloads.work import CLASSES, DECAY, EPSILON, HIDDEN, RATE, Work

OPTIMIZER = optax.adamw(RATE, weight_decay=DECAY)


def alibi(work: Work, model):
    (x, y), rng = work.data(), np.random.default_rng(0)
    laplace = ldp.mechanisms.Laplace(epsilon=EPSILON, num_classes=CLASSES)
    method = ldp.methods.alibi(
        model, OPTIMIZER, laplace, bfloat16=jax.default_backend() != "cpu"
    )
    state = method.init(jax.random.key(0), ldp.secret_key(), x, y)
    step = jax.jit(method.step, donate_argnums=0)

    def run():
        nonlocal state
        for rows in rng.permutation(len(x)).astype(np.int32).reshape(work.steps, -1):
            state, _ = step(state, x[rows], rows)
        jax.block_until_ready(state)

    return run


def teachers(work: Work, model):
    x, y = work.data()
    own = x.reshape(work.members, work.rows, *work.shape), y.reshape(work.members, -1)
    loss = optax.softmax_cross_entropy_with_integer_labels
    member = ldp.training.members.supervised(
        ldp.training.Trainer(model, OPTIMIZER, loss),
        steps=work.steps,
        batch_size=work.batch,
    )

    def run():
        logits = ldp.training.train_ensemble(
            member, jax.random.key(0), own, x[: work.queries]
        )
        votes = ldp.mechanisms.count_votes(logits.argmax(-1), CLASSES)
        assert np.mean(votes.argmax(-1) == y[: work.queries]) > 0.9

    return run


def views(work: Work):
    batches = jax.device_put([*np.split(work.images(), work.steps)])

    @jax.jit
    def both(number, images):
        keys = jax.random.split(jax.random.key(number))
        return ldp.augment.weak_view(keys[0], images), ldp.augment.strong_view(
            keys[1], images
        )

    return lambda: jax.block_until_ready([both(*pair) for pair in enumerate(batches)])


def _loss_and_gradient(work: Work, loss, targets):
    logits = jnp.asarray(work.data()[0])
    both = jax.jit(jax.value_and_grad(lambda z, t: loss(z, t).mean()))

    def run():
        for _ in range(work.steps):
            jax.block_until_ready(both(logits, targets))

    return run


def posterior_loss(work: Work):
    laplace = ldp.mechanisms.Laplace(epsilon=EPSILON, num_classes=work.shape[0])
    return _loss_and_gradient(
        work,
        lambda z, release: ldp.posterior_loss(z, laplace.log_likelihood(release)),
        laplace.randomize(ldp.secret_key(), jnp.asarray(work.data()[1])),
    )


def cross_entropy(work: Work):
    loss = optax.softmax_cross_entropy_with_integer_labels
    return _loss_and_gradient(work, loss, jnp.asarray(work.data()[1]))


def prepare(name: str, work: Work):
    """Returns the function to time for the work `name`."""
    cnn = ldp.models.CNN(CLASSES)
    return {
        "cnn": lambda: alibi(work, cnn),
        "wrn": lambda: alibi(work, ldp.models.WideResNet(CLASSES, 16, 4)),
        "mlp-teachers": lambda: teachers(work, ldp.models.MLP(CLASSES, (HIDDEN,), 0.0)),
        "cnn-teachers": lambda: teachers(work, cnn),
        "views": lambda: views(work),
        "loss": lambda: posterior_loss(work),
    }[name]()
