"""Updates: what a run with ids keeps of its releases, so that the next pays only for new rows."""

import dataclasses
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from labeldp_jax import accounting, array_ops, errors, storage
from labeldp_jax.app.inputs import Inputs
from labeldp_jax.app.run import folders
from labeldp_jax.app.run.ids import Ids, joined, match
from labeldp_jax.app.run.store import RunStore, has_run
from labeldp_jax.base import Arrays, Json
from labeldp_jax.data.tables import fingerprints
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

    def settings(self, method: object, epsilon: object) -> Json:
        """Returns the method and the epsilon of an update, given those that the user named."""
        if method not in ("auto", self.about["method"]):
            raise errors.SettingsError("An update has its run's method; leave it out.")
        return {
            "method": self.about["method"],
            "epsilon": self.about["epsilon"] if epsilon is None else epsilon,
        }

    def check(
        self, guarantee: accounting.Guarantee, cap: int | None, data: Inputs
    ) -> None:
        """Raises unless one guarantee would hold for the rows of the run and of its update."""
        before = self.about | {"delta": self.guarantee.delta}
        terms = _terms(guarantee, cap, data) | {"delta": guarantee.delta}
        for name, value in terms.items():
            if before[name] != value:
                raise errors.SettingsError(
                    f"An update needs the {name} of the run that it updates, which is "
                    f"{before[name]}."
                )

    def update(self, data: Inputs, allowed: Allowed) -> "Update":
        """Finds the rows whose id and whose person no release has seen.

        Fingerprints only ever refuse. They cover ignored columns, which may follow the labels,
        so they must not choose the rows of a release.
        """
        ids = data.ids
        assert ids is not None
        has_new_id = ~np.isin(ids.hashes, self.seen["ids"])
        is_new = has_new_id.copy()
        if ids.groups is not None:
            is_new &= ~np.isin(ids.groups, self.seen["groups"])
        if doubt := self._doubt(ids, is_new):
            allowed.refuse(
                "new-ids",
                f"{doubt} A label could be released twice. Give ids that stay with their rows, "
                "and the new rows together with the earlier ones.",
            )
        if not is_new.any():
            raise errors.DataError(
                "The data have no row that the earlier run has not seen."
            )
        self._check_bags(ids)
        if left_out := np.sum(has_new_id & ~is_new):
            warnings.warn(
                f"{left_out:,} rows with new ids are left out, since their persons have paid "
                "in the earlier run.",
                errors.DataWarning,
                stacklevel=4,
            )
        return Update(self, ids, is_new)

    def _doubt(self, ids: Ids, is_new: np.ndarray) -> str | None:
        """Returns why a row that seems new may have been released before, if one may."""
        seen, views = self.seen, self.about["views"]
        is_old, places = match(seen["ids"], ids.hashes)
        if not is_old.any():
            return "No id is among those of the earlier run."
        if (seen["groups"][places] != ids.owners[is_old]).any():
            return "Rows that were released before have another group now."
        if doubt := ids.doubt(seen["ids"], seen["fingerprints"], views):
            return doubt
        before, now = joined(seen["fingerprints"], ids.fingerprints(views))
        gone = before[ids.have_left(seen["ids"], seen["fingerprints"], views)]
        if count := np.isin(now[is_new], gone).sum():
            return f"{count:,} rows with new ids cannot be told from earlier rows that have gone."
        if fingerprints.overlap(before, now[is_new]):
            return "Rows that were released before are there again under new ids."
        return None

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
                stacklevel=5,
            )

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


class Update(NamedTuple):
    """The releases that a run keeps, the ids of its rows, and bool[rows] of the new ones."""

    earlier: Earlier
    ids: Ids
    is_new: np.ndarray

    @property
    def is_used(self) -> np.ndarray:
        """bool[rows] of those that are new, or in a bag of the earlier releases."""
        return self.is_new | np.isin(self.ids.hashes, self.earlier.bags["ids"])

    def paying(self, data: Inputs, allowed: Allowed) -> Inputs:
        """Returns the rows that the run is charged for."""
        # Only if they were checked here can the old rows show a ledger that the others are new.
        among = None if "new-ids" in allowed else self.ids
        return data._replace(
            x=array_ops.take(data.x, np.flatnonzero(self.is_new)),
            y=data.y[self.is_new],
            groups=None if data.groups is None else data.groups[self.is_new],
            table=None if data.table is None else data.table.filter(self.is_new),
            fingerprints={},
            ids=dataclasses.replace(self.ids.of_rows(self.is_new), among=among),
        )


def _terms(guarantee: accounting.Guarantee, cap: int | None, data: Inputs) -> Json:
    """Returns what an update shares with its run, in the form in which that is stored."""
    space = data.space.describe()
    terms = {"epsilon": guarantee.epsilon, "max_rows_per_group": cap, "labels": space}
    return json.loads(json.dumps(terms))


def keep(
    store: RunStore,
    data: Inputs,
    order: np.ndarray,
    released: Released,
    earlier: Earlier | None,
    *,
    method: str,
    guarantee: accounting.Guarantee,
    cap: int | None,
    allowed: Sequence[str],
) -> None:
    """Stores what `Earlier.read` finds of a finished run, which took its rows in `order`."""
    ids = data.ids
    assert ids is not None
    views = earlier.about["views"] if earlier else ids.views
    seen = {
        "ids": ids.hashes,
        "groups": ids.owners,
        "fingerprints": ids.fingerprints(views),
    }
    if earlier is not None:
        seen = {name: np.concatenate([seen[name], earlier.seen[name]]) for name in seen}
    firsts = np.unique(seen["ids"], return_index=True)[1]
    seen = {name: array[firsts] for name, array in seen.items()}
    bags = {
        "ids": ids.hashes[order][released.rows],
        "bags": released.bags,
        "totals": released.totals,
        "variances": released.variances,
    }
    about = {
        **storage.header(_NAME),
        **_terms(guarantee, cap, data),
        "views": views,
        "method": method,
        "allowed": allowed,
        "guarantee": dataclasses.asdict(guarantee),
        "mean": released.mean,
    }
    text = np.frombuffer(json.dumps(about).encode(), np.uint8)
    store.put(_NAME, array_ops.flatten({"seen": seen, "bags": bags}) | {"about": text})
