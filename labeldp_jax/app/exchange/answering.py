"""The holder of the labels: `answer` releases what requests ask for, within its own ledger.

Nothing in a request is trusted. It names ids, bags and an epsilon. The noise is made here, for
the worst that such bags can do, and each id or person is charged here for every query that
names it.
"""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pyarrow as pa

from labeldp_jax import accounting, array_ops, errors, mechanisms, randomness, storage
from labeldp_jax.app.exchange import messages
from labeldp_jax.app.exchange.messages import Answer, Request
from labeldp_jax.app.run import accounts, folders, history, statement
from labeldp_jax.app.run.folders import PathLike
from labeldp_jax.app.run.ids import Ids, match
from labeldp_jax.app.run.ledger_file import (
    LedgerFile,
    balance,
    hides_presence,
    public_totals,
)
from labeldp_jax.base import Json
from labeldp_jax.data import label_readers
from labeldp_jax.data.label_readers import ClassReader, LabelReader, NumberReader
from labeldp_jax.data.sources import name_of
from labeldp_jax.data.tables import files, labels, multiline
from labeldp_jax.data.tables.request import Request as Reading
from labeldp_jax.labels.class_values import Classes, match_labels
from labeldp_jax.private_labels import PrivateLabels
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts

_ANSWER = "answer"


class Answered(NamedTuple):
    """Holds what `answer` did for one request.

    Attributes:
      path: The file to send back.
      guarantee: That of this answer alone.
      balance: What the ledger has spent, in words.
      is_repeated: Whether the request had been answered before, so that nothing was spent.
    """

    path: Path
    guarantee: accounting.Guarantee
    balance: str
    is_repeated: bool


