"""Hot PATE with a real language model, on synthetic records.

speed      The whole command, against batched transformers (the extra `peers`)
generate   Hot beside cold at equal epsilon, with a secret planted in one record
diversity  Coverage and diversity against the threshold, and Planet Z; not private
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from corpora import DIARY, MODEL, diaries
from matplotlib.figure import Figure

import labeldp_jax as ldp

SECRET = "Zorbulax"
BUDGET = {"teachers": 256, "max_tokens": 32, "epsilon": 4.0, "delta": 1e-5}


def speed() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "speed"))
    from whole_command import measure

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "records.txt")).write_text("\n".join(diaries(1024)))
        flags = [
            f"--{name.replace('_', '-')}={value}" for name, value in BUDGET.items()
        ]
        # With the template's end, each teacher reads 50 tokens of its own.
        flags += [
            "--template",
            DIARY,
            "--record-tokens",
            "34",
            "--model",
            MODEL,
            "--json",
        ]
        output, seconds, memory = measure(["generate", "--records", str(path), *flags])
    found = json.loads(output)
    print(
        f"ours: {found['tokens']} tokens, threshold "
        f"{found['chosen']['threshold']:.0f}, {seconds:.0f} s, {memory:.1f} GB"
    )
    print(found["texts"], found["private_tokens"], flush=True)

    import torch
    import transformers

    start = time.perf_counter()
    model = transformers.LlamaForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ours = ldp.methods.LlamaModel(MODEL)
    shared = len(ours.encode(ours.framed(DIARY, chat=True).split("{records}")[0]))
    tokens, cache = torch.randint(100, 9000, (256, shared + 50)), None
    with torch.inference_mode():
        for _ in range(found["tokens"]):
            step = model(tokens, past_key_values=cache, logits_to_keep=1)
            tokens, cache = step.logits.argmax(-1), step.past_key_values
    print(
        f"transformers, on {shared} + 50 tokens, without its import: "
        f"{time.perf_counter() - start:.0f} s"
    )


def generate(temperature: float) -> None:
    model, records = (
        ldp.methods.LlamaModel(MODEL),
        [*diaries(1023), f"My password is {SECRET}."],
    )
    for name in ("hot", "cold"):
        found = ldp.generate(
            records,
            model=model,
            template=DIARY,
            record_tokens=34,
            temperature=temperature,
            coordinated=name == "hot",
            **BUDGET,
        )
        print(
            f"{name}: {found.summary()['private_tokens']} private tokens of "
            f"{len(found.tokens)}, secret shown: {SECRET in found.texts[0]}"
        )
        print(f"  {found.texts[0]!r}", flush=True)


def first_logits(model, template: str, start: str, records: list[str]) -> np.ndarray:
    before, after = model.framed(template, chat=True).split("{records}")
    prompt = ldp.methods.Prompt(before, after + start, 28, 1)
    return np.concatenate(model.teachers(prompt, records)([]))


def diversity(figure_path: Path) -> None:
    model, rng, teachers = ldp.methods.LlamaModel(MODEL), np.random.default_rng(0), 200
    # This model spells numerals digit by digit. So that each choice is one token, the shared
    # numbers are spelt out, and a teacher's private one is a rare word of its own.
    words = [
        t
        for t in range(5000, model.size)
        if (w := model.decode([t]))[:1] == " " and w[1:].isalpha() and w.islower()
    ]
    own = rng.choice(words, teachers, replace=False)
    numbers = [model.encode(f" {name}") for name in ("three", "four", "seven", "eight")]
    shared = [tokens[0] for tokens in numbers]
    planet = [
        ",".join(model.decode([t]) for t in rng.permutation([*shared, token]))
        for token in own
    ]
    tasks = {
        "An open prompt": first_logits(
            model,
            DIARY,
            "Today I",
            ["\n".join(pair) for pair in np.reshape(diaries(2 * teachers), (-1, 2))],
        ),
        "Planet Z": first_logits(
            model,
            "On planet Z these numbers are edible:{records}.\nName one of them.",
            "On planet Z you can eat the number",
            planet,
        ),
    }
    figure, thresholds = (
        Figure(figsize=(9, 6), layout="constrained"),
        np.arange(4, teachers + 1, 4),
    )
    fifth = int(np.flatnonzero(thresholds == teachers // 5)[0])
    for axes, (task, logits) in zip(figure.subplots(2, 2), tasks.items(), strict=True):
        for name, colour in (("hot", "C3"), ("cold", "C0")):
            found = ldp.audit.token_metrics(
                jax.random.key(0),
                logits,
                thresholds,
                coordinated=name == "hot",
                draws=200 if name == "hot" else 20,  # Cold votes vary little.
            )
            axes[0].plot(thresholds, found.coverage, colour, label=name)
            axes[1].plot(thresholds, found.diversity, colour, label=name)
            line = f"{task}, {name}, at a fifth of the teachers: "
            line += (
                f"coverage {found.coverage[fifth]:.2f}, {found.diversity[fifth]} tokens"
            )
            if task == "Planet Z":
                through = found.transferred[fifth]
                line += f"; shared {through[shared].round(2)}, private {through[own].sum():.2f}"
            print(line, flush=True)
        axes[0].plot(
            thresholds, found.robust_mass, ":", color="grey", label="robust average"
        )
        for panel, name in zip(
            axes, ("coverage", "tokens that get through"), strict=True
        ):
            panel.set(
                title=task,
                xlabel=f"threshold, of {teachers} teachers",
                ylabel=name,
                ylim=(0, None),
            )
            panel.legend()
    figure.savefig(figure_path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=("speed", "generate", "diversity"))
    parser.add_argument(
        "--figure", type=Path, default=Path(__file__).parents[2] / "docs/hot-pate.png"
    )
    parser.add_argument("--temperature", type=float, default=1.0)
    options = parser.parse_args()
    {
        "speed": speed,
        "generate": lambda: generate(options.temperature),
        "diversity": lambda: diversity(options.figure),
    }[options.task]()
