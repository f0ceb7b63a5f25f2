"""Updates: what a run with ids keeps of its releases, so that the next pays only for new rows."""

import dataclasses
import json
import warnings
from pathlib import Path

import numpy as np

from labeldp_jax import accounting, array_ops, errors, storage
from labeldp_jax.app.run import folders
from labeldp_jax.app.run.ids import UNKNOWN, Ids, match
from labeldp_jax.app.run.store import RunStore, has_run
from labeldp_jax.base import Arrays, Json
from labeldp_jax.methods.base import Released
from labeldp_jax.refusals import Allowed

_NAME = "released"


@dataclasses.dataclass(frozen=True)
class Earlier:
    """The releases of a run and of all that it updated, with every id that they have seen.

    Attributes:
      about: The method, the guarantee, the kind of label, the cap, the `views`, the mean, and
        the refusals that were overruled.
      seen: The `ids`, sorted, with their `groups` and `fingerprints`. Some were held out or past
        their person's cap, and so are in no bag.
      bags: The `ids` in the bags with each one's `bags`, and the `totals` and `variances`.
    """

    about: Json
    seen: Arrays
    bags: Arrays

    @classmethod
    def read(cls, run: folders.PathLike) -> "Earlier":
        """Reads them from a run's private folder, given that or the run's own."""
        private = Path(run) if has_run(Path(run)) else folders.private_path(run, None)
        if not (path := Path(str(private), f"{_NAME}.safetensors")).exists():
            raise errors.StorageError(
                f"{run} cannot be updated. That takes a finished run with --id and its private "
                "folder, by staged-counts, cluster-counts, staged-sums or two-part."
            )
        arrays = storage.read_arrays(path)
        about = storage.parse_json(arrays["about"].tobytes(), path, _NAME)
        return cls(
            about, array_ops.under(arrays, "seen"), array_ops.under(arrays, "bags")
        )

    @property
    def digest(self) -> str:
        """Tells these releases from any others, for a run that resumes."""
        return array_ops.checksum(self.bags)

    @property
    def guarantee(self) -> accounting.Guarantee:
        return accounting.Guarantee(**self.about["guarantee"])

    def check(self, terms: Json) -> None:
        """Raises unless an update has the same `terms_of` as the run."""
        if changed := [
            name for name, value in terms.items() if self.about[name] != value
        ]:
            raise errors.SettingsError(
                f"An update needs the {changed[0]} of the run that it updates, which is "
                f"{self.about[changed[0]]}."
            )

    def is_new(self, ids: Ids, allowed: Allowed) -> np.ndarray:
        """Returns bool[rows] of those whose id and whose person no release has seen."""
        seen = self.seen
        is_old, places = match(seen["ids"], ids.hashes)
        doubt = ids.doubt(seen["ids"], seen["fingerprints"], self.about["views"])
        if not is_old.any():
            doubt = "No id is among those of the earlier run."
        elif (seen["groups"][places] != ids.owners[is_old]).any():
            doubt = "Rows that were released before have another group now."
        if doubt:
            allowed.refuse(
                "new-ids",
                f"{doubt} A label could be released twice. Give ids that stay with their rows, "
                "and the new rows together with the earlier ones.",
            )
        # A row that equals one which has gone may be that row, so it is not released either.
        gone = np.delete(seen["fingerprints"][:, 0], places)
        is_old |= np.isin(
            ids.fingerprints(self.about["views"])[:, 0], gone[gone != UNKNOWN]
        )
        if ids.groups is not None:
            is_old |= np.isin(ids.groups, seen["groups"])
        if is_old.all():
            raise errors.DataError(
                "The data have no row that the earlier run has not seen."
            )
        self._check_bags(ids)
        if left_out := is_old.sum() - len(places):
            warnings.warn(
                f"{left_out:,} rows with new ids are left out, since they may have paid before. "
                "Each is of a person in the earlier run, or equals a row of it that has gone.",
                errors.DataWarning,
                stacklevel=3,
            )
        return ~is_old

    def _check_bags(self, ids: Ids) -> None:
        """Warns if some of the earlier bags lack a row, and raises if all do."""
        is_missing, bags = ~np.isin(self.bags["ids"], ids.hashes), self.bags["bags"]
        is_lost = (np.bincount(bags, is_missing) > 0)[bags]
        if is_lost.all():
            raise errors.DataError(
                "Give the earlier rows too, since the model is fitted to all."
            )
        if is_lost.any():
            warnings.warn(
                f"{is_missing.sum():,} rows of the earlier run are missing, so their bags are left "
                f"out, with {is_lost.sum():,} rows in all. Give them to keep those.",
                errors.DataWarning,
                stacklevel=4,
            )

    def is_in_a_bag(self, ids: Ids) -> np.ndarray:
        """Returns bool[rows] of those that the earlier releases speak of."""
        return np.isin(ids.hashes, self.bags["ids"])

    def released(self, ids: np.ndarray) -> Released:
        """Returns the bags by the places of their rows among `ids`, without any that lack one."""
        order = np.argsort(ids)
        is_there, places = match(ids[order], self.bags["ids"])
        bags = self.bags["bags"]
        is_whole = np.bincount(bags, ~is_there) == 0
        return Released(
            order[places][is_whole[bags[is_there]]],
            (is_whole.cumsum() - 1)[bags[is_whole[bags]]],
            self.bags["totals"][is_whole],
            self.bags["variances"][is_whole],
            self.about["mean"],
        )


def terms_of(guarantee: accounting.Guarantee, cap: int | None, space: Json) -> Json:
    """Returns what an update shares with its run, so that one guarantee holds for all rows."""
    terms = {"epsilon": guarantee.epsilon, "max_rows_per_group": cap, "labels": space}
    return json.loads(json.dumps(terms))


def seen_with(ids: Ids, earlier: Earlier | None) -> tuple[Json, Arrays]:
    """Returns the `views`, and the `Earlier.seen` of a run on `ids`."""
    views = earlier.about["views"] if earlier else ids.views
    seen = {
        "ids": ids.hashes,
        "groups": ids.owners,
        "fingerprints": ids.fingerprints(views),
    }
    if earlier is not None:
        seen = {name: np.concatenate([seen[name], earlier.seen[name]]) for name in seen}
    firsts = np.unique(seen["ids"], return_index=True)[1]
    return {"views": views}, {name: array[firsts] for name, array in seen.items()}


def keep(
    store: RunStore, about: Json, seen: Arrays, released: Released, ids: np.ndarray
) -> None:
    """Stores a finished run's releases. `ids` are those of its rows, in their order."""
    text = json.dumps(storage.header(_NAME) | about | {"mean": released.mean})
    bags = {
        "ids": ids[released.rows],
        "bags": released.bags,
        "totals": released.totals,
        "variances": released.variances,
    }
    arrays = array_ops.flatten({"seen": seen, "bags": bags})
    store.put(_NAME, arrays | {"about": np.frombuffer(text.encode(), np.uint8)})
