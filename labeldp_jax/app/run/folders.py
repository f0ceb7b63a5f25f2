"""A run's two folders: the one that is shared and the private one, which must stay apart."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

from labeldp_jax import storage
from labeldp_jax.app.run import statement
from labeldp_jax.app.run.store import has_run
from labeldp_jax.errors import StorageError

PathLike = str | os.PathLike[str]

WEIGHTS = "model.safetensors"
MODEL = "model.json"
CURVES = "curves.png"
REPORT = "report.json"  # Written last, so it marks a finished run.
STATEMENT = "privacy-statement.md"
_LOCK = ".lock"
_PRIVATE_MARKERS = ("order.safetensors", "name.safetensors")
_MAX_DEPTH = 4  # How far down a shared folder is searched for a private one.
# The files that mark the result of `fit`, and of `evaluate`.
_RESULTS = (REPORT, MODEL, WEIGHTS), ("evaluation.json", STATEMENT)


def _check_names(out: Path, inputs: Iterable[object], *, may_resume: bool) -> None:
    """Raises if a file that a run or an audit writes in `out` would replace a user's."""
    ours: dict[str, Callable[[Path], object]] = {
        REPORT: lambda path: False,
        MODEL: lambda path: storage.read_json(path, "model"),
        WEIGHTS: lambda path: storage.read_arrays(path) is not None,
        CURVES: lambda path: storage.is_figure(path, or_unmarked=may_resume),
        STATEMENT: lambda path: may_resume and statement.is_statement(path),
        "audit.json": lambda path: storage.read_json(path, "audit"),
    }
    inputs = [*inputs]
    for name, is_ours in ours.items():
        storage.check_replaceable(out / name, inputs, is_ours)


def check_no_private(out: Path) -> None:
    """Raises if the private folder of some other run lies in `out`, or is it."""
    for depth in range(_MAX_DEPTH):
        for marker in _PRIVATE_MARKERS:
            for path in out.glob("*/" * depth + marker):
                check_apart(out, path.parent)


def check_out(out: Path, *, may_resume: bool, inputs: Iterable[object] = ()) -> None:
    """Raises if a result cannot be written to `out`, or would replace another file."""
    names = [REPORT] if may_resume else [REPORT, MODEL, WEIGHTS]
    if any((out / name).exists() for name in names):
        raise StorageError(
            f"{out} already holds a run. Choose another folder; training on the same "
            "labels again spends epsilon again."
        )
    check_no_private(out)
    check_writable(out)
    _check_names(out, inputs, may_resume=may_resume)


@contextlib.contextmanager
def reserved(out: Path, check: Callable[[], None]) -> Iterator[None]:
    """Keeps `out` for one run, from before its noise is drawn until its result is written.

    Args:
      check: Raises if the result cannot be written there.
    """
    made = [p for p in (out, *out.absolute().parents) if not p.exists()]
    storage.check_lock(out / _LOCK)
    lock = filelock.FileLock(out / _LOCK, timeout=0)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise StorageError(
            f"Another run is using {out}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise StorageError(f"Cannot use {out}: {error.strerror}.") from error
    try:
        check()  # Another may have finished meanwhile.
        yield
    finally:
        with contextlib.suppress(OSError):
            (out / _LOCK).unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()  # Only if the run wrote nothing.


def check_writable(folder: Path) -> None:
    """Raises unless `folder` can be written to, or made."""
    nearest = next(
        p for p in (folder, *folder.absolute().parents) if os.path.lexists(p)
    )
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise StorageError(f"{nearest} is not a writable folder. Choose another.")


def check_apart(out: Path, private: Path) -> None:
    """Raises if one of the folders lies inside the other."""
    first, second = out.resolve(), private.resolve()
    if first.is_relative_to(second) or second.is_relative_to(first):
        raise StorageError(
            f"{out} is meant to be shared and {private} is private, so neither may "
            "lie inside the other. Choose separate folders."
        )


def _shared_around(path: Path) -> Path | None:
    """Returns the outermost folder above `path` that holds a result, and so may be shared."""
    for parent in reversed(path.resolve().parents):
        if any(all((parent / name).exists() for name in names) for names in _RESULTS):
            return parent
    return None


def private_path(out: PathLike | None, private_dir: PathLike | None) -> Path | None:
    """Returns the private folder: by default, `out` + ".private", outside any other result.

    Raises:
      StorageError: if the user's own choice lies inside a result.
    """
    if private_dir is None and out is None:
        return None
    private = Path(private_dir or f"{Path(str(out)).resolve()}.private")
    shared = _shared_around(private)
    if private_dir is not None:
        if shared is not None and not has_run(private):
            check_apart(shared, private)
        return private
    # A run resumes where it began, even if a result around it has come or gone since.
    places = [
        private,
        *(_beside(parent, private) for parent in private.parents if parent.name),
    ]
    begun = next(filter(has_run, places), None)
    return begun or (private if shared is None else _beside(shared, private))


def _beside(folder: Path, inner: Path) -> Path:
    """Returns a place next to `folder` for what would lie inside it."""
    return folder.with_name(".".join([folder.name, *inner.relative_to(folder).parts]))


def private_folder(
    out: PathLike | None, private_dir: PathLike | None, inputs: Iterable[object] = ()
) -> Path | None:
    """Checks `out`, and returns `private_path`.

    Args:
      inputs: Files that the run needs and that may not exist yet, such as a new ledger.
    """
    private = private_path(out, private_dir)
    if out is not None and private is not None:
        check_apart(Path(out), private)
        check_out(Path(out), may_resume=has_run(private), inputs=inputs)
    return private
