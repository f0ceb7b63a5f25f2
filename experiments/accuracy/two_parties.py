"""Two parties, and ten updates, beside one run of `auto` by one party: test AUC, or R^2."""

import tempfile
from pathlib import Path

import labeldp_jax as ldp
from experiments.accuracy import comparing
from experiments.accuracy.comparing import Predict
from experiments.accuracy.tasks import Task

NAMES = "adult", "ad_clicks", "sms", "housing"
UPDATED = "adult", "ad_clicks"
WEEKS = 10


def _with_ids(task: Task):
    return task.x.assign(id=[f"row {n}" for n in range(len(task.x))])


def two_parties(task: Task, epsilon: float, draw: int) -> Predict:
    x = _with_ids(task)
    with tempfile.TemporaryDirectory() as scratch:
        post, ledger, out = (Path(scratch, name) for name in ("post", "ledger", "run"))
        asker = {"epsilon": epsilon, "seed": draw, "exchange": post, "out": out}
        holder = {"ledger": ledger, "budget": epsilon, "noise_seed": draw}
        while True:
            try:
                return comparing.predictor(ldp.fit(x, id="id", **task.about, **asker))
            except ldp.errors.WaitingError:
                ldp.answer(
                    post, x[["id"]].assign(y=task.y), id="id", **task.space, **holder
                )


def updates(task: Task, epsilon: float, draw: int) -> Predict:
    x, earlier = _with_ids(task), None
    with tempfile.TemporaryDirectory() as scratch:
        usual = {"id": "id", "epsilon": epsilon, "seed": draw, **task.about}
        usual |= {"ledger": Path(scratch, "ledger"), "budget": epsilon}
        for week in range(WEEKS):
            end, out = len(x) * (week + 1) // WEEKS, Path(scratch, str(week))
            own = {"out": out, "update": earlier, "noise_seed": WEEKS * draw + week}
            result, earlier = ldp.fit(x[:end], task.y[:end], **usual, **own), out
    assert result.report["ledger"]["spent"]["epsilon"] == epsilon
    return comparing.predictor(result)


def handed_over(task: Task, epsilon: float, draw: int) -> Predict:
    mechanism = "rr" if "classes" in task.about else "unbiased"
    return comparing.ours(task, epsilon, draw, mechanism=mechanism)


METHODS = {
    "One party": comparing.ours,
    "Two parties": two_parties,
    "Randomized labels": handed_over,
    "Ten updates": updates,
}


def main() -> None:
    comparison = comparing.Comparison.begin(__doc__, METHODS, NAMES, [0.3, 1])
    rows = []
    for name in comparison.options.names:
        methods = [*METHODS] if name in UPDATED else [*METHODS][:-1]
        rows += comparison.rows(name, methods, with_ceiling=False)
    comparison.publish("two-parties", rows)


if __name__ == "__main__":
    main()
