"""PATE on the digits from public parts, with teachers of our own under pmap and vmap."""

import jax
import numpy as np

import labeldp_jax as ldp

digits = ldp.data.read("digits")
centre = digits.train.x.mean(0)  # The features are public; the labels are not.


def prepare(images):
    rows = (images - centre).reshape(len(images), -1)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


x, y = prepare(digits.train.x), digits.train.y
devices = jax.local_device_count()
teacher = ldp.training.members.ridge(10)
method = ldp.methods.pate(
    teacher,
    ldp.models.Linear(10),
    ldp.mechanisms.GNMax(sigma=8),
    num_teachers=devices * max(1, 80 // devices),
    num_classes=10,
    epsilon=8.0,
    delta=1e-5,
)
key, noise_key = jax.random.key(0), ldp.secret_key()

# Secret shards, laid out as [devices, teachers on each, rows].
shards = method.shard(noise_key, len(x))
shards = shards.reshape(devices, -1, shards.shape[1])
queries = np.random.default_rng(0).permutation(len(x))[:300]


def predict(own_x, own_y):
    """One teacher, which sees its own shard alone."""
    weights = teacher.init(key, (own_x, own_y), None)
    return ldp.mechanisms.cast_votes(teacher.output(weights, x[queries]))


predictions = jax.pmap(jax.vmap(predict))(x[shards], y[shards])
votes = ldp.mechanisms.count_votes(predictions.reshape(-1, len(queries)), 10)

# The scan offers every query, and the account stops the answers at the budget.
state = method.begin(noise_key, votes, queries)
state, answers = jax.lax.scan(method.ask, state, length=len(queries))

student = method.init_student(key, state, x)
student, _ = jax.lax.scan(method.step, student, length=method.student.steps)

guesses = method.logits(student, prepare(digits.test.x)).argmax(-1)
accuracy = np.mean(guesses == digits.test.y)
print(f"{answers.from_teachers.sum()} of {len(queries)} queries were answered")
print(f"test accuracy {accuracy:.1%} at {student.guarantee()}")
