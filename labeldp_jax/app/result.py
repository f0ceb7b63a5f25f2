"""The `Result` of `fit`, a trained model with its guarantee, and its saving and loading."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from labeldp_jax import accounting, array_ops, data, storage
from labeldp_jax._exports import Deferred
from labeldp_jax.app import predictions
from labeldp_jax.app.run import folders
from labeldp_jax.app.weighting import Exposure, PerRow
from labeldp_jax.base import Json
from labeldp_jax.data import label_readers
from labeldp_jax.data.featurizers import Layout
from labeldp_jax.data.label_readers import (
    ClassReader,
    LabelReader,
    NumberReader,
    PairReader,
)
from labeldp_jax.data.pair_layout import PairLayout
from labeldp_jax.data.tables import files
from labeldp_jax.data.tables.schema import Schema
from labeldp_jax.errors import DataError, SettingsError, StorageError
from labeldp_jax.predictors.network import Mixture, PairNetwork, log_softmax
from labeldp_jax.pretrained.items import Embedder
from labeldp_jax.runtime import forks

if TYPE_CHECKING:
    import chex
    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    from matplotlib.figure import Figure

    import labeldp_jax.app.progress as console
    from labeldp_jax import training
    from labeldp_jax.app import plots, reporting
    from labeldp_jax.pretrained import choosing
    from labeldp_jax.runtime import hosts
else:
    chex = Deferred("chex")
    jax = Deferred("jax")
    jnp = Deferred("jax.numpy")
    training = Deferred("labeldp_jax.training")
    reporting = Deferred("labeldp_jax.app.reporting")
    plots = Deferred("labeldp_jax.app.plots")
    console = Deferred("labeldp_jax.app.progress")
    choosing = Deferred("labeldp_jax.pretrained.choosing")
    hosts = Deferred("labeldp_jax.runtime.hosts")


def _features_of(source: object, encoding: str | None, decimal: str | None) -> Any:
    """Returns the features of a source's test split, or of its only one."""
    return (
        data.read(source, encoding=encoding, decimal=decimal, keep_empty_rows=True)
        .split()
        .x
    )


