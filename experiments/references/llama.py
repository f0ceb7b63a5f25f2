"""Writes tests/reference/llama.json and a tiny random model, with transformers' logits and prompts.

It needs the extra `peers`.
"""

import json
import shutil
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

FOLDER = Path(__file__).parents[2] / "tests/reference"
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGE = "{{ messages[0].content }}"
# The files that each case adds to the tiny model.
TEMPLATES = {
    "list": {
        "tokenizer_config.json": {
            "chat_template": [
                {"name": "tool_use", "template": "tools"},
                {"name": "default", "template": f"[{MESSAGE}]"},
            ]
        }
    },
    "file first": {
        "tokenizer_config.json": {"chat_template": "old"},
        "chat_template.jinja": f"new {MESSAGE}\n",
    },
    "generation": {
        "chat_template.jinja": "{% set a = 1 %}\n  {% generation %}\n{% set a = 2 %}"
        f"{MESSAGE}{{% endgeneration %}}\n{{{{ a }}}}"
    },
    "loop controls": {
        "chat_template.jinja": "{% for n in range(9) %}{% if n == 1 %}{% continue %}"
        "{% elif n == 3 %}{% break %}{% endif %}{{ n }}{% endfor %}"
    },
    "json and tools": {
        "chat_template.jinja": "{{ messages | tojson }}{{ {'b': 1, 'a': 2} | "
        "tojson(indent=1) }}{{ tools is none }}{{ documents is none }}"
    },
    "special tokens": {
        "tokenizer_config.json": {"bos_token": "<", "pad_token": "!"},
        "special_tokens_map.json": {"eos_token": {"content": ">"}},
        "chat_template.jinja": "{{ bos_token }}{{ eos_token }}{{ pad_token }}"
        "{{ sep_token is defined }}",
    },
}


def write_tiny(folder: Path) -> None:
    """It has what the real model lacks: its own head, and Llama 3's position scaling."""
    rope = {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 8.0,
        "original_max_position_embeddings": 32,
    }
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
        rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    words = {
        word: place
        for place, word in enumerate([*"?<>:.!", *"abcdefghijklmnopqrstuvwxyz"])
    }
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def case(
    name: str, before: str, records: list[str], after: str, tokens: list[int]
) -> dict:
    model = transformers.LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, response = (
        transformers.AutoTokenizer.from_pretrained(name) if name == REAL else None,
        [9, 20],
    )
    plain = (
        tokenizer.backend_tokenizer
        if tokenizer
        else tokenizers.Tokenizer.from_file(f"{name}/tokenizer.json")
    )
    prompts = [plain.encode(before + own + after).ids for own in records]
    with torch.no_grad():
        logits = torch.stack(
            [
                model(torch.tensor([prompt + response])).logits[0, -3:, tokens]
                for prompt in prompts
            ],
            1,
        )
    chat = [{"role": "user", "content": "Hello"}]
    return {
        "model": REAL if tokenizer else "tiny-llama",
        "before": before,
        "records": records,
        "after": after,
        "response": response,
        "tokens": tokens,
        "logits": logits.double().numpy().round(5).tolist(),
        "framed": tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True
        )
        if tokenizer
        else "Hello",
    }


def template_case(files: dict) -> dict:
    texts = {
        name: content if isinstance(content, str) else json.dumps(content)
        for name, content in files.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(FOLDER / "tiny-llama", Path(scratch, "model"))
        for name, text in texts.items():
            (folder / name).write_text(text)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    chat = [{"role": "user", "content": "é <b>"}]
    framed = tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
    return {"files": texts, "framed": framed}


if __name__ == "__main__":
    write_tiny(FOLDER / "tiny-llama")
    cases = {
        "source": f"transformers {transformers.__version__}, "
        "by experiments/references/llama.py",
        "tiny": case(
            str(FOLDER / "tiny-llama"),
            "x y z : ",
            ["a b c d e f g", "q", ""],
            " : .",
            [*range(32)],
        ),
        "real": case(
            REAL,
            "Some notes:\n",
            ["The cat sat on a red mat.", "Rain", ""],
            "\nNext:",
            [*range(0, 49152, 1000)],
        ),
        "templates": {name: template_case(files) for name, files in TEMPLATES.items()},
    }
    (FOLDER / "llama.json").write_text(json.dumps(cases) + "\n")
