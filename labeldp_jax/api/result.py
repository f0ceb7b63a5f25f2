"""A trained model with its guarantee, and its stored form."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from scipy import special

from labeldp_jax import accounting, data, storage, training
from labeldp_jax.data.images import Images
from labeldp_jax.data.tables import files, writing
from labeldp_jax.data.tables.schema import Schema
from labeldp_jax.errors import DataError, SettingsError, StorageError
from labeldp_jax.features import Layout
from labeldp_jax.learners.predictor import Mixture
from labeldp_jax.runs import folders
from labeldp_jax.runtime import hosts

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """What `fit` and `load` return. All of it may be shared under `guarantee`.

    Attributes:
      guarantee: What is protected, and how well.
      classes: The classes, in the order of the probabilities.
      input_shape: The shape of one row of features.
      report: Scores, settings and history, as in `report.json`.
    """

    guarantee: accounting.Guarantee
    classes: np.ndarray
    input_shape: tuple[int, ...]
    report: dict[str, Any] = dataclasses.field(repr=False)
    _input_dtype: str = dataclasses.field(repr=False)
    _network: Mixture = dataclasses.field(repr=False)
    _schema: Schema | None = dataclasses.field(default=None, repr=False)
    _private_dir: Path | None = dataclasses.field(default=None, repr=False)

    @property
    def params(self) -> chex.ArrayTree:
        """The model's trained parameters; for an average of several models, a tuple."""
        return self._network.params

    def features(self, x: Any) -> np.ndarray:
        """Returns [rows, *input_shape] of numbers, for features as `fit` takes them."""
        return Layout(self._schema, self.input_shape)(x)

    def apply(self, params: chex.ArrayTree, x: jax.Array) -> jax.Array:
        """Returns [rows, classes] of log-probabilities, for a batch of `features`.

        It includes the encoder. It is pure, and differentiable in both arguments.
        """
        if x.shape[1:] != self.input_shape:
            raise DataError(
                f"The model takes rows of shape {self.input_shape}, got {x.shape[1:]}."
            )
        return self._network.apply(params, x)

    def own_model(self) -> Any:
        """Returns what `training.own_form` makes of the model that you passed to `fit`.

        That is a trained NNX module, a pair's parameters, or a linen module's variables.
        """
        if len(self._network.networks) > 1:
            raise SettingsError("This result averages several models; use its params.")
        network = self._network.networks[0]
        batch = network.encoder(np.zeros((1, *self.input_shape), self._input_dtype))
        return training.own_form(network.model, network.variables, jnp.asarray(batch))

    def predict_proba(self, x: Any) -> np.ndarray:
        """Returns [rows, classes] of probabilities, for features as `fit` takes them."""
        logits = self._network.logits(self.features(x))
        return special.softmax(logits.astype(float), axis=-1)

    def predict(self, x: Any) -> np.ndarray:
        """Returns each row's likeliest member of `classes`."""
        return self.classes[self.predict_proba(x).argmax(-1)]

    def write_predictions(
        self, x: Any, path: folders.PathLike, *, id: str | None = None
    ) -> None:
        """Writes a table: `prediction`, then `p_CLASS` for each class, then any `id`.

        Args:
          id: A column of `x` to copy; for a folder of images, "file".
        """
        x, path, extra = data.read(x).split().x, Path(path), {}
        inert = (lambda value: value) if files.is_parquet(path) else writing.inert
        if id is not None and isinstance(x, pa.Table):
            extra = {id: x[files.find(x.column_names, id)]}
        elif id == "file" and isinstance(x, Images):
            extra = {
                id: pa.array([inert(str(p.relative_to(x.folder))) for p in x.paths])
            }
        elif id is not None:
            raise DataError(
                f"These data have no column {id!r}; a folder of images has 'file'."
            )
        probabilities = self.predict_proba(x)
        names = pa.array([inert(value) for value in self.classes.tolist()])
        columns = {
            f"p_{c}": p
            for c, p in zip(
                self.classes, probabilities.T.astype(np.float32), strict=True
            )
        }
        table = pa.table(
            {"prediction": names.take(probabilities.argmax(-1)), **columns, **extra}
        )
        with storage.drafted(path) as file:
            writing.write(writing.evenly([table]), file, path)

    def plot(self) -> "Figure":
        """Draws the training curves."""
        if not self.report.get("history"):
            raise SettingsError("This result has no training history to plot.")
        return training.plot_history(self.report["history"], self.report["chosen"])

    def save(self, path: folders.PathLike) -> None:
        """Writes the model, the curves and the report. It replaces no other run.

        Of several hosts, only the first writes.
        """
        if not hosts.is_leader():
            return
        if self._private_dir is not None:
            folders.check_apart(Path(path), self._private_dir)
        folders.check_out(Path(path), may_resume=False)
        with folders.reserved(Path(path), may_resume=False):
            write(self, Path(path))


def write(result: Result, out: Path) -> None:
    """Writes `result` into a folder that has been checked."""
    arrays = result._network.arrays()
    description = {
        "guarantee": dataclasses.asdict(result.guarantee),
        "classes": result.classes.tolist(),
        "input_shape": result.input_shape,
        "input_dtype": result._input_dtype,
        "table": result._schema and result._schema.describe(),
        "networks": result._network.describe(),
        "weights_sha256": storage.checksum(arrays),
    }
    if result.report.get("history"):
        storage.write_figure(out / folders.CURVES, result.plot())
    storage.write_arrays(out / folders.WEIGHTS, arrays)
    storage.write_json(out / folders.MODEL, "model", description)
    storage.write_json(out / folders.REPORT, "report", result.report)


def load(path: folders.PathLike, *, model: training.Model | None = None) -> Result:
    """Reads a saved result. If it was trained with your own module, pass that."""
    folder = Path(path)
    own = None if model is None else training.as_module(model)
    if not (folder / folders.MODEL).exists():
        raise StorageError(
            f"{folder} holds no {folders.MODEL}. Give the folder of a finished run."
        )
    described = storage.read_json(folder / folders.MODEL, "model")
    arrays = storage.read_arrays(folder / folders.WEIGHTS)
    if storage.checksum(arrays) != described.get("weights_sha256"):
        raise StorageError(
            f"The weights in {folder} are not those that {folders.MODEL} and its "
            "guarantee describe. Restore both from one run."
        )
    report_path = folder / folders.REPORT
    report = storage.read_json(report_path, "report") if report_path.exists() else {}
    try:
        shape, dtype = tuple(described["input_shape"]), described["input_dtype"]
        example = np.zeros((1, *shape), dtype)
        network = Mixture.restore(described["networks"], arrays, example, own)
        schema = Schema.restore(described["table"]) if described.get("table") else None
        guarantee = accounting.Guarantee(**described["guarantee"])
        classes = data.class_values(described["classes"])
    except (KeyError, TypeError) as error:
        raise StorageError(
            f"{folder / folders.MODEL} is damaged, or from a newer labeldp_jax ({error})."
        ) from error
    return Result(guarantee, classes, shape, report, dtype, network, schema)
