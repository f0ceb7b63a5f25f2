"""Metrics and their intervals as lines of text."""

from labeldp_jax.base import Json

_NAMES = {
    "auc": "AUC",
    "log_loss": "log loss",
    "accuracy": "accuracy",
    "average_precision": "average precision",
    "precision": "precision",
    "recall": "recall",
    "rmse": "RMSE",
    "r2": "R^2",
    "rate": "rate",
}
_FORMS = {
    **dict.fromkeys(("accuracy", "rate", "precision", "recall"), "{:.2%}"),
    "rmse": "{:,.5g}",
}


def _line(title: str, estimate: Json, form: str) -> str:
    value, low, high = (estimate[name] for name in ("value", "low", "high"))
    if value is None and (low is None or high is None):
        return f"{title} is lost in the noise"
    ends = " to ".join("unknown" if e is None else form.format(e) for e in (low, high))
    if value is None:
        return f"{title} {ends} (95% interval)"
    return f"{title} {form.format(value)} (95% interval {ends})"


def _of_measure(name: str, measures: Json) -> str:
    form = _FORMS.get(name, "{:.4f}")
    line = _line(_NAMES[name], measures[name], form)
    if name in ("precision", "recall"):
        return line + ", for the {flagged:,} scores from {threshold:.4g} up".format(
            **measures
        )
    constant = measures["constant"].get(name)
    if constant is None or measures[name]["high"] is None:
        return line
    return f"{line}; a constant gets {form.format(constant)}"


def in_words(measures: Json, *, is_brief: bool = False) -> list[str]:
    """Returns a line for each measure. A brief account keeps those that suit the task."""
    names = [name for name in _NAMES if name in measures]
    if "auc" not in names and "accuracy" in names:
        names.sort(key=lambda name: name != "accuracy")
    elif is_brief and "average_precision" in names:
        # Never to predict a rare event is nearly always right.
        names.remove("accuracy")
    lines = [_of_measure(name, measures) for name in names]
    return lines + [
        f"{_line('lift', lift, '{:.2f}')} in the top {lift['top']:.1%} of scores"
        for lift in measures.get("lift", ())[:2]
    ]
