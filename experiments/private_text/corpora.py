"""The model, the records and the prompts that these experiments share."""

import csv
import gzip
import re
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGET = {"epsilon": 8.0, "delta": 1e-5}
ANIMALS = ("dog", "cat", "frog", "horse")
ONE_MORE = "Here are some examples:\n{records}\nWrite one more of the same kind, and nothing else."
DIARY = "Diary entries:\n{records}\nWrite a new, imaginative diary entry."
# These two are lists for the model to continue, so they go without its chat template.
QUESTIONS = "Questions that customers sent to their bank:\n{records}\n"
MESSAGES = "Text messages:\n{records}\n"
# One intent of banking77 has under 190 questions, too few for 128 teachers. A topic is
# all the intents whose public names match; the first that matches takes the intent.
TOPICS = {
    "top-ups": "top_up|topping_up",
    "cash withdrawals": "cash_withdrawal|atm|amount_of_cash",
    "transfers": "transfer",
    "card payments": "card_payment",
}


def animals(count: int) -> list[str]:
    return [f"My favourite animal is the {ANIMALS[i % 4]}" for i in range(count)]


def diaries(count: int, seed: int = 0) -> list[str]:
    rng = np.random.default_rng(seed)
    parts = [
        "Today|This morning|After work|On Sunday|Last night",
        "I walked to|we drove to|I cycled to|I went back to|we visited",
        "the harbour|the old market|the forest|my sister's farm|the museum|the lake",
        "and felt calm.|in heavy rain.|and met a friend.|and lost my keys.|to think.",
    ]
    return [
        " ".join(rng.choice(part.split("|")) for part in parts) for _ in range(count)
    ]


def rows(path: Path) -> list[dict[str, str]]:
    with gzip.open(path, "rt", encoding="utf8", newline="") as file:
        return [*csv.DictReader(file)]


def one_line(text: str) -> str:
    return " ".join(text.split())


def questions(path: Path, topics: dict[str, str]) -> dict[str, list[str]]:
    """Returns the questions in a file of banking77, by topic."""
    found = {topic: [] for topic in topics}
    for row in rows(path):
        matches = [
            t for t, names in topics.items() if re.search(names, row["category"])
        ]
        if matches:
            found[matches[0]].append(one_line(row["text"]))
    return found
