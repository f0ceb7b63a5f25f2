"""The data and the training that an audit attacks, and where it keeps what it finds."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from labeldp_jax import accounting, errors, storage
from labeldp_jax.app import inputs, own_training, reading
from labeldp_jax.app.own_training import Train
from labeldp_jax.app.progress import ConsoleProgress
from labeldp_jax.app.run import folders
from labeldp_jax.app.run.store import RunStore, open_store
from labeldp_jax.app.settings import Settings
from labeldp_jax.audit import references
from labeldp_jax.base import Json, Progress
from labeldp_jax.runtime import hosts

PRIVATE = (
    "An audit trains on the true labels again, so its models and scores "
    "are outside the guarantee."
)

_NOTE = "audit.json"
_NOT_AUDITED = (
    *("range", "loss", "pair", "chosen", "rejected", "weight", "exposure"),
    *("votes", "exchange", "update", "manifest", "test_manifest"),
    *("ledger", "budget", "composition", "group", "max_rows_per_group"),
)
# The arguments of `fit` that may be a user's own code.
_PARTS = ("method", "model", "teacher_model", "mechanism", "aggregator", "optimizer")


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """Checked data, and either the arguments of `fit` or the user's own `train`.

    Attributes:
      how: The arguments of `fit` that say how to read the data; `options` has the others.
      stated: The guarantees that the models from `train` have stated so far.
    """

    given: inputs.Inputs
    how: reading.Reading
    train: Train | None
    options: dict[str, Any]
    out: Path | None
    private: Path | None
    progress: Progress
    stated: list[accounting.Guarantee] = dataclasses.field(default_factory=list)

    @classmethod
    def of(
        cls, x: Any, y: Any, train: Train | None, options: dict[str, Any]
    ) -> "Subject":
        """Sorts the arguments of `fit` into those that read, train and store."""
        private = folders.private_path(options.get("out"), options.get("private_dir"))
        subject = cls._of(x, y, train, options, reading.begun_with(private))
        subject.given.say_columns(subject.progress)
        return subject

    @classmethod
    @hosts.all_or_none()
    def _of(
        cls,
        x: Any,
        y: Any,
        train: Train | None,
        options: dict[str, Any],
        begun_with: Json,
    ) -> "Subject":
        options = {name: value for name, value in options.items() if value is not None}
        if refused := [name for name in _NOT_AUDITED if name in options]:
            raise errors.SettingsError(f"An audit takes no {refused[0]}; leave it out.")
        of_reading = reading.Reading.among(options)
        how = reading.Reading(**of_reading, **begun_with)
        options = {name: options[name] for name in options if name not in of_reading}
        asked = Settings.of({name: options.get(name) for name in ("method", "protect")})
        is_hidden = train is None and asked.hides_features
        how = dataclasses.replace(how, private_features=is_hidden)
        progress = ConsoleProgress(options.pop("progress", False))
        how = how.with_encoder(
            options.get("encoder"), options.get("bfloat16"), progress
        )
        if how.embedder is not None:  # The rows are encoded once, for all models.
            options.pop("bfloat16", None)
            del options["encoder"]
        sources = {name: options.pop(name, None) for name in ("test", "public")}
        given = inputs.check(x, y, options.pop("classes", None), how, **sources)
        if given.manifest or (given.test and given.test.manifest):
            raise errors.DataError(
                "These labels are randomized already; an audit needs true ones."
            )
        is_embedded = given.info().is_embedded and not references.reads_table(given)
        if train is None and is_embedded:
            # An encoder that changes nothing tells each fit that the rows are embeddings.
            options["encoder"] = np.asarray
        out = options.pop("out", None)
        private = folders.private_folder(out, options.pop("private_dir", None))
        if out is not None:
            storage.check_replaceable(
                Path(out, _NOTE), [x], lambda path: storage.read_json(path, "audit")
            )
        if train is not None:
            own_training.check_options(options, ("epsilon", "delta", "seed"))
        options["seed"] = errors.integer("seed", options.get("seed", 0), 0, 2**31)
        return cls(given, how, train, options, out and Path(out), private, progress)

    @property
    def rng(self) -> np.random.Generator:
        """The audit's own randomness, which shares nothing with training's."""
        return np.random.default_rng([self.options["seed"], *b"audit"])

    def guarantee(self, rows: int) -> accounting.Guarantee:
        """Checks the settings, and returns the best claim of training on so many rows."""
        if self.train is None:
            plan = references.plan(self.given, rows, self.options)
            held = (plan.planned.guarantee, *plan.other_guarantees)
            replacing = [one for one in held if one.neighbours == "replace-one"]
            return min(replacing, key=lambda one: one.epsilon or 0, default=held[0])
        return own_training.claim(
            self.options.get("epsilon"), self.options.get("delta")
        )

    @contextlib.contextmanager
    def store(self, **about: Any) -> Iterator[RunStore]:
        """Opens the cache of models' outputs. It is off for a user's code, which may change."""
        identity = about | self.given.digests()
        if self.train is None:
            identity |= Settings.of(self.options).describe()
        with open_store(self.private, identity) as store:
            is_ours = self.train is None and all(
                isinstance(self.options.get(name), str | None) for name in _PARTS
            )
            yield store if is_ours else RunStore()

    def log_probabilities(
        self,
        labels: np.ndarray,
        rows: np.ndarray,
        asked: np.ndarray,
        store: RunStore,
        *,
        together: bool,
    ) -> np.ndarray:
        """Trains a model on each line of `rows`, and returns [models, len(asked), classes]."""
        given = self.given._replace(y=labels)
        if self.train is None:
            return references.fit_many(
                given,
                self.how,
                rows,
                asked,
                self.options,
                store,
                self.progress,
                together=together,
            )
        outputs, x = [], given.x[asked]
        for own in rows:
            model = self.train(given.x[own], labels[own])
            outputs.append(
                own_training.log_probabilities(model, x, given.space.outputs)
            )
            if guarantee := own_training.stated_guarantee(model):
                self.stated.append(guarantee)
        return np.stack(outputs)

    def file(self, kind: str, found: Any) -> None:
        """Writes the findings to the private folder, and to `out` a note on where they are."""
        if not hosts.is_leader():
            return
        if self.private is not None:
            storage.write_json(
                self.private / f"{kind}.json", "audit", found.summary(), private=True
            )
            storage.write_figure(
                self.private / f"{kind}.png", found.plot(), private=True
            )
            self.progress.say(
                f"the findings are in {self.private / kind}.json and .png"
            )
        if self.out is not None:
            note = f"{PRIVATE} They are in the private folder, as {kind}.json and {kind}.png."
            storage.write_json(self.out / _NOTE, "audit", {"note": note})
