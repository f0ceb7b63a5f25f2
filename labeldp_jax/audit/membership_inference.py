"""The membership audit: it trains models on known halves of the data, and attacks each."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from labeldp_jax import errors
from labeldp_jax.audit import attacks, label_canaries, roc
from labeldp_jax.audit.subject import Subject, Train
from labeldp_jax.base import Json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_USUAL_ROWS = 10_000
_MAX_UNSEEN = 2_500


@dataclasses.dataclass(frozen=True, eq=False)
class MembershipAudit:
    """Holds how well each membership inference attack told training rows from other rows.

    It is computed from the true labels, so it is private.

    Attributes:
      attacks: For each attack: `auc`, the area under its ROC curve; `advantage`, its true
        positive rate (TPR) minus its false positive rate (FPR); the TPR at 1% and 0.1% FPR;
        their `intervals`; and the same figures `per_class`.
      accuracy: The models' mean accuracy on rows that none of them saw.
      worst_class_accuracy: The same, for the class where it is lowest.
      notes: Caveats about these figures, in words.
      scores: Each attack's scores, as [models, examples]. A higher score means "member".
      is_in: [models, examples]: whether each model was trained on each example.
    """

    attacks: dict[str, Json]
    accuracy: float
    worst_class_accuracy: float
    notes: list[str]
    scores: dict[str, np.ndarray] = dataclasses.field(repr=False)
    is_in: np.ndarray = dataclasses.field(repr=False)

    def summary(self) -> Json:
        """Returns the findings as a dictionary for JSON, without each example's scores."""
        shown = {
            f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr
        }
        return shown | dict(zip(("models", "examples"), self.is_in.shape, strict=True))

    def __str__(self) -> str:
        def cell(figures: Json, name: str, form: str) -> str:
            if figures[name] is None:
                return "too few examples"
            return "{0:{3}} ({1:{3}} to {2:{3}})".format(
                figures[name], *figures["intervals"][name], form
            )

        forms = {"auc": ".3f", "advantage": ".3f", **dict.fromkeys(roc.RATES, ".2%")}
        rows = [["attack", "AUC", "advantage", "TPR at 1% FPR", "TPR at 0.1% FPR"]]
        rows += [
            [name, *(cell(figures, *f) for f in forms.items())]
            for name, figures in self.attacks.items()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        accuracy = f"accuracy on unseen rows {self.accuracy:.1%}"
        accuracy += f", worst class {self.worst_class_accuracy:.1%}"
        return "\n".join([*lines, accuracy, *self.notes])

    def plot(self) -> "Figure":
        """Plots each attack's ROC curve on log axes, which show the most exposed examples."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7.5, 4.5), layout="constrained")
        axes = figure.subplots()
        least = 1 / (~self.is_in).sum()
        for name, scores in self.scores.items():
            label = f"{name} ({self.attacks[name]['auc']:.3f})"
            axes.plot(
                *roc.Ranking(scores, self.is_in).curve(), label=label, linewidth=1.2
            )
        axes.plot([least, 1], [least, 1], ":", color="grey", label="chance")
        axes.set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1))
        axes.set(
            xlabel="false positive rate",
            ylabel="true positive rate",
            title="Private: an audit reads the true labels",
        )
        figure.legend(loc="outside right center", title="attack (AUC)")
        return figure


def _halves(rng: np.random.Generator, models: int, examples: int) -> np.ndarray:
    """Returns [models, examples] of membership, in pairs that split the examples evenly."""
    first = rng.permuted(
        np.tile(np.arange(examples) % 2 == 0, (models // 2, 1)), axis=1
    )
    return np.stack([first, ~first], 1).reshape(models, examples)


def _measure(
    scores: np.ndarray, is_in: np.ndarray, classes: dict[str, np.ndarray]
) -> Json:
    """Returns one attack's figures, on all examples and on those that each class marks."""
    per_class = {
        name: roc.measure(scores[:, in_class], is_in[:, in_class], intervals=False)
        for name, in_class in classes.items()
    }
    return roc.measure(scores, is_in) | {"per_class": per_class}


def _notes(protects: str | None, is_in: np.ndarray) -> list[str]:
    notes = [
        f"A false positive rate of {rate:.1%} needs "
        f"{roc.MIN_FALSE_POSITIVES / rate:,.0f} scores of "
        f"non-members, and there are {(~is_in).sum():,}; use more rows or references."
        for rate in roc.RATES.values()
        if rate * (~is_in).sum() < roc.MIN_FALSE_POSITIVES
    ]
    if protects in ("label", "user-labels"):
        notes.append(
            "Label DP does not protect membership, so a strong attack here breaks no claim."
        )
    return notes


def membership(
    x: object,
    y: object = None,
    *,
    references: int = 16,
    rows: int | None = None,
    canaries: int = 0,
    train: Train | None = None,
    **options: Any,
) -> MembershipAudit:
    """Measures how well attackers can tell which rows a model was trained on.

    It trains `references` + 2 models, attacks each pair of them with the others as references,
    and pools the results. The attacks are a loss threshold, the population attack, shadow
    models, the likelihood ratio attack (LiRA) and the robust membership inference attack (RMIA).

    Args:
      x: The features, as in `fit`. `y` is the labels, likewise.
      references: The number of models that an attack learns from: even, and at least 4.
      rows: How many rows to use, of which each model gets half; by default up to 10,000.
      canaries: Mislabel this many rows and attack only those, since such rows are the most
        exposed. Each model then gets half of them, and all of the other rows.
      train: Your own training function, as in `audit.canaries`.
      **options: The arguments of `fit`. The findings go to the private folder, which also
        keeps the models' outputs, so that the same audit does not train again.
    """
    subject = Subject.of(x, y, train, options)
    inputs = subject.given
    rng = subject.rng
    if errors.integer("references", references, 4) % 2:
        raise errors.SettingsError(f"references must be even, got {references}.")
    if len(inputs.x) < 20:
        raise errors.DataError("A membership audit needs at least 20 rows.")
    usual = min(_USUAL_ROWS, len(inputs.x) * 4 // 5)
    rows = errors.integer("rows", usual if rows is None else rows, 8, len(inputs.x) - 4)
    count = errors.integer("canaries", canaries, 2, rows) if canaries else rows
    count -= count % 2
    order = rng.permutation(len(inputs.x))
    attacked = order[:count]
    unseen = order[rows:][:_MAX_UNSEEN]
    labels = inputs.y.copy()
    if canaries:
        wrong = label_canaries.candidates(rng, labels[attacked], inputs.space.outputs)
        labels[attacked] = wrong[1]
    is_in = _halves(rng, references + 2, count)
    always = order[count : rows if canaries else 0]
    members = np.array(
        [rng.permutation(np.r_[attacked[half], always]) for half in is_in]
    )
    protects = subject.guarantee(members.shape[1]).protects

    with subject.store(
        audit="membership", references=references, rows=rows, canaries=canaries
    ) as store:
        asked = np.r_[attacked, unseen]
        logits = subject.log_probabilities(labels, members, asked, store, together=True)
        subject.progress.say("attacking")
        scores = attacks.scores(
            attacks.Outputs.of(logits[:, :count], labels[attacked]),
            is_in,
            attacks.Outputs.of(logits[:, count:], labels[unseen]),
        )
        classes = {
            str(inputs.space.describe()["classes"][c]): labels[attacked] == c
            for c in np.unique(labels[attacked])
        }
        measured = {
            name: _measure(values, is_in, classes) for name, values in scores.items()
        }
        right = (logits[:, count:].argmax(-1) == labels[unseen]).mean(0)
        worst = min(
            right[labels[unseen] == c].mean() for c in np.unique(labels[unseen])
        )
        audit = MembershipAudit(
            measured,
            float(right.mean()),
            float(worst),
            _notes(protects, is_in),
            scores,
            is_in,
        )
        subject.file("membership", audit)
    return audit
