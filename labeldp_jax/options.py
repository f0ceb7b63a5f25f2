"""The settings of `fit`, from which the flags of `labeldp train` are made.

This module imports no JAX, so that `--help` is quick. `None` leaves the choice to the method.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from labeldp_jax import errors

Part = object
"""A model, mechanism, aggregator or optimiser of the user's own. The method checks it."""

DECIMAL_HELP = ". or , for numbers such as 1.234 that can be read with either"
ALLOW_HELP = "overrule the refusal that names NAME; the privacy statement says so"


def flag(
    metavar: str | None,
    help: str | None = None,
    default: object = None,
    **keywords: object,
) -> Any:
    """Returns a dataclass field that becomes a flag. `keywords` go to `add_argument`."""
    metadata = {"metavar": metavar, "help": help, **keywords}
    return dataclasses.field(default=default, metadata=metadata)


def names(options: type) -> tuple[str, ...]:
    """Returns the names of the settings in one of this module's classes."""
    return tuple(field.name for field in dataclasses.fields(options))


def _check_if_set(
    options: object, check: Callable[[str, Any], object], *settings: str
) -> None:
    """Replaces each of `settings` that is not None by what `check` returns for it."""
    for name in settings:
        if (value := getattr(options, name)) is not None:
            object.__setattr__(options, name, check(name, value))


def _count(name: str, value: int) -> int:
    return errors.integer(name, value, 1)


