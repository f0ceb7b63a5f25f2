"""All that `fit` does before it spends: it reads the data, plans the run, and checks both."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from labeldp_jax import accounting, array_ops, errors, randomness
from labeldp_jax.app import inputs, reading, reporting
from labeldp_jax.app.inputs import Inputs
from labeldp_jax.app.plans.base import Plan, refuse
from labeldp_jax.app.progress import ConsoleProgress
from labeldp_jax.app.run import folders, migrations, people
from labeldp_jax.app.run.history import History
from labeldp_jax.app.run.ledger_file import LedgerFile
from labeldp_jax.app.run.private_run import PrivateRun
from labeldp_jax.app.run.store import has_run
from labeldp_jax.app.settings import Settings
from labeldp_jax.app.updating import Earlier, Update
from labeldp_jax.base import Json
from labeldp_jax.labels.class_values import Classes
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prepared:
    """A call of `fit` that has passed its checks. Nothing has been drawn or written yet.

    Attributes:
      run: None for labels with a manifest, which were paid for when they were randomized,
        and for those that another party answers for in the folder `exchange`.
      private: The private folder, if there is one.
      begun: What an earlier attempt in that folder has chosen.
      allowed: The refusals that were overruled, here or in a run that this one updates.
      concerns: The warnings that bear on the guarantee.
    """

    settings: Settings
    data: Inputs
    plan: Plan
    run: PrivateRun | None
    update: Update | None
    exchange: Path | None
    private: Path | None
    is_resume: bool
    begun: migrations.Begun
    allowed: list[str]
    concerns: list[str]
    progress: ConsoleProgress

    @property
    def earlier(self) -> Earlier | None:
        """The releases that an update keeps."""
        return None if self.update is None else self.update.earlier

    def identity(self) -> Json:
        """Returns what a resumed run must find unchanged, and all hosts must agree on."""
        data, earlier = self.data, self.earlier
        identity = (
            self.settings.describe() | data.space.describe() | self.begun.identity
        )
        identity["releases"] = self.plan.releases or ()
        if self.private is not None or hosts.are_many():
            identity |= data.digests()
        if earlier is not None or self.exchange is not None:
            assert data.ids is not None
            identity["ids"] = array_ops.digest(data.ids.hashes)
            identity["update"] = earlier and earlier.digest
            identity["exchange"] = self.exchange is not None
        return identity


def _private_run(
    settings: Settings,
    plan: Plan,
    data: Inputs,
    ledger_file: LedgerFile | None,
    group: object,
    progress: ConsoleProgress,
) -> PrivateRun:
    """Describes the cost of training on true labels. `group` is the user's argument."""
    details: Json = {"method": settings.method, "mu": plan.planned.mu}
    if ledger_file is not None:
        features = data.comparable()["features"]
        details |= people.ledger_fields(group, data.groups, features)
    noise_seed = settings.noise_seed
    if noise_seed is None and plan.releases == ():
        noise_seed = settings.seed  # A run with nothing to hide can repeat exactly.
    return PrivateRun(
        command="train",
        planned=plan.planned,
        # Each host has a key of its own, and only what the leader draws is kept or used.
        noise_key=randomness.noise_key(noise_seed),
        history=History.of(
            data.x if data.table is None else data.table,
            data.y,
            data.space,
            data.origin.label,
            looks_back=progress.enabled and hosts.is_leader(),
        ),
        ledger_file=ledger_file,
        details=details,
        ids=None if data.hides_features else data.ids,  # The total is published.
        progress=progress,
    )


def _check_exchange(settings: Settings, private: Path | None, ledger: object) -> None:
    """Raises if a run whose labels are another party's has a setting that it cannot honour."""
    if private is None:
        raise errors.SettingsError(
            "A run that waits for answers needs --out or --private-dir."
        )
    refuse(
        "With --exchange",
        ledger=ledger,
        mechanism=settings.own.get("mechanism"),
        post_processing=settings.own.get("post_processing"),
        validation_fraction=settings.recipe.get("validation_fraction") or None,
    )


