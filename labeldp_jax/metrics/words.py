"""Metrics and their intervals as lines of text."""

from labeldp_jax.base import Json

_NAMES = {
    "auc": "AUC",
    "log_loss": "log loss",
    "accuracy": "accuracy",
    "rmse": "RMSE",
    "r2": "R^2",
    "rate": "rate",
}
_FORMS = {"accuracy": "{:.2%}", "rate": "{:.2%}", "rmse": "{:,.5g}"}
_LOPSIDED = 0.9  # Where a constant is so often right, accuracy says nothing.


def _line(name: str, estimate: Json, constant: float | None) -> str:
    value, low, high = (
        "unknown" if figure is None else _FORMS.get(name, "{:.4f}").format(figure)
        for figure in (estimate["value"], estimate["low"], estimate["high"])
    )
    line = f"{_NAMES[name]} {value} (95% interval {low} to {high})"
    if constant is None:
        return line
    return f"{line}; a constant gets {_FORMS.get(name, '{:.4f}').format(constant)}"


def in_words(measures: Json, *, is_brief: bool = False) -> list[str]:
    """Returns a line for each measure. A brief account keeps those that suit the task."""
    constant = measures["constant"]
    names = [name for name in _NAMES if name in measures]
    if "auc" not in names and "accuracy" in names:
        names.sort(key=lambda name: name != "accuracy")
    elif is_brief and constant.get("accuracy", 0) > _LOPSIDED:
        names.remove("accuracy")
    lines = [_line(name, measures[name], constant.get(name)) for name in names]
    return lines + [
        "lift {value:.2f} (95% interval {low:.2f} to {high:.2f}) in the top {top:.1%} "
        "of scores".format(**lift)
        for lift in measures.get("lift", ())[:2]
    ]