def _seed(name: str, value: int) -> int:
    return errors.integer(name, value, 0, 2**32 - 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read the data."""

    ignore: Sequence[str] = flag("A,B", "columns that are not features", ())
    categorical: Sequence[str] = flag("A,B", "columns of codes, not numbers", ())
    text: Sequence[str] = flag("A,B", "columns of free text", ())
    encoding: str | None = flag("NAME", "of text files, such as cp1252")
    decimal: str | None = flag("MARK", DECIMAL_HELP)
    image_size: int | None = flag(
        "PIXELS", "for a folder of images, or a pretrained encoder"
    )
    allow: Sequence[str] = flag("NAME", ALLOW_HELP, ())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Common:
    """The method, the budget and the model."""

    method: str = flag(
        "M",
        "auto (default), alibi, rr, subset, lp-mst, cluster-prior, cluster-counts, "
        "staged-counts, label-sums, pate, pate-fm, dp-sgd, pd-sgd or none; for numbers, "
        "staged-sums, two-part, unbiased or rr-on-bins",
        "auto",
    )
    epsilon: float | None = flag("E", "the most to spend")
    delta: float | None = flag("D", "default: 0, pure DP")
    model: str | Part | None = flag(
        "M",
        "trees, sparse-linear, linear, mlp, cnn, fast-cnn, resnet18 or wrn-DEPTH-WIDTH",
    )
    encoder: str | Part | None = flag(
        "E",
        "patches, kernel, whiten, standardize, scattering, bytes or none; or for images and "
        "text, pretrained:NAME with a Hugging Face name or a folder",
    )
    effort: str | None = flag("normal|high", "high buys accuracy with time")
    seed: int = flag("N", "fixes all but the noise", 0)
    noise_seed: int | None = flag("N", "repeatable noise: NOT private")

    def __post_init__(self) -> None:
        _check_if_set(self, _seed, "seed", "noise_seed")
        _check_if_set(self, errors.positive, "epsilon")
        _check_if_set(self, errors.fraction, "delta")
        if self.effort not in (None, "normal", "high"):
            raise errors.SettingsError(
                f"effort must be normal or high, got {self.effort!r}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """Training, whose defaults follow the data."""

    epochs: int = flag("N", default=dataclasses.MISSING)
    optimizer: str | Part = flag(
        "adamw|sgd|muon", "default: adamw; for fast-cnn, muon", "adamw"
    )
    batch_size: int = flag("N", default=64)
    learning_rate: float = flag("X", default=2e-3)
    weight_decay: float = flag("X", default=0.05)
    ema_decay: float = flag("X", "of the moving average of the weights", 0.998)
    flip: bool = flag(None, "mirror images at random", False)
    crop: int = flag("PIXELS", "shift images at random", 0)
    mixup: float = flag("ALPHA", default=0.0)
    validation_fraction: float = flag("X", "the share of rows held out", 0.1)
    patience: int = flag("N", "stop after N epochs without a new best", 0)
    bfloat16: bool = flag(None, "default: for convolutions on an accelerator", False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Nothing:
    """A method with no settings of its own."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Posteriors:
    """A network that learns from randomized classes, or from cluster-counts."""

    prior: str | None = flag(
        "head|none", "start from a linear head; default: wherever that helps"
    )
    rounds: int | None = None  # PATE has the flag.

    def __post_init__(self) -> None:
        _check_if_set(self, _count, "rounds")
        is_named = isinstance(self.prior, str) and self.prior in ("head", "none")
        if not (self.prior is None or is_named):
            raise errors.SettingsError(
                f"prior must be head or none, got {self.prior!r}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Local(Posteriors):
    """Methods that randomize each label."""

    post_processing: str | None = flag(
        "P",
        "posterior, debiased, uniform-prior, softmax, min-max, projection or argmax",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Alibi(Local):
    """alibi, and auto."""

    mechanism: str | Part | None = flag(
        "M",
        "laplace (default), gaussian, rr or subset; for numbers, unbiased or laplace",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Central:
    """Methods that release totals. From Python they take a `Totals` of your own."""

    mechanism: Part | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counts(Central, Posteriors):
    """cluster-counts."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfNumbers:
    """Methods that randomize each number. From Python they take a randomizer with a prior."""

    mechanism: str | Part | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LpMst:
    """lp-mst."""

    stages: int = flag("N", "default: 2", 2)

    def __post_init__(self) -> None:
        errors.integer("stages", self.stages, 2, 20)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Teachers:
    """pate and pate-fm, whose defaults follow the budget."""

    teachers: int | None = flag("N", "the shards that the labelled rows are cut into")
    aggregator: str | Part | None = flag(
        "A",
        "gnmax (default), lnmax (default without a delta), confident, margin or interactive",
    )
    threshold: float | None = flag("T", "in votes; for pd-sgd, in batches")
    sigma1: float | None = flag("S", "the noise of the threshold check")
    sigma2: float | None = flag("S", "the noise of an answer; for lnmax, its scale")
    max_queries: int | None = flag("N", "stop after N queries")
    max_answers: int | None = flag("N", "or after N answers")
    rounds: int | None = flag(
        "N", "for interactive (default: 2); or of training from a prior"
    )
    teacher_model: str | Part | None = flag("M", "--model names the student")
    teacher_epochs: int | None = flag("N")

    def __post_init__(self) -> None:
        counts = ("teachers", "max_queries", "max_answers", "rounds", "teacher_epochs")
        _check_if_set(self, _count, *counts)
        _check_if_set(self, errors.positive, "sigma1", "sigma2")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pate(Teachers):
    """pate."""

    teacher_epsilon: float | None = flag("E", "train the teachers by DP-SGD")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PateFm(Teachers):
    """pate-fm, where an epoch is as many steps as the pool has batches."""

    preset: str | None = flag("P", "small (default), cifar10 or cifar100")
    teacher_steps: int | None = flag("N", "in place of --teacher-epochs")
    steps: int | None = flag("N", "the student's, in place of --epochs")
    unlabelled_ratio: int | None = flag("N", "unlabelled rows for each labelled one")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DpSgd:
    """dp-sgd."""

    protect: str = flag("record|label", "default: record", "record")
    clip_norm: float = flag("X", "the bound on one row's gradient", 0.1)
    noise_multiplier: float | None = flag("X", "default: from --epsilon")
    microbatch_size: int | None = flag(
        "N", "the rows whose gradients are held at once; default: by the device"
    )

    def __post_init__(self) -> None:
        if self.protect not in ("record", "label"):
            raise errors.SettingsError(
                f"protect must be record or label, got {self.protect!r}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PdSgd:
    """pd-sgd, which tunes what is not given."""

    sigma: float | None = flag("X", "the noise on a gradient")
    gamma: float | None = flag("X", "the tolerance of the test")
    threshold: float | None = None  # PATE has the flag.
    tolerance: float = flag("X", "the accuracy that tuning may give up", 0.02)
    rejection: float = flag("X", "the share of steps that it should reject", 0.2)

    def __post_init__(self) -> None:
        _check_if_set(self, errors.positive, "sigma", "gamma", "threshold", "rejection")
        _check_if_set(self, errors.fraction, "tolerance", "rejection")


WITH_FLAGS = (
    *(Reading, Common, Training),
    *(Posteriors, Local, Alibi, LpMst, Teachers, Pate, PateFm, DpSgd, PdSgd),
)
"""Each becomes a group of flags, under the first line of its docstring."""