def _settings(given: Json, group: object, earlier: Earlier | None) -> Settings:
    """Returns the settings among the arguments of `fit`, with those that an update inherits."""
    cap = people.check_cap(group, given.get("max_rows_per_group"))
    settled: Json = {"max_rows_per_group": cap}
    if earlier is not None:
        settled |= earlier.settings(given.get("method", "auto"), given.get("epsilon"))
    return Settings.of(given | settled)


def prepare(
    x: object,
    y: ArrayLike | None = None,
    *,
    classes: Classes | None = None,
    test: object = None,
    public: object = None,
    votes: inputs.Votes | None = None,
    manifest: reading.ManifestOrPath | None = None,
    test_manifest: reading.ManifestOrPath | None = None,
    update: folders.PathLike | None = None,
    exchange: folders.PathLike | None = None,
    ledger: folders.PathLike | None = None,
    budget: float | accounting.Budget | None = None,
    composition: str | None = None,
    allow: Sequence[str] = (),
    out: folders.PathLike | None = None,
    private_dir: folders.PathLike | None = None,
    progress: bool = False,
    callback: Callable[[Json], object] | None = None,
    **options: Any,
) -> Prepared:
    """Takes the arguments of `fit`, and raises whatever that would before it spends."""
    private = folders.private_path(out, private_dir)
    begun = migrations.begun(private)
    begun_with = reading.begun_with(private)
    console = ConsoleProgress(progress, callback)
    of_reading = reading.Reading.among(options)
    options = {name: options[name] for name in options if name not in of_reading}
    group, is_remote = of_reading.get("group"), exchange is not None
    with hosts.all_or_none():
        earlier = None if update is None else Earlier.read(update)
        settings = _settings(options, group, earlier)
        if is_remote:
            hosts.check_alone("A run with an exchange")
            _check_exchange(settings, private, ledger)
        if callback is not None and settings.method in ("dp-sgd", "pd-sgd"):
            raise errors.SettingsError(
                f"The method {settings.method} publishes no figure of its steps, so it "
                "takes no callback."
            )
        allowed = Allowed.of(allow)
        hosts.check_joined(allowed)
        ledger_file = LedgerFile.at(ledger, budget, composition, allowed)
        manifest = reading.find_manifest(x, manifest, settings.epsilon)
        how_to_read = reading.Reading(
            **of_reading,
            **begun_with,
            private_features=settings.hides_features,
            is_protected=settings.method != "none",
            is_remote=is_remote,
            needs_ids=is_remote or earlier is not None,
            allow=allowed.names,
        ).with_encoder(options.get("encoder"), options.get("bfloat16"), console)
        data = inputs.check(
            x,
            y,
            classes,
            how_to_read,
            test=test,
            public=public,
            votes=votes,
            manifest=manifest,
            test_manifest=test_manifest,
        )

        cap = settings.max_rows_per_group
        updated = None if earlier is None else earlier.update(data, allowed)
        new_rows = None if updated is None else int(updated.is_new.sum())
        info = dataclasses.replace(
            data.info(cap), begun=begun, is_remote=is_remote, new_rows=new_rows
        )
        plan = settings.plan(info)
        guarantee = plan.planned.guarantee
        if earlier is not None:
            earlier.check(guarantee, cap, data)
        private = folders.private_folder(out, private_dir, [ledger])
        is_resume = has_run(private)
        if not is_resume:
            people.check_default_cap(data.groups, options.get("max_rows_per_group"))
        if guarantee.epsilon is not None:
            data.check_overlaps(allowed)

        concerns = reporting.concerns(guarantee, settings, data)
        run = None
        if data.manifest is None and not is_remote:
            paying = data if updated is None else updated.paying(data, allowed)
            run = _private_run(settings, plan, paying, ledger_file, group, console)
            concerns += run.check(
                data.public_columns, "--ignore", may_be_paid=is_resume
            )
    inherited = earlier.about["allowed"] if earlier else ()
    return Prepared(
        settings=settings,
        data=data._replace(table=None),
        plan=plan,
        run=run,
        update=updated,
        exchange=None if exchange is None else Path(exchange),
        private=private,
        is_resume=is_resume,
        begun=begun,
        allowed=[*dict.fromkeys([*inherited, *allowed.names])],
        concerns=concerns,
        progress=console,
    )
