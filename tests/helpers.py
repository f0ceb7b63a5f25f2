"""Data, keys and statistics that many tests share."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import labeldp_jax as ldp
from labeldp_jax.app.run.labels import RunLabels


def chacha_key(seed):
    """A secret key made repeatable: the real generator under a seeded test."""
    words = np.random.default_rng(seed).integers(2**32, size=8, dtype=np.uint32)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(ldp.secret_key()))


def blobs(rows=300, classes=3, columns=5, seed=0):
    """Well-separated clusters, one a class. Too easy to tell how well a method learns."""
    centres = 4 * np.random.default_rng(99).normal(size=(classes, columns))
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=rows)
    return (centres[y] + rng.normal(size=(rows, columns))).astype(np.float32), y


def wedges(rows=3000, seed=0):
    """Three classes that share one round cloud, so only labels show where they part.

    One label a class scores about 55%, and the right linear model 100%.
    """
    x = np.random.default_rng(seed).normal(size=(rows, 5)).astype(np.float32)
    return x, x[:, :3].argmax(1)


def p_value(draws, law):
    """The chi-square p-value of integer draws under a law given up to a factor."""
    law = np.asarray(law, float)
    counts = np.bincount(np.asarray(draws).ravel(), minlength=len(law))
    return stats.chisquare(counts, counts.sum() * law / law.sum()).pvalue


def published(folder):
    """Every file of a result folder, with the one timing taken out."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    files["report.json"] = {**json.loads(files["report.json"]), "seconds": None}
    return files


def kept(stored, resumed):
    """Tells whether a resumed private folder has all that the stored one drew, unchanged."""
    names = json.loads((stored / "run.json").read_text())["drawn"]
    files = [f"{name}.safetensors" for name in names]
    return bool(files) and all(
        (stored / f).read_bytes() == (resumed / f).read_bytes() for f in files
    )


def hold_releases(monkeypatch):
    """Makes every later run get the releases of the first. Returns them, by name."""
    drawn, draw = {}, RunLabels._draw

    def replay(self, name, about, fresh):
        if name not in drawn:
            drawn[name] = draw(self, name, about, fresh)
        return drawn[name]

    monkeypatch.setattr(RunLabels, "_draw", replay)
    return drawn


def watch_features(monkeypatch):
    """Returns a list that gets each run's private features, in the order of its input."""
    seen, init = [], RunLabels.__init__

    def watch(self, records, *arguments):
        init(self, records, *arguments)
        seen.append(np.asarray(records.features)[np.argsort(records.places)])

    monkeypatch.setattr(RunLabels, "__init__", watch)
    return seen


@dataclasses.dataclass(frozen=True)
class Erasure:
    """A user's own randomizer: says nothing half the time, else randomized response."""

    num_classes: int
    epsilon: float = 3.0

    @property
    def event(self):
        return ldp.accounting.DpEvent(self.epsilon)

    def randomize(self, key, labels):
        first, second = jax.random.split(key)
        logits = self.epsilon * jax.nn.one_hot(labels, self.num_classes)
        erased = jax.random.bernoulli(first, 0.5, labels.shape)
        return jnp.where(erased, -1, jax.random.categorical(second, logits))

    def log_likelihood(self, release):
        return self.epsilon * jax.nn.one_hot(release, self.num_classes)
