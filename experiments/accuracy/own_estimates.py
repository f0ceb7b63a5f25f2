"""How often the intervals that a default run prints hold its model's true score.

The population is a panel of young women's jobs, with up to five rows a person. Each draw samples
rows, or whole persons, from it with replacement, and the truth is the score on all of it.

A cell trains once. Each draw then scores that model as its run did, on as many new rows and with
new noise; training never sees those rows, so the law is the same.
"""

import itertools

import numpy as np
import pandas as pd
from sklearn import metrics as exact

import labeldp_jax as ldp
from experiments import recording
from experiments.accuracy import tasks
from labeldp_jax import mechanisms, metrics
from labeldp_jax.labels import NumberSpace

CAP = 5
FEATURES = "year age race grade south c_city ttl_exp tenure hours"
LABELS = {
    "two": ("union", {"classes": 2}),
    "ten": ("occ_code", {"classes": 10}),
    "number": ("ln_wage", {"range": (0.5, 3)}),
}
TITLES = {"two": "Two classes", "ten": "Ten classes", "number": "A number"}
CELLS = [
    f"{kind}-{rows}{grouped}"
    for kind, rows, grouped in itertools.product(
        LABELS, (2000, 50000), ("", "-grouped")
    )
]


def population(kind):
    """Returns the features, the encoded labels, and the rows of each person."""
    label, about = LABELS[kind]
    x, y = tasks.of_r("sampleSelection", "nlswork", label, f"idcode {FEATURES}")
    is_kept = x.groupby("idcode").cumcount() < CAP
    if "classes" in about:
        is_kept &= y.isin(y.value_counts().index[: about["classes"]])
    x, y = x[is_kept].reset_index(drop=True), y[is_kept]
    y = (
        pd.factorize(y, sort=True)[0]
        if "classes" in about
        else y.clip(*about["range"]).to_numpy()
    )
    return x[FEATURES.split()], y, [*x.groupby("idcode").indices.values()]


def sample(rng, persons, count, is_grouped):
    """Returns `count` rows of the population, and their groups if whole persons were drawn."""
    if not is_grouped:
        return rng.integers(sum(map(len, persons)), size=count), None
    drawn = [persons[place] for place in rng.integers(len(persons), size=count)]
    groups = np.repeat(np.arange(count), [*map(len, drawn)])
    return np.concatenate(drawn)[:count], groups[:count]


def truth(result, x, y):
    if not len(result.classes):
        found = result.predict(x)
        return {
            "rmse": exact.root_mean_squared_error(y, found),
            "r2": exact.r2_score(y, found),
        }
    found = result.predict_proba(x)
    figures = {
        "accuracy": np.mean(found.argmax(1) == y),
        "log_loss": exact.log_loss(y, found),
    }
    return figures | (
        {"auc": exact.roc_auc_score(y, found[:, 1])} if y.max() == 1 else {}
    )


def scored_again(result, outputs, y, groups, epsilon, draw):
    """Returns the `quality` that the run would have reported, had it held out these rows."""
    space, key = result.space, ldp.randomness.noise_key(draw)
    y = space.scaled(y) if isinstance(space, NumberSpace) else y
    described = dict(result.report["chosen"]["mechanism"])
    described.pop("delta", None)
    if result.report["chosen"]["method"] not in ("subset", "unbiased"):
        noise = mechanisms.BoundedSums(epsilon=epsilon)
        source = metrics.Summed(noise, lambda summands: noise.release(key, summands(y)))
        return space.quality(source, outputs, "held-out", epsilon, groups)
    randomizer = getattr(mechanisms, described.pop("name"))(**described)
    release = mechanisms.randomize_rows(randomizer, key, y)
    unbiased = getattr(randomizer, "moments", None) or randomizer.unbiased_one_hot
    return space.score_release(
        outputs, np.asarray(unbiased(release), float), "held-out", groups
    )[1]


def draws_of(cell, epsilon, draws):
    """Yields the `quality` of each draw, with the truth."""
    kind, count, *is_grouped = cell.split("-")
    x, y, persons = population(kind)
    for draw in range(draws):
        rng = np.random.default_rng(draw)
        if not draw:
            rows, groups = sample(rng, persons, int(count), is_grouped)
            options = {
                "group": groups,
                "max_rows_per_group": CAP if is_grouped else None,
            }
            options |= LABELS[kind][1] | {"seed": draw, "noise_seed": draw}
            # Rows repeat with their labels.
            options["allow"] = [f"column:{name}" for name in x]
            result = ldp.fit(x.iloc[rows], y[rows], epsilon=epsilon, **options)
            figures, quality = truth(result, x, y), result.report["quality"]
            if len(result.classes):
                outputs = np.log(result.predict_proba(x))
            else:
                outputs = result.space.family.output(
                    result.space.scaled(result.predict(x))
                )[:, None]
        elif quality is not None:
            rows, groups = sample(rng, persons, quality["rows"], is_grouped)
            of_a_row = epsilon / CAP if is_grouped else epsilon
            quality = scored_again(
                result, outputs[rows], y[rows], groups, of_a_row, draw
            )
        yield quality, figures


def summary(name, draws):
    """Returns in how many draws the interval was printed, and how many of those held the truth."""
    found = [(quality[name], figures[name]) for quality, figures in draws if quality]
    held = [
        e["low"] <= true <= e["high"]
        for e, true in found
        if None not in (e["low"], e["high"])
    ]
    return f"{name} {sum(held)}/{len(held)}"


@recording.resumable
def coverage(cell, epsilon, draws):
    found = [*draws_of(cell, epsilon, draws)]
    return ", ".join(summary(name, found) for name in found[0][1])


def main():
    parser = recording.parser(__doc__, names=CELLS, epsilons=[0.1, 1, 8], draws=100)
    options, rows = recording.begin(parser), []
    for cell in options.names:
        kind, count, *is_grouped = cell.split("-")
        row = {"Label": TITLES[kind], "Rows": f"{int(count):,}"}
        row["Groups"] = "yes" if is_grouped else "no"
        for epsilon in options.epsilons:
            row[f"Epsilon {epsilon:g}"] = coverage(cell, epsilon, options.draws)
        rows.append(row)
    recording.publish(options, "own-estimates", recording.markdown(rows))


if __name__ == "__main__":
    main()