class _Table(NamedTuple):
    """The holder's rows, sorted by id, and the column of their labels if they have one."""

    ids: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None
    label: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Holder:
    """The arguments of `answer` that say what the labels are."""

    space: LabelReader
    id: str
    label: str | None
    group: str | None
    absent: np.ndarray | None
    allowed: Allowed

    def _label_of(self, batch: pa.Table) -> str | None:
        """Returns the column of the labels, or None for a plain list of one class's ids."""
        may_be_list = self.absent is not None and self.space.outputs == 2
        if may_be_list and self.label is None and batch.num_columns == 1:
            return None
        label = self.space.find(batch, self.label)
        if files.key(label) in (files.key(self.id), files.key(self.group or "")):
            raise errors.DataError("The label cannot be an id or a group.")
        return label

    def _labels(self, batch: pa.Table, label: str | None, first_row: int) -> np.ndarray:
        """Returns classes as positions. Numbers stay as written, so that a total can be found."""
        if label is None:
            assert self.absent is not None
            return np.repeat(1 - self.absent, len(batch))
        space = self.space
        space.check_cells(batch, label)
        read = space.numbers if isinstance(space, NumberReader) else space.encode_cells
        return read(batch, label, allow_empty=False, first_row=first_row)

    def read(self, source: object, encoding: str | None, decimal: str | None) -> _Table:
        """Reads the table a batch at a time, and keeps only hashes and labels."""
        parts: list[tuple[np.ndarray, ...]] = []
        done, label = 0, self.label
        may_be_empty = self.absent is not None
        for batch in files.batches(
            source, Reading(encoding), may_be_empty=may_be_empty
        ):
            files.check_visible(batch, self.allowed)
            multiline.check_any_column(batch)
            names = [
                files.find(batch.column_names, n) for n in (self.id, self.group) if n
            ]
            hashes = (labels.identifiers(batch[name], name, done + 1) for name in names)
            label = self._label_of(batch)
            y = self._labels(files.with_decimal(batch, decimal), label, done + 1)
            parts.append((y, *hashes))
            done += len(batch)
        if not parts:
            return _Table(np.zeros(0, np.uint64), np.zeros(0), None, label)
        y, ids, *groups = map(np.concatenate, zip(*parts, strict=True))
        del parts
        if isinstance(self.space, NumberReader):
            y = self.space.encode_numbers(y)
        order = np.argsort(ids)
        if not np.diff(ids[order]).all():
            raise errors.DataError(str(labels.repeated_id(ids, self.id)))
        return _Table(ids[order], y[order], groups[0][order] if groups else None, label)

    def as_asked(self, request: Request, y: np.ndarray) -> np.ndarray:
        """Returns the labels with their classes in the request's order, if it has the same."""
        space, asked = self.space, request.labels
        if isinstance(space, ClassReader) and isinstance(asked.get("classes"), list):
            places = match_labels(asked["classes"], space.values)
            if sorted(places) == [*range(space.outputs)]:
                return np.argsort(places).astype(np.int32)[y]
        elif "range" in asked and asked == described(space):
            return y
        raise errors.SettingsError(
            "The request is for other classes or another range than yours. Agree on them with "
            "the other party."
        )

    def rows(
        self, table: _Table, asked: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the label and any person of each of the ids `asked`."""
        is_found, places = match(table.ids, asked)
        if self.absent is not None:
            y = np.repeat(self.absent, len(asked))
            y[is_found] = table.y[places]
            return y, None
        if not is_found.all():
            raise errors.DataError(
                f"{np.sum(~is_found):,} of the {len(asked):,} ids in the request are not in the "
                "table. If it lists only some, such as buyers, give the others' label as --absent."
            )
        return table.y[places], None if table.groups is None else table.groups[places]

    def fields(self, table: _Table) -> Json:
        """Returns what the ledger keeps of an answer."""
        return {
            "command": "answer",
            "label": table.label and files.key(table.label),
            "group": self.group and files.key(self.group),
            "absent": None if self.absent is None else self.absent.item(),
            "allowed": [*self.allowed.names],
        }


def _digest(request: Request, column: str | None, releases: Json) -> str:
    """Tells an answer from all others. The same bags may be asked of another column.

    The first column with a usual name is left out, as is that of a plain list of ids.
    """
    label = column and files.key(column)
    first = releases.get(f"answer {request.digest}", {}).get("label")
    if label is None or (label in files.LABEL_NAMES and first in (None, label)):
        return request.digest
    return hashlib.sha256(f"{request.digest} {label}".encode()).hexdigest()


def described(space: LabelReader) -> Json:
    """Returns what both parties must agree on: the `classes`, or the `range`."""
    fields = space.describe()
    name = "classes" if isinstance(space, ClassReader) else "range"
    return {name: [*fields[name]]}


def _cost(
    request: Request, ids: Ids, is_secret: bool
) -> tuple[Ids, accounting.Guarantee]:
    """Returns the ids with what each pays, and the guarantee of whoever pays most."""
    epsilons = np.zeros(len(ids.hashes))
    for query in request.queries:
        epsilons[np.searchsorted(ids.hashes, query.ids)] += query.epsilon
    totals: np.ndarray = epsilons
    if ids.groups is not None:
        totals = np.bincount(np.unique(ids.groups, return_inverse=True)[1], epsilons)
    guarantee = accounting.Guarantee(
        "label" if ids.groups is None else "user-labels",
        "replace-one",
        float(totals.max()),
        0.0,
        is_secret,
    )
    return dataclasses.replace(ids, epsilons=epsilons), guarantee


def _draw(
    request: Request,
    noises: Sequence[mechanisms.ClusterCounts | mechanisms.BoundedSums],
    ids: np.ndarray,
    y: np.ndarray,
    noise_key: jax.Array,
) -> Answer:
    """Releases what each query asks of the labels `y`, which are those of the sorted `ids`."""
    secret = PrivateLabels(y, randomness.named_key(noise_key, request.digest))
    releases = {}
    for query, noise in zip(request.queries, noises, strict=True):
        name, rows = request.digest_of(query), np.searchsorted(ids, query.ids)
        if isinstance(noise, mechanisms.BoundedSums):
            releases[name] = secret.release_sums(name, noise, rows, query.terms)
        else:
            above = 0.0 if query.kind == messages.COUNTS_ABOVE_ZERO else None
            releases[name] = secret.release(name, noise, rows, query.bags, above=above)
    return Answer(releases, randomness.is_secret(noise_key))


def _answer(
    request: Request,
    folder: Path,
    holder: _Holder,
    table: _Table,
    ledger_file: LedgerFile,
    noise_key: jax.Array,
) -> Answered:
    """Charges for a request, keeps its answer beside the ledger, and only then hands that over."""
    # A table without rows has no column to find, and with `absent` that is a secret.
    column = table.label if holder.absent is None else holder.label
    digest = _digest(request, column, ledger_file.stored().get("releases", {}))
    name = f"answer {digest}"
    kept = messages.path_of(_beside(ledger_file, "answers"), _ANSWER, digest)
    is_repeated = name in ledger_file.exports() and kept.exists()
    if not is_repeated:
        asked = np.unique(np.concatenate([query.ids for query in request.queries]))
        y, groups = holder.rows(table, asked)
        y = holder.as_asked(request, y)
        noises = [query.mechanism(holder.space.outputs) for query in request.queries]
        ids = Ids(files.key(holder.id), asked, groups)
        ids, guarantee = _cost(request, ids, randomness.is_secret(noise_key))
        ledger_file.charge(name, guarantee, holder.fields(table), ids)
        ledger_file.claim(name, _ANSWER, None)
        _draw(request, noises, asked, y, noise_key).write(kept, private=True)
    drawn = Answer.read(kept)
    ledger_file.claim(name, _ANSWER, array_ops.checksum(drawn.releases)[:16])
    drawn.write(path := request.path(folder, _ANSWER))

    contents = ledger_file.stored()
    entry = contents["releases"][name]
    fields = (field.name for field in dataclasses.fields(accounting.Guarantee))
    guarantee = accounting.Guarantee(**{field: entry[field] for field in fields})
    return Answered(path, guarantee, balance(public_totals(contents)), is_repeated)


def _beside(ledger_file: LedgerFile, suffix: str) -> Path:
    return ledger_file.path.with_name(f"{ledger_file.path.name}.{suffix}")


def _statement(contents: Json, source: str | None) -> str:
    """Returns the holder's privacy statement, which covers all that the ledger has paid for."""
    unit = contents["protects"], contents["neighbours"]
    totals = public_totals(contents)
    columns = sorted(
        {entry.get("label") or "" for entry in contents["releases"].values()} - {""}
    )
    secret = f"the labels in {statement.listed(columns)}" if columns else "the labels"
    allowed = {
        n for entry in contents["releases"].values() for n in entry.get("allowed", ())
    }
    is_presence_hidden = all(map(hides_presence, contents["releases"].values()))
    if is_presence_hidden:
        secret += ", and whether an id that was asked about is in the table at all"
    return statement.page(
        "the answers to all requests, with every other release in this ledger, and all that "
        "anyone computes from them",
        accounting.Guarantee(*unit, **totals["spent"]),
        facts={
            "Date": history.today(),
            "Data": statement.source(source),
            "Secret": secret,
            "Method": "`answer`, with noisy counts or sums in bags of ids",
        },
        allowed=sorted(allowed),
        warnings=(),
        trusted="Only the holder of the labels saw them. Whoever sends the requests need not be "
        "trusted: every id that they name is charged, whatever the bags.",
        unprotected=[
            "A row that is asked about under two ids, which pays for each by itself."
        ],
        balance=balance(totals),
        hides_presence=is_presence_hidden,
    )


def _check_ids(ledger_file: LedgerFile, holder: _Holder, table: _Table) -> None:
    """Raises if the table may hold the rows of the ledger's earlier releases under other ids."""
    if holder.absent is not None:
        return  # Who is in the table is the secret, so nothing may turn on it.
    releases = ledger_file.stored().get("releases", {})
    # Fingerprints decided whether these kept their ids, and a partner sees a refusal.
    doubtful = accounts.with_fingerprints(releases)[1:]
    earlier = [
        rows["ids"]
        for name, rows in accounts.stored(ledger_file.path, releases).items()
        if releases[name]["ids"]["column"] == files.key(holder.id)
        and name not in doubtful
    ]
    if earlier and not any(match(table.ids, ids)[0].any() for ids in earlier):
        holder.allowed.refuse(
            "new-ids",
            "No id in the table is among those released before. If the same rows had other ids "
            "then, they would pay twice unseen. Give the new rows together with the earlier ones.",
        )


def _check_apart(folder: Path, private: Sequence[object]) -> None:
    if not folder.is_dir():
        raise errors.StorageError(
            f"{folder} is no folder. Give the one with the requests."
        )
    for path in private:
        if isinstance(path, str | os.PathLike):
            folders.check_apart(folder, Path(path))


def answer(
    folder: PathLike,
    table: object,
    label: str | None = None,
    *,
    id: str,
    ledger: PathLike,
    classes: Classes | None = None,
    range: tuple[float, float] | None = None,
    absent: str | float | None = None,
    group: str | None = None,
    budget: float | accounting.Budget | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    noise_seed: int | None = None,
    allow: Sequence[str] = (),
) -> list[Answered]:
    """Answers the requests that `fit(exchange=folder)` has written, with noisy counts or sums.

    It is for the party that holds the labels. Each id pays the epsilon of every query that names
    it, and a request that would take one past the ledger's budget is refused. A request that
    was answered before gets the same answer. The privacy statement is written beside the ledger.

    Args:
      folder: Holds the requests, and gets the answers. Nothing else is written there.
      table: The ids and their labels, as `randomize` takes a table. No other column is used.
      label: The column of the labels, unless one is named label, target, class or y. With
        `absent` and two classes, a list of ids needs none.
      id: The column that names each row, as the other party does.
      ledger: A file that adds up what each id has paid, over all requests of all partners.
      classes: The public class set, which must be the request's.
      range: In place of `classes`, the public bounds of labels that are numbers.
      absent: The label of every id that the table lacks. Being in it is then the secret.
      group: The column that names each row's person, who then pays for all of their rows.
      budget: The total epsilon of a new ledger.
      encoding: See `fit`, which also describes `decimal`, `noise_seed` and `allow`.

    Returns:
      One entry for each request that had no answer in the folder.

    Raises:
      ValueError: if any request was refused, once the others have been answered.
    """
    allowed = Allowed.of(allow)
    hosts.check_alone("answer", allowed)
    space = label_readers.from_options(classes=classes, range=range)
    ledger_file = LedgerFile.at(ledger, budget, "sum" if budget else None, allowed)
    if space is None or ledger_file is None:
        raise errors.SettingsError(
            "Give a --ledger, and the labels' --classes or --range."
        )
    if absent is not None and group is not None:
        raise errors.SettingsError(
            "With --absent, a person's rows would be charged by who is in the table, which is "
            "the secret. Give the person as --id, with one row each."
        )
    folder = Path(folder)
    _check_apart(folder, [table, ledger])
    usual = None
    if absent is not None:
        named = pa.table({"absent": [str(absent)]})
        usual = space.encode_cells(named, "absent", allow_empty=False)
    holder = _Holder(
        space=space, id=id, label=label, group=group, absent=usual, allowed=allowed
    )
    if not (paths := messages.unanswered(folder)):
        return []
    page = _beside(ledger_file, folders.STATEMENT)
    storage.check_replaceable(page, [table], statement.is_statement)
    rows = holder.read(table, encoding, decimal)
    noise_key = randomness.noise_key(noise_seed)
    answered, refusals = [], []
    with storage.locked(_beside(ledger_file, "answers.lock")):
        _check_ids(ledger_file, holder, rows)
        for path in paths:  # One partner's faulty request must not hold up another's.
            try:
                request = Request.read(path)
                answered.append(
                    _answer(request, folder, holder, rows, ledger_file, noise_key)
                )
            except errors.LabelDPError as error:
                refusals.append(type(error)(f"{path.name} was not answered. {error}"))
        if answered:
            text = _statement(ledger_file.stored(), name_of(table))
            storage.write_bytes(page, text.encode())
    if refusals:
        said = [*map(str, refusals), *(f"Send back {one.path}." for one in answered)]
        raise type(refusals[0])(" ".join(said))
    return answered
