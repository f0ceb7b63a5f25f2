"""Defaults that would leak a label or lose an epsilon, apart from the features and the history."""

import functools
import io
import json
import shutil
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import blobs, wedges
from PIL import Image
from sklearn.linear_model import LogisticRegression

import labeldp_jax as ldp
from labeldp_jax import errors, storage
from labeldp_jax.accounting import Budget, DpEvent, GaussianEvent, Ledger
from labeldp_jax.app import evaluating
from labeldp_jax.app.run import folders
from labeldp_jax.cli import main
from labeldp_jax.runtime import hosts

TESTS = Path(__file__).parents[1]
FAST = {"classes": 2, "epsilon": 1, "model": "sparse-linear"}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def people(rows=2000):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "x": rng.random(rows),
            "town": rng.choice([*"abc"], rows),
            "label": rng.integers(2, size=rows),
        }
    )


def test_a_manifest_that_was_found_never_overrides_an_epsilon():
    ldp.randomize(people(), classes=2, epsilon=1, out="data.csv")
    with pytest.raises(errors.SettingsError, match="leave out --epsilon"):
        ldp.fit("data.csv", epsilon=1)
    with pytest.raises(errors.SettingsError, match="leave out --epsilon"):
        ldp.evaluate("x", "data.csv", epsilon=1)
    people()[:900].add_prefix("new ").rename(columns={"new label": "label"}).to_csv(
        "data.csv"
    )
    with pytest.raises(errors.DataError, match="cannot be verified"):
        ldp.fit("data.csv")


@pytest.mark.parametrize("seed", range(5))
def test_labels_that_cannot_be_verified_are_refused(seed):
    table = people()[["town", "label"]]
    release = ldp.randomize(table, classes=2, epsilon=1, noise_seed=seed)
    half = table.sample(frac=0.5, random_state=seed)
    with pytest.raises(errors.DataError, match="--allow unverified-release"):
        ldp.fit(half, manifest=release.manifest)
    model = ldp.LabelDPClassifier(
        estimator=LogisticRegression(), manifest=release.manifest
    )
    with pytest.raises(errors.DataError, match="cannot be verified"):
        model.fit(np.zeros((1000, 1)), half.label)
    with pytest.raises(errors.DataError, match="cannot be verified"):
        ldp.evaluate(np.linspace(0, 1, 1000), y=half.label, manifest=release.manifest)


def test_rows_that_are_alike_are_verified_if_all_are_there_or_vouched_for():
    release = ldp.randomize(
        people()[["town", "label"]], classes=2, epsilon=1, noise_seed=0
    )
    theirs = release.table.to_pandas()
    options = {"manifest": release.manifest, "model": "sparse-linear"}
    assert "overruled" not in ldp.fit(theirs[theirs.town != "a"], **options).statement
    vouched = ldp.fit(theirs[:1000], allow=["unverified-release"], **options)
    assert "`unverified-release`" in vouched.statement


def test_true_rows_among_released_ones_are_refused():
    release = ldp.randomize(people()[:1500], classes=2, epsilon=1, noise_seed=0)
    mixed = pd.concat([release.table.to_pandas()[:800], people()[1500:1505]])
    with pytest.raises(errors.DataError, match="cannot be verified"):
        ldp.fit(mixed, manifest=release.manifest)


def test_a_test_split_is_scored_only_if_it_is_named():
    (x, y), (x_test, y_test) = blobs(), blobs(seed=1)
    np.savez("data.npz", x=x, y=y, x_test=x_test, y_test=y_test, classes=3)
    options = {"epsilon": 1, "method": "rr", "model": "linear", "epochs": 1}
    with pytest.warns(errors.DataWarning, match="is not scored"):
        report = ldp.fit("data.npz", **options).report
    assert all(
        value is None for name, value in report.items() if name.startswith("test_")
    )
    assert ldp.fit("data.npz", test="data.npz", **options).report["test_log_loss"] > 0