def classes_of(space: LabelReader) -> np.ndarray:
    """Returns the classes of a label space, which for numbers are none."""
    return space.values if isinstance(space, ClassReader) else np.empty(0)


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """Holds a trained model with its privacy guarantee and its training report.

    `fit` and `load` return it. All of it may be shared under `guarantee`.

    Attributes:
      guarantee: What is protected, and with which epsilon and delta.
      classes: The classes, in the order of the probabilities. For preferences they are the
        two sides of a pair, and for numeric labels there are none.
      input_shape: The shape of one row of features.
      report: Scores, settings and training history, as in `report.json`.
    """

    guarantee: accounting.Guarantee
    classes: np.ndarray
    input_shape: tuple[int, ...]
    report: Json = dataclasses.field(repr=False)
    _input_dtype: str = dataclasses.field(repr=False)
    _network: Mixture = dataclasses.field(repr=False)
    _schema: Schema | None = dataclasses.field(repr=False)
    _private_dir: Path | None = dataclasses.field(repr=False)
    _space: LabelReader = dataclasses.field(repr=False)
    _embedder: Embedder | None = dataclasses.field(repr=False)
    _exposure: Exposure | None = dataclasses.field(default=None, repr=False)

    @property
    def space(self) -> LabelReader:
        """The kind of label that the model predicts.

        Its `kind` is "classes", "numbers" or "preferences".
        """
        return self._space

    @property
    def _layout(self) -> Layout:
        space = self.space
        if isinstance(space, PairReader) and space.pairing.columns:
            return PairLayout(self._schema, columns=space.pairing.columns)
        return Layout(self._schema)

    def _may_be_label(self, column: str) -> bool:
        """Tells whether a column is the label's; if none was recorded, whether it is unused."""
        if label := self.report.get("label"):
            return files.key(column) == files.key(label)
        fields = self._schema.fields if self._schema else ()
        return files.key(column) not in [field.name for field in fields]

    def _of_arrays(self, *, is_paired: bool, shape: tuple[int, ...]) -> Layout:
        """Returns the layout of arrays. For a model of a table, an array is its features."""
        embedder = self._embedder if self._schema is None else None
        return Layout(shape=shape, embedder=embedder, is_paired=is_paired)

    def _check_runs(self) -> None:
        """Raises if predicting would hang in this process."""
        is_pretrained = self._embedder and self._embedder.describe()["name"] is not None
        if is_pretrained or self._network.needs_jax:
            forks.check_jax_runs()

    def _plain_row(self, x: object) -> np.ndarray | None:
        """Returns the features of one dict, if they can be had without reading a table."""
        if self._schema is None or len(self.input_shape) > 1 or not isinstance(x, dict):
            return None
        return self._schema.plain_row(x)

    @property
    def params(self) -> chex.ArrayTree:
        """The model's trained parameters, as a pytree; for an ensemble, a tuple of them."""
        return self._network.params

    @property
    def statement(self) -> str:
        """The privacy statement: a Markdown page for whoever must approve sharing the model."""
        return reporting.statement_of(self.report, self.guarantee)

    def features(
        self, x: object, *, encoding: str | None = None, decimal: str | None = None
    ) -> np.ndarray:
        """Converts raw inputs, as `fit` takes them, to the array that `apply` takes.

        The array has the shape [rows, *input_shape]. Columns are read as in training, with a
        warning for the cells that give no feature. A dict is one row, or a column for each key.
        `encoding` is the encoding of a text file, and `decimal` its decimal mark if that is not
        training's. For a model with sparse features of ids or text, the last columns hold what
        those add to each class's logit. A pretrained encoder is applied here, and not in `apply`.
        """
        self._check_runs()
        if (row := self._plain_row(x)) is not None:
            return row
        x = _features_of(x, encoding, decimal)
        if self._schema is None or not isinstance(x, pa.Table):
            is_paired = isinstance(self.space, PairReader)
            return self._of_arrays(is_paired=is_paired, shape=self.input_shape).rows(x)
        layout = self._layout
        reads_sparse = self.input_shape[-1] != self._schema.width
        sparse_x = layout.sparse_x(x) if reads_sparse else None
        return self._network.joined(layout.rows(x), sparse_x)

    def apply(
        self, params: chex.ArrayTree, x: jax.Array, *, exposure: jax.Array | None = None
    ) -> jax.Array:
        """Runs the model's forward pass on a batch from `features`, as a pure JAX function.

        It returns [rows, classes] of log-probabilities, or for numeric labels [rows] of
        predictions. It includes any fitted encoder, and is differentiable in `params` and `x`.
        A model that was trained with exposures needs `exposure`, float[rows].
        """
        forks.check_jax_runs()
        if (exposure is None) != (self._exposure is None):
            raise SettingsError("Give an exposure if, and only if, training had one.")
        if x.shape[1:] != self.input_shape:
            raise DataError(
                f"The model takes rows of shape {self.input_shape}, got {x.shape[1:]}."
            )
        outputs, space = self._network.apply(params, x), self.space
        if self._exposure is not None:
            outputs += self._exposure.offsets(jnp.asarray(exposure))[:, None]
        if isinstance(space, NumberReader):
            return space.unscaled(space.means(outputs))
        return outputs

    def own_model(self) -> Any:
        """Returns the trained form of the model that you passed to `fit`.

        That is a trained flax NNX module, the parameters of an `(init, apply)` pair, or a flax
        linen module's variables; see `training.own_form`.
        """
        forks.check_jax_runs()
        if len(self._network.networks) > 1:
            raise SettingsError("This result averages several models; use its params.")
        network = self._network.networks[0]
        shape = self.input_shape[isinstance(network, PairNetwork) :]
        batch = network.encoder(np.zeros((1, *shape), self._input_dtype))
        return training.own_form(network.module, network.variables, jnp.asarray(batch))

    def predict_proba(
        self, x: object, *, encoding: str | None = None, decimal: str | None = None
    ) -> np.ndarray:
        """Returns the class probabilities, [rows, classes], for features as `fit` takes them."""
        if not len(self.classes):
            raise SettingsError("This model predicts numbers; use predict.")
        logits = self._network.logits(
            self.features(x, encoding=encoding, decimal=decimal)
        )
        return np.exp(log_softmax(logits.astype(float)))

    def predict(
        self,
        x: object,
        *,
        exposure: PerRow | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> np.ndarray:
        """Returns each row's most probable class, or for numeric labels its predicted mean.

        Args:
          exposure: For a model that was trained with exposures, those of the rows or the name of
            their column. By default it is the column that training had.
        """
        if self._exposure is not None:
            x = _features_of(x, encoding, decimal)
        outputs = self._network.logits(
            self.features(x, encoding=encoding, decimal=decimal)
        )
        if self._exposure is not None:
            exposures = self._exposure.of(x, exposure, len(outputs))
            outputs = outputs + self._exposure.offsets(exposures)[:, None]
        elif exposure is not None:
            raise SettingsError(
                "This model was trained without an exposure; leave it out."
            )
        return self.space.predict(outputs)

    def reward(
        self, items: Any, *, encoding: str | None = None, decimal: str | None = None
    ) -> np.ndarray:
        """Returns the reward of each single item, from a model that was trained on preferences.

        One item is preferred to another with the probability sigmoid(difference of rewards).

        Args:
          items: A table with one of the pair's two columns, and the other columns of training;
            a list of such cells, if there were no others; or an array without the pair's axis.
        """
        self._check_runs()
        network, layout = self._network.networks[0], self._layout
        if not isinstance(network, PairNetwork):
            raise SettingsError("Only a model of preferences gives rewards.")
        if not isinstance(layout, PairLayout):
            single = self._of_arrays(is_paired=False, shape=self.input_shape[1:])
            x = single.rows(_features_of(items, encoding, decimal))
            return network.of_items.logits(x)[:, 0].astype(float)
        if not data.is_tabular(items):
            items = {layout.columns[0]: [*items]}
        table = layout.single(_features_of(items, encoding, decimal))
        of_items = Layout(self._schema)
        sparse_x = None if network.sparse_weights is None else of_items.sparse_x(table)
        rewards = network.of_items.logits(of_items.rows(table), sparse_x)
        return rewards[:, 0].astype(float)

    def write_predictions(
        self,
        x: object,
        path: folders.PathLike,
        *,
        id: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> None:
        """Writes the predictions for `x` to a CSV, TSV or Parquet file.

        Its columns are `prediction`, then `p_CLASS` for each class, then any `id`. It has a row
        for each row of `x`, and replaces no file but earlier predictions. If `x` has a folder for
        each label, the rows are shuffled, since their order would give the labels away.

        Args:
          id: A column of `x` to copy; for a folder of images, "file".
        """
        path = Path(path)
        predictions.check_path(path, [x], self.classes)
        x = predictions.in_safe_order(
            _features_of(x, encoding, decimal), id, self.classes, self._may_be_label
        )
        ids = predictions.ids(x, id, self.classes, path)
        predict = self.predict_proba if len(self.classes) else self.predict
        predictions.write(path, self.classes, predict(x), ids)

    def plot(self) -> Figure:
        """Plots the training curves."""
        if not self.report.get("history"):
            raise SettingsError("This result has no training history to plot.")
        return plots.plot_history(self.report["history"], self.report["chosen"])

    def save(self, path: folders.PathLike) -> None:
        """Saves the model, the training curves, the report and the privacy statement in a folder.

        It never replaces another run. When several hosts train together, only the first writes.
        """
        if not hosts.is_leader():
            return
        if self._private_dir is not None:
            folders.check_apart(Path(path), self._private_dir)
        check = functools.partial(folders.check_out, Path(path), may_resume=False)
        check()
        with folders.reserved(Path(path), check):
            write(self, Path(path))


def write(result: Result, out: Path) -> None:
    """Writes `result` into a folder that has been checked."""
    arrays = result._network.arrays()
    if result._schema is not None:
        arrays |= result._schema.arrays()
    description = {
        "guarantee": dataclasses.asdict(result.guarantee),
        **result.space.describe(),
        "input_shape": (*result.input_shape[:-1], result._schema.width)
        if result._schema
        else result.input_shape,
        "input_dtype": result._input_dtype,
        "table": result._schema and result._schema.describe(),
        "pretrained": result._embedder and result._embedder.describe(),
        "exposure": result._exposure and result._exposure._asdict(),
        "networks": result._network.describe(),
        "weights_sha256": array_ops.checksum(arrays),
    }
    if result.report.get("history"):
        storage.write_figure(out / folders.CURVES, result.plot())
    storage.write_arrays(out / folders.WEIGHTS, arrays)
    storage.write_json(out / folders.MODEL, "model", description)
    storage.write_bytes(out / folders.STATEMENT, result.statement.encode())
    storage.write_json(out / folders.REPORT, "report", result.report)


def _guarantee(described: Json) -> accounting.Guarantee:
    """Returns a stored guarantee, and raises if it is damaged."""
    guarantee = accounting.Guarantee(**described)
    costs = guarantee.epsilon, guarantee.delta
    if costs != (None, None) and not all(
        isinstance(cost, int | float) and 0 <= cost < math.inf for cost in costs
    ):
        raise ValueError("epsilon and delta must be numbers")
    return guarantee


def _restored(
    described: Json,
    arrays: dict[str, np.ndarray],
    report: Json,
    user_module: nn.Module | None,
    embedder: Embedder | None,
) -> Result:
    """Rebuilds a result, and raises unless its parts fit each other."""
    shape, dtype = tuple(described["input_shape"]), described["input_dtype"]
    example = np.broadcast_to(np.zeros((), dtype), (1, *shape))
    if example.dtype.kind not in "iuf" or not isinstance(dtype, str):
        raise ValueError("the input's type is not a number")
    network = Mixture.restore(described["networks"], arrays, example, user_module)
    schema = (
        Schema.restore(described["table"], arrays, embedder)
        if described.get("table")
        else None
    )
    space = label_readers.restored(described)
    sides = (2,) * isinstance(space, PairReader)
    if schema is not None and shape != (*sides, schema.width):
        raise ValueError("the columns do not fit the input's shape")
    if not network.weights or not all(0 < w < math.inf for w in network.weights):
        raise ValueError("a network's weight must be above 0")
    weights = network.networks[0].sparse_weights
    sparse_width = sum(schema.sparse_widths) if schema else 0
    if weights is not None and len(weights) != sparse_width:
        raise ValueError("the ids and n-grams do not fit the network")
    shape = network.input_shape(shape)
    if network.needs_jax:
        batch = jax.ShapeDtypeStruct((1, *shape), example.dtype)
        outputs = jax.eval_shape(network.apply, network.params, batch)
    else:
        outputs = network.logits(np.zeros((1, *shape), example.dtype))
    if outputs.shape != (1, space.outputs):
        raise ValueError("the classes do not fit the network")
    guarantee = _guarantee(described["guarantee"])
    exposure = Exposure(**described["exposure"]) if described.get("exposure") else None
    if exposure is not None and not 0 < exposure.unit < math.inf:
        raise ValueError("the unit of exposure must be above 0")
    return Result(
        guarantee,
        classes_of(space),
        shape,
        report,
        dtype,
        network,
        schema,
        None,
        space,
        embedder,
        exposure,
    )


def load(
    path: folders.PathLike,
    *,
    model: training.Model | None = None,
    encoder: str | Callable[[Any], Any] | None = None,
    progress: bool = False,
) -> Result:
    """Loads a `Result` from the folder in which `fit` or `Result.save` saved it.

    Args:
      model: Your own module, if the result was trained with one.
      encoder: Your own function, if the result was trained with one. Or "pretrained:NAME", if
        the model's pretrained weights have moved or must be downloaded. Weights that differ
        from those of training are refused.
      progress: Whether such an encoder reports on standard error.
    """
    folder = Path(path)
    user_module = None if model is None else training.as_module(model)
    if not (folder / folders.MODEL).exists():
        raise StorageError(
            f"{folder} holds no {folders.MODEL}. Give the folder of a finished run."
        )
    described = storage.read_json(folder / folders.MODEL, "model")
    arrays = storage.read_arrays(folder / folders.WEIGHTS)
    if array_ops.checksum(arrays) != described.get("weights_sha256"):
        raise StorageError(
            f"The weights in {folder} are not those that {folders.MODEL} and its "
            "guarantee describe. Restore both from one run."
        )
    report_path = folder / folders.REPORT
    report = storage.read_json(report_path, "report") if report_path.exists() else {}
    embedder = None
    try:
        if described.get("pretrained") is not None or encoder is not None:
            embedder = choosing.restored(described.get("pretrained"), encoder)
        announced = embedder and embedder.showing(
            console.ConsoleProgress(progress).announced
        )
        return _restored(described, arrays, report, user_module, announced)
    except Exception as error:  # An edit can trip any of the libraries that rebuild it.
        is_about_module = user_module is not None or "your own module" in str(error)
        is_about_encoder = encoder is not None and embedder is None
        needs_jax = "JAX" in str(error) or isinstance(
            error.__cause__, ModuleNotFoundError
        )
        if (is_about_module or is_about_encoder or needs_jax) and isinstance(
            error, SettingsError | StorageError
        ):
            raise
        cause = str(error).partition("\n")[0][:200]
        raise StorageError(
            f"{folder / folders.MODEL} is damaged, or from a newer labeldp_jax ({cause}). "
            "Restore a copy."
        ) from error
