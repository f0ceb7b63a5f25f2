"""The privacy statement: one plain page for whoever must approve a release."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from labeldp_jax import accounting, errors, refusals

_TITLE = "# Privacy statement"
_SIGNATURE = "Written by labeldp_jax."
_PRIORS = {"Even odds": 0.5, "A rare outcome": 0.01}
_MIN_CAUGHT = 0.01
_HUGE_EPSILON = 9
# Stands for a space that no line may end at. `listed` lets none through.
_UNBROKEN = "\0"

_PROTECTED = {
    "label": "Each row's label",
    "user-labels": "All the labels of one person, together",
    "record": "Each private row as a whole, with its features and its label",
    "user": "All the rows of one person, together",
}
_PRESENCE = (
    "Who is in the data, how many rows there are, and which of them have a label."
)
_GUESSES = (
    "A label that can be guessed from the other columns. Such a guess is as good as "
    "it would be without that row."
)
_NOT_UNDER_RECORDS = (
    "The number of rows, and any rows that were given as public.",
    "What holds for people in general, and can be learnt without any one row.",
)
_SEVERAL_ROWS = (
    "A person with several rows, to the same degree: the guarantee is for one row, and "
    "weakens with each further one."
)
ON_A_RELEASE = (
    "Whoever randomized the labels saw the true ones. The guarantee is taken from the manifest "
    "that they gave, and holds only if the labels used here were the ones that they released."
)
_NOT_SECRET = (
    "**Do not approve this for real data.** The noise came from a seed. Whoever guesses "
    "the seed can remove it, and then nothing below holds."
)

PAIRS = "The two items of each pair, and which pairs there are."


def is_statement(path: Path) -> bool:
    """Tells whether a file is a page of ours, as it was written."""
    text = path.read_text("utf-8")
    return text.startswith(_TITLE) and text.endswith(f"{_SIGNATURE}\n")


def listed(columns: Sequence[str]) -> str:
    """Returns the names of columns, in a form that Markdown shows as it is."""
    names = (
        errors.printable(" ".join(name.replace("`", "'").split())) for name in columns
    )
    return ", ".join(f"`{name or '(unnamed)'}`" for name in names)


def source(name: str | None) -> str:
    """Describes the data, given the name of their file or data set."""
    return "given in memory" if name is None else listed([name])


def secret(column: str | None) -> str:
    """Describes the labels, given the name of their column."""
    return "the labels" if column is None else f"the column {listed([column])}"


def surest_belief(prior: float, epsilon: float, delta: float) -> float:
    """Returns the most that an attacker's belief can become.

    An attack that flags a share f of the false cases flags at most exp(epsilon) f + delta
    of the true ones. With a delta, this is its best precision if it catches 1% of those.
    """
    room = max(1 - delta / _MIN_CAUGHT, 0)
    return prior / (prior + (1 - prior) * math.exp(-epsilon) * room)


def _factor(epsilon: float) -> str:
    """Returns exp(epsilon) as text, rounded up."""
    if epsilon > _HUGE_EPSILON:
        return f"exp({accounting.rounded_up(epsilon)})"
    return accounting.rounded_up(math.exp(epsilon))


def _paragraph(text: str, mark: str = "") -> str:
    """Wraps the text, but never inside a name: a line that began there could end its quoting."""
    lines = textwrap.fill(
        re.sub("`[^`]*`", lambda name: name[0].replace(" ", _UNBROKEN), text),
        96,
        initial_indent=mark,
        subsequent_indent=" " * len(mark),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace(_UNBROKEN, " ")


def _items(sentences: Sequence[str]) -> str:
    return "\n".join(_paragraph(sentence, "- ") for sentence in sentences)


def _overruled(name: str) -> str:
    """Returns a sentence on the risk of overruling the refusal `name`."""
    if name in refusals.RISKS:
        return f"`{name}`: {refusals.RISKS[name]}"
    column = listed([name.removeprefix(refusals.COLUMN)])
    return f"The column {column} was taken as public, although it may give the labels away."


def _attacker(epsilon: float, delta: float, is_of_presence: bool) -> list[str]:
    """Returns a paragraph and a table on what an attacker can learn."""
    table = [
        "| The attacker starts from | Belief before | Belief after, at most |",
        "|-|-|-|",
    ]
    for name, prior in _PRIORS.items():
        after = math.ceil(1000 * surest_belief(prior, epsilon, delta)) / 1000
        table.append(f"| {name} | {prior:.0%} | {after:.1%} |")
    question = "the one secret, and wants to tell whether it has a certain value"
    if is_of_presence:
        question = (
            "whether a certain row is in the data, and wants to tell that. Telling one row's "
            "contents from another's is a removal and an addition, and can be easier"
        )
    text = (
        f"Take an attacker who knows everything but {question}. The belief before includes "
        "all that this knowledge suggests."
    )
    if delta:
        text += (
            " Since delta is above 0, a very rare output could tell more. The figures bound "
            "how often an attack is right, if it catches at least 1 true case in 100."
        )
    return [_paragraph(text), "\n".join(table)]


def page(
    subject: str,
    guarantee: accounting.Guarantee,
    *,
    facts: Mapping[str, str | None],
    allowed: Sequence[str],
    warnings: Sequence[str],
    trusted: str,
    unprotected: Sequence[str],
    balance: str | None,
    is_free: bool = False,
    hides_presence: bool = False,
    others: Sequence[accounting.Guarantee] = (),
) -> str:
    """Returns the page, in Markdown.

    Args:
      subject: What is released, to follow "This covers".
      facts: The date, the data, the method and the like, by their titles; None if unknown.
      allowed: The names of the refusals that the user overruled.
      warnings: What else bears on the guarantee, in sentences.
      trusted: Who saw the secrets, in a sentence.
      unprotected: Sentences on what this release in particular leaves open.
      balance: What the ledger had spent with this release, if there is one.
      is_free: Whether it was computed from an earlier release alone.
      hides_presence: Whether being in the data is itself the label.
      others: Further guarantees that hold.
    """
    parts = [_TITLE, _paragraph(f"This covers {subject}.")]
    parts.append(
        _items([f"**{title}:** {text}" for title, text in facts.items() if text])
    )
    if guarantee.protects is None or guarantee.epsilon is None:
        warning = (
            "**It has no privacy guarantee.** It may reveal any label and any feature that "
            "it was made from. Treat it as you treat those data."
        )
        return "\n\n".join([*parts, _paragraph(warning), _SIGNATURE]) + "\n"
    is_of_labels = guarantee.protects in ("label", "user-labels")
    under_labels = [_GUESSES] if hides_presence else [_PRESENCE, _GUESSES]
    gaps = [*unprotected, *(under_labels if is_of_labels else _NOT_UNDER_RECORDS)]
    if guarantee.protects in ("label", "record"):
        gaps.append(_SEVERAL_ROWS)
    spent = (
        "No ledger was given, so this page counts no other release of the same data."
    )
    if balance:
        spent = f"In the ledger, with this release, {balance}."
    elif is_free:
        spent = "This spent nothing more. The statement of the randomized table has the total."
    is_of_presence = guarantee.neighbours == "add-remove"
    change = "Adding or removing one" if is_of_presence else "Changing one such secret"
    also = "".join(f" It also has {other}." for other in others)
    if not guarantee.secret_noise:
        parts.append(_paragraph(_NOT_SECRET))
    if warnings:
        parts += ["## Warnings", _items(warnings)]
    if allowed:
        parts += [
            "## Checks that were overruled",
            "The guarantee below may protect less than it seems to, for these reasons.",
            _items([*map(_overruled, allowed)]),
        ]
    parts += [
        "## What is protected",
        _paragraph(
            f"{_PROTECTED[guarantee.protects]}. {change} makes any output "
            f"at most {_factor(guarantee.epsilon)} times as likely"
            f"{', plus a chance of delta' if guarantee.delta else ''}."
        ),
        _paragraph(f"This is differential privacy, with {guarantee}.{also}"),
        "## What is not protected",
        _items(gaps),
        "## Who had to be trusted",
        _paragraph(trusted),
        "## What has been spent",
        _paragraph(
            f"{spent} The epsilons of all releases add up, and the table below is for this "
            "one alone."
        ),
        "## What this epsilon means",
        *_attacker(guarantee.epsilon, guarantee.delta or 0, is_of_presence),
        _SIGNATURE,
    ]
    return "\n\n".join(parts) + "\n"