def test_images_in_a_folder_for_each_class_are_predicted_in_no_order():
    pixels = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)
    for number, image in enumerate(pixels):
        (folder := Path("images", "ab"[number // 20])).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image).save(folder / f"{number:02}.png")
    model = ldp.fit("images", classes=["a", "b"], method="none", model="mlp", epochs=1)
    with pytest.warns(errors.DataWarning, match="shuffled"):
        model.write_predictions("images", "out.csv")
    written, in_order = pd.read_csv("out.csv").p_b, model.predict_proba(pixels)[:, 1]
    np.testing.assert_allclose(np.sort(written), np.sort(in_order), atol=1e-5)
    assert not np.allclose(written, in_order, atol=1e-5)


def test_a_ledger_keeps_the_rule_that_it_was_made_with():
    x, y = wedges(300)
    options = {
        "classes": 3,
        "epsilon": 1,
        "method": "alibi",
        "model": "linear",
        "epochs": 1,
    }
    gaussian = options | {"mechanism": "gaussian", "delta": 1e-5}
    budget = Budget(5, 1e-4)
    ldp.fit(x, y, ledger="a.json", budget=budget, **gaussian)
    with pytest.raises(errors.SettingsError, match="--composition sum"):
        ldp.fit(x, y, ledger="a.json", **options)
    with pytest.raises(errors.SettingsError, match="cannot change"):
        ldp.fit(x, y, ledger="a.json", composition="sum", **options)
    ldp.fit(x, y, ledger="b.json", budget=budget, composition="sum", **gaussian)
    totals = [
        ldp.fit(x, y, ledger=name, **gaussian).report["ledger"]
        for name in ("a.json", "b.json")
    ]
    assert totals[0]["spent"]["epsilon"] < 1.5 < totals[1]["spent"]["epsilon"] == 2
    assert (
        ldp.fit(x, y, ledger="b.json", **options).report["ledger"]["spent"]["epsilon"]
        == 3
    )


def test_no_delta_is_finer_than_our_noise():
    ledger = Ledger("label", "replace-one").add(GaussianEvent(5, 1), secret_noise=True)
    mixed = ledger.add(DpEvent(1, 1e-6), secret_noise=True)
    for claim in (
        lambda: ledger.guarantee(1e-200),
        lambda: mixed.guarantee(1e-6 + 1e-15),
        lambda: Budget(1, 1e-13),
    ):
        with pytest.raises(errors.SettingsError, match="below 1e-12"):
            claim()
    assert ledger.guarantee(1e-12).delta == 1e-12


def test_a_stored_budget_with_a_finer_delta_still_opens():
    ldp.randomize(people(), classes=2, epsilon=1, ledger="a.json", budget=2)
    stored = json.loads(Path("a.json").read_text())
    Path("a.json").write_text(
        json.dumps(stored | {"budget": {"epsilon": 2, "delta": 1e-15}})
    )
    assert (
        "2 of 2"
        in ldp.randomize(people(), classes=2, epsilon=1, ledger="a.json").balance
    )


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "3"},
        {"OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_RANK": "3"},
        {"TPU_WORKER_HOSTNAMES": "a,b"},
    ],
)
def test_tasks_that_have_not_joined_are_refused(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(errors.SettingsError, match="--coordinator auto"):
        ldp.fit(people(), **FAST)
    with pytest.raises(errors.SettingsError, match="host 0 alone"):
        ldp.randomize(people(), classes=2, epsilon=1)
    assert (
        "`separate-tasks`"
        in ldp.fit(people(), allow="separate-tasks", **FAST).statement
    )


def test_the_first_task_may_make_a_release_by_itself(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert ldp.randomize(people(), classes=2, epsilon=1).manifest.rows == 2000


def test_the_first_host_waits_for_no_other_in_a_release_of_its_own(monkeypatch):
    monkeypatch.setattr(hosts, "are_many", lambda: True)
    monkeypatch.setattr(hosts, "gather", lambda _: pytest.fail("It would wait."))
    options = {"classes": 2, "epsilon": 1, "ledger": "a.json", "budget": 2}
    ldp.randomize(people(), out="out.csv", **options)
    evaluation = ldp.evaluate("x", people(), out="scores", **options)
    assert evaluation.report["ledger"]["spent"]["epsilon"] == 2


@pytest.mark.filterwarnings("ignore::labeldp_jax.errors.DataWarning")
@pytest.mark.parametrize(
    "command", [ldp.fit, ldp.randomize, functools.partial(ldp.evaluate, "x")]
)
def test_no_command_guesses_the_label_under_a_title(command):
    Path("a.csv").write_text("Export\n\n" + people(50).to_csv(index=False))
    with pytest.raises(errors.DataError, match="not guessed"):
        command("a.csv", classes=2, epsilon=1)


@pytest.mark.parametrize(
    "command", [ldp.fit, ldp.randomize, functools.partial(ldp.evaluate, "x")]
)
def test_no_command_groups_rows_by_their_label(command):
    with pytest.raises(errors.DataError, match="cannot be an id, a group"):
        command(people(50), classes=2, epsilon=1, group="label")


def test_a_column_that_tells_the_preferred_side_is_refused_in_an_evaluation_too():
    rng = np.random.default_rng(0)
    pairs = pd.DataFrame(rng.normal(size=(300, 3)), columns=["a", "b", "hint"])
    pairs["label"] = rng.choice(["a", "b"], 300)
    model = ldp.fit(pairs, pair=["a", "b"], epsilon=1, model="linear", epochs=1)
    assert (
        ldp.evaluate(model, pairs.assign(unread=pairs.label), epsilon=1).report["rows"]
        == 300
    )
    with pytest.raises(errors.DataError, match="'hint' gives the labels away"):
        ldp.evaluate(model, pairs.assign(hint=1.0 * (pairs.label == "a")), epsilon=1)


@pytest.mark.parametrize("variable", [None, "127.0.0.1:7"])
def test_the_coordinator_listens_where_it_is_told(variable, monkeypatch):
    given = {}
    monkeypatch.setattr(jax.distributed, "initialize", given.update)
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", variable or "")
    hosts.join("127.0.0.1:5", 2, 0)
    assert given["coordinator_bind_address"] == (variable or "127.0.0.1:5")


def test_a_key_is_sent_only_for_steps_that_hosts_take_together(monkeypatch):
    sent = []
    monkeypatch.setattr(hosts, "leaders_key", lambda key: sent.append(key) or key)
    ldp.fit(people(), **FAST)
    assert not sent
    ldp.fit(*blobs(), classes=3, method="dp-sgd", epsilon=1, delta=1e-5, epochs=1)
    assert len(sent) == 1


def workbook(hidden):
    book = openpyxl.Workbook()
    for row in [people().columns, *people(60).itertuples(index=False)]:
        book.active.append([*row])
    book.create_sheet("other").append(["a"])
    book["other"].row_dimensions[1].hidden = True
    book.active.row_dimensions[hidden].hidden = True
    book.save("data.xlsx")
    return "data.xlsx"


def open_document():
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(
        f'<table:table-row table:visibility="{"filter" if place == 5 else "visible"}">'
        f"{''.join(map(cell.format, row))}</table:table-row>"
        for place, row in enumerate(
            [people().columns, *people(60).itertuples(index=False)]
        )
    )
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile("data.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="a">{rows}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return "data.ods"


@pytest.mark.filterwarnings("ignore:Only the sheet")
@pytest.mark.parametrize("save", [lambda: workbook(5), open_document])
def test_rows_that_a_sheet_hides_are_refused(save):
    for command in (ldp.randomize, ldp.fit):
        with pytest.raises(errors.DataError, match="--allow hidden-rows"):
            command(save(), classes=2, epsilon=1)
    release = ldp.randomize(save(), classes=2, epsilon=1, allow=["hidden-rows"])
    assert len(release.table) == 60 and "`hidden-rows`" in release.statement


@pytest.mark.filterwarnings("ignore:Only the sheet")
def test_a_hidden_row_that_is_empty_is_no_matter():
    assert len(ldp.randomize(workbook(100), classes=2, epsilon=1).table) == 60


NAMES = ["How <img src=x> # are > you", "> quoted\n# title", "\x1b[2Jred\u202e", "a`b"]


@pytest.mark.parametrize("width", range(30, 96, 5))
def test_names_stay_text_in_a_statement(width):
    table = people(50).assign(**dict.fromkeys(["a" * width, *NAMES], 1))
    statement = ldp.randomize(table, classes=2, epsilon=1, noise_seed=0).statement
    lines = statement.split("\n")
    assert all(line.count("`") % 2 == 0 and line.isprintable() for line in lines)
    assert "`How <img src=x> # are > you`" in statement


@pytest.mark.parametrize(
    "command", ["randomize --out out.csv", "train --out run --model linear"]
)
def test_no_name_drives_the_terminal_or_fails_to_print(command, monkeypatch, capsys):
    people(200).rename(columns={"x": NAMES[2], "town": "città 名"}).to_csv(
        "a.csv", index=False
    )
    monkeypatch.setattr(
        sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "ascii")
    )
    assert main(f"{command} --data a.csv --classes 2 --epsilon 1".split()) == 0
    assert (
        main(f"{command}2.csv --data a.csv --label y --classes 2 --epsilon 1".split())
        == 2
    )
    sys.stdout.flush()
    shown = output.getvalue().decode() + capsys.readouterr().err
    assert "\\x1b[2" in shown and not {"\x1b", "\u202e"} & {*shown}


def test_a_statement_says_what_it_is_about():
    people().rename(columns={"label": "ill"}).to_csv("people.csv", index=False)
    source = Path("people.csv").resolve()
    with pytest.warns(errors.PrivacyWarning):
        model = ldp.fit(source, "ill", delta=0.01, out="run", **FAST)
    with pytest.warns(errors.PrivacyWarning):
        release = ldp.randomize(source, label="ill", classes=2, epsilon=9)
    scores = ldp.evaluate("run", source, "ill", epsilon=1)
    info = {
        model: [
            "**Method:** `auto`, which chose `",
            "**Model:** `sparse-linear`",
            "1/rows",
        ],
        scores: ["**Method:** `evaluate`", "**Model:** `run`"],
    }
    pages = [(one.statement, own) for one, own in info.items()]
    pages.append((release.statement, ["the mechanism `rr`", "practically unchanged"]))
    for page, own in pages:
        common = [
            "**Data:** `people.csv`",
            "the column `ill`",
            f"**Date:** {model.report['date']}",
        ]
        assert [fact for fact in (*common, *own) if fact not in page] == []
        assert str(source.parent) not in page


def test_an_evaluation_that_cannot_be_saved_is_drawn_and_charged_once(monkeypatch):
    options = {
        "classes": 2,
        "epsilon": 1,
        "ledger": "a.json",
        "budget": 1,
        "out": "scores",
    }
    lost = []

    def fail(found, out):
        lost.append(found.report)
        storage.write_figure(out / "evaluation.png", found.plot())
        raise errors.StorageError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(errors.StorageError):
        patch.setattr(evaluating, "write", fail)
        ldp.evaluate("x", people(), **options)
    with pytest.raises(errors.StorageError, match="other labels"):
        ldp.evaluate("x", people().assign(label=lambda t: 1 - t.label), **options)
    assert ldp.evaluate("x", people(), **options).report == lost[0]
    assert (
        json.loads(Path("scores/evaluation.json").read_text())["auc"] == lost[0]["auc"]
    )


def test_a_second_evaluation_into_one_folder_is_refused_before_it_spends():
    options = {
        "classes": 2,
        "epsilon": 1,
        "ledger": "a.json",
        "budget": 5,
        "out": "scores",
    }
    with (
        folders.reserved(Path("scores"), lambda: None),
        pytest.raises(errors.StorageError, match="Another run"),
    ):
        ldp.evaluate("x", people(), **options)
    assert not Path("a.json").exists()


def test_a_run_resumes_on_the_commit_of_the_encoder_that_it_began_with(monkeypatch):
    import huggingface_hub

    commits = [
        shutil.copytree(TESTS / "reference/encoders/vit", f"hub/{n}") for n in "ab"
    ]
    settings = json.loads(
        (changed := Path(commits[1], "preprocessor_config.json")).read_text()
    )
    changed.write_text(json.dumps(settings | {"image_mean": [0.1, 0.2, 0.3]}))
    latest = ["a"]
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda name, revision, **_: f"hub/{revision or latest[0]}",
    )
    x = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
    options = {
        "classes": 2,
        "epsilon": 1,
        "encoder": "pretrained:some/vit",
        "private_dir": "p",
    }
    first = ldp.fit(x, np.arange(60) % 2, **options)
    latest[0] = "b"
    resumed = ldp.fit(x, np.arange(60) % 2, **options)
    assert resumed.report["pretrained"]["revision"] == "a"
    np.testing.assert_allclose(
        resumed.predict_proba(x), first.predict_proba(x), atol=1e-5
    )


def test_no_private_folder_lies_in_a_shared_one():
    ldp.fit(people(), out="run", **FAST)
    ldp.evaluate("run", people(), epsilon=1, out="run/scores")
    assert Path("run.scores.private/run.json").exists() and not [
        *Path("run").rglob("run.json")
    ]
    with pytest.raises(errors.StorageError, match="meant to be shared"):
        ldp.evaluate("run", people(), epsilon=1, private_dir="run/noise")


def test_no_shared_folder_is_made_around_a_private_one():
    ldp.evaluate("x", people(), classes=2, epsilon=1, out="run/a/scores")
    with pytest.raises(errors.StorageError, match="meant to be shared"):
        ldp.fit(people(), out="run", **FAST)
    with pytest.raises(errors.StorageError, match="meant to be shared"):
        ldp.evaluate("x", people(), classes=2, epsilon=1, out="run")


def test_a_nested_run_finds_its_private_folder_once_the_outer_one_is_gone():
    ldp.fit(people(), out="run", **FAST)
    first = ldp.evaluate("x", people(), classes=2, epsilon=1, out="run/scores")
    shutil.rmtree("run")
    assert (
        ldp.evaluate("x", people(), classes=2, epsilon=1, out="run/scores").report
        == first.report
    )


def test_a_ledger_without_a_trace_of_its_groups_needs_the_users_word():
    options = {"group": np.arange(2000) // 2, "ledger": "a.json", "budget": 5, **FAST}
    ldp.fit(people(), **options)
    stored = json.loads(Path("a.json").read_text())
    for entry in stored["releases"].values():
        del entry["people"]  # As in version 1.
    Path("a.json").write_text(json.dumps(stored))
    with pytest.raises(errors.SettingsError, match="kept no trace"):
        ldp.fit(people(), **options)
    assert (
        "`same-people`" in ldp.fit(people(), allow="same-people", **options).statement
    )
