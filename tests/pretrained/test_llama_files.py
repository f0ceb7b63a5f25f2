"""What a Llama folder may hold, and where its teachers run."""

import datetime
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import numpy as tensors

import labeldp_jax as ldp
from labeldp_jax.errors import SettingsError, StorageError
from labeldp_jax.methods import LlamaModel, Prompt
from labeldp_jax.pretrained import llama_model

REFERENCE = Path(__file__).parents[1] / "reference"
CASES = json.loads((REFERENCE / "llama.json").read_text())
TINY = CASES["tiny"]
PROMPT = Prompt(TINY["before"], TINY["after"], 12, 4)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(REFERENCE / "tiny-llama", tmp_path / "model")


def change(path, **fields):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | fields))


def chunks(model, copies=1):
    return model.teachers(PROMPT, TINY["records"] * copies)(TINY["response"])


def error(parts):
    """The largest difference from transformers' logits."""
    logits = np.concatenate(parts).reshape(-1, *np.shape(TINY["logits"][-1]))
    return np.abs(logits - TINY["logits"][-1]).max()


def shard(folder):
    """Splits the weights in two with an index, and returns them."""
    weights = tensors.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    homes = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(weights)}
    for home in set(homes.values()):
        shard = {name: weights[name] for name in weights if homes[name] == home}
        tensors.save_file(shard, folder / home)
    change(folder / "model.safetensors.index.json", weight_map=homes)
    return weights


def add_strays(folder, weights, *names):
    for name in names:
        zeros = {key: 0 * value for key, value in weights.items()}
        tensors.save_file(zeros, folder / f"{name}.safetensors")


def test_a_quantized_model_is_refused_by_its_configuration_or_its_weights(folder):
    weights = tensors.load_file(folder / "model.safetensors")
    name = "model.layers.1.mlp.up_proj.weight"
    weights[name] = (100 * weights[name]).astype(np.int8)
    tensors.save_file(weights, folder / "model.safetensors")
    with pytest.raises(SettingsError, match="is quantized"):
        chunks(LlamaModel(folder))
    change(folder / "config.json", quantization_config={"load_in_8bit": True})
    with pytest.raises(SettingsError, match="is quantized"):
        LlamaModel(folder)


def test_the_index_decides_which_files_are_read(folder):
    add_strays(folder, shard(folder), "adapter", "model", "model-old", "z")
    assert error(chunks(LlamaModel(folder))) < 1e-3
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(StorageError, match="part-1"):
        chunks(LlamaModel(folder))


def test_whole_weights_are_read_alone_beside_strays_and_a_stale_index(folder):
    weights = tensors.load_file(folder / "model.safetensors")
    add_strays(folder, weights, "adapter", "model_old", "z")
    change(folder / "model.safetensors.index.json", weight_map={"a": "gone"})
    assert error(chunks(LlamaModel(folder))) < 1e-3


def test_an_index_cannot_lead_out_of_its_folder(folder):
    weight_map = {"a": "../model/model.safetensors"}
    change(folder / "model.safetensors.index.json", weight_map=weight_map)
    with pytest.raises(StorageError, match="another folder"):
        chunks(LlamaModel(folder))


def test_the_index_decides_for_an_encoder_too(tmp_path):
    whole = REFERENCE / "encoders/bert"
    folder = shutil.copytree(whole, tmp_path / "model")
    add_strays(folder, shard(folder), "model_old")
    vectors = [ldp.features.Pretrained(path)(["a cat"]) for path in (whole, folder)]
    np.testing.assert_array_equal(*vectors)


@pytest.mark.parametrize(
    ("given", "ends"), [([4, 5], (4, 5)), (0, (0,)), (None, (2,))], ids=str
)
def test_end_tokens_come_from_the_generation_config_first(folder, given, ends):
    change(folder / "generation_config.json", eos_token_id=given)
    assert LlamaModel(folder).ends == ends


def test_saved_padding_and_truncation_are_turned_off(folder):
    padding = {"strategy": {"Fixed": 6}, "direction": "Right", "pad_id": 0}
    padding |= {"pad_type_id": 0, "pad_token": "?", "pad_to_multiple_of": None}
    cut = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    cut |= {"direction": "Right"}
    change(folder / "tokenizer.json", padding=padding, truncation=cut)
    change(folder / "tokenizer_config.json", bos_token="<")
    model = LlamaModel(folder)
    assert model.encode("a b c") == [6, 7, 8]
    assert model.framed("a", chat=False) == "a"


@pytest.mark.parametrize("name", CASES["templates"])
def test_chat_templates_render_as_in_transformers(folder, name):
    case = CASES["templates"][name]
    for file, content in case["files"].items():
        (folder / file).write_text(content)
    assert LlamaModel(folder).framed("é <b>", chat=True) == case["framed"]


def test_a_chat_template_may_ask_for_the_date(folder):
    change(folder / "tokenizer_config.json", chat_template="{{ strftime_now('%Y') }}")
    first = datetime.date.today().year
    year = int(LlamaModel(folder).framed("a", chat=True))
    assert first <= year <= datetime.date.today().year


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ([{"name": "tool_use", "template": "x"}], "tool_use"),
        ("{{ raise_exception('needs a system turn') }}", "needs a system turn"),
        ("no message", "drops or repeats"),
    ],
)
def test_a_chat_template_that_cannot_frame_the_records_is_refused(
    folder, template, cause
):
    change(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(SettingsError, match=f"{cause}.*--no-chat"):
        ldp.generate(["a"], model=folder, teachers=99, max_tokens=1, epsilon=9)


@pytest.mark.parametrize(
    ("platform", "given", "expected"),
    [
        ("cpu", None, np.float32),
        ("gpu", None, jnp.bfloat16),
        ("tpu", None, jnp.bfloat16),
        ("gpu", False, np.float32),
    ],
)
def test_the_devices_decide_the_type_of_the_weights(platform, given, expected):
    team = [SimpleNamespace(platform=platform)]
    assert llama_model._weight_type(team, given) is expected


def test_bfloat16_weights_give_float32_logits_near_the_exact_ones(folder):
    model = LlamaModel(folder, bfloat16=True)
    parts = chunks(model)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model._copies)} == {"bfloat16"}
    logits = np.concatenate(parts)
    assert logits.dtype == np.float32 and 1e-3 < error(parts) < 0.3
    assert (logits != logits.astype(jnp.bfloat16)).mean() > 0.9


def test_teachers_are_spread_over_the_devices_and_write_the_same_text(
    folder, monkeypatch
):
    def write():
        return ldp.generate(
            ["a b c", "d e"] * 20,
            model=folder,
            teachers=11,
            template=TINY["before"] + "{records}" + TINY["after"],
            record_tokens=12,
            max_tokens=4,
            epsilon=200,
            delta=1e-5,
            seed=0,
            noise_seed=0,
        ).tokens

    with jax.default_device(jax.devices()[1]):
        assert [c.device for c in chunks(LlamaModel(folder), 4)] == [jax.devices()[1]]
        alone = write()
    monkeypatch.setattr(llama_model.devices, "local", lambda: jax.devices()[:2])
    parts = chunks(LlamaModel(folder), 4)
    assert [chunk.device for chunk in parts] == jax.devices()[:2]
    assert error(parts) < 1e-3
    assert write() == alone and any(token.is_private for token in alone)


def test_a_response_may_branch_from_an_earlier_one(folder):
    teachers = LlamaModel(folder).teachers(PROMPT, TINY["records"])
    first, last = TINY["response"]
    for earlier in ([first, 7, 8], [5, last]):
        teachers(earlier)
        assert error(teachers([first, last])) < 1e-3


def test_a_record_that_the_model_cannot_read_raises_nothing(folder):
    path = folder / "tokenizer.json"
    words = json.loads(path.read_text())["model"]
    beyond = {"<pad>": len(words["vocab"]), "pad": len(words["vocab"]) + 1}
    change(path, model=words | {"vocab": words["vocab"] | beyond, "unk_token": "none"})
    records = ["a pad b", "a b", "unheard", ""]
    logits = np.concatenate(LlamaModel(folder).teachers(PROMPT, records)([]))
    np.testing.assert_allclose(logits[0::2], logits[1::2], atol=1e-5)


PIECES = [
    *"▁abc:\n",
    "▁a",
    "▁b",
    "ab",
    "▁ab",
    "\n\n",
    "c:",
    *("c" * n + ":" for n in range(2, 7)),
]


def spelt_prompts(folder, monkeypatch, prompt, records):
    """Returns the shared start, the limit and each prompt, under a tokenizer like Llama 2's.

    It puts "▁" before a text and in place of each space, and merges across words.
    """
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [{"type": "Prepend", "prepend": "▁"}, replace]
    words = {
        "type": "BPE",
        "vocab": {piece: place for place, piece in enumerate(PIECES)},
        "merges": [["▁", "a"], ["▁", "b"], ["a", "b"], ["▁a", "b"], ["\n", "\n"]]
        + [["c", "c" * n + ":"] for n in range(6)],
    }
    change(
        folder / "tokenizer.json",
        normalizer={"type": "Sequence", "normalizers": steps},
        pre_tokenizer=None,
        model=words,
    )
    monkeypatch.setattr(llama_model, "LlamaTeachers", lambda *given: given[2:5])
    shared, rests, length = LlamaModel(folder).teachers(prompt, records)
    assert max(map(len, rests)) <= length
    spelt = ["|".join(PIECES[token] for token in shared + rest) for rest in rests]
    return shared, length, spelt


@pytest.mark.parametrize(
    ("before", "record", "after", "expected"),
    [
        ("a b a b a:\n", "ab", "\nb", "▁a|▁b|▁a|▁b|▁a|:|\n|ab|\n|b"),
        ("a b a b a:\n", "", "\nb", "▁a|▁b|▁a|▁b|▁a|:|\n\n|b"),
        ("a b a b a: ", "a", "b:", "▁a|▁b|▁a|▁b|▁a|:|▁ab|:"),
        ("", "b", "", "▁b|\n"),
        ("a:\n", "b ab b a b ab", "\nb", "▁a|:|\n|b|▁ab|\n|b"),
        # A merge into the shared start leaves the prompt in two pieces.
        ("acccccc", ":", "b", "▁a|c|c|c|c|c|c|▁|:|b"),
    ],
    ids=["no space", "empty", "merged", "alone", "cut", "past the seam"],
)
def test_a_prompt_has_the_tokens_of_its_whole_text(
    folder, monkeypatch, before, record, after, expected
):
    prompt = Prompt(before, after, 3, 4)
    *_, spelt = spelt_prompts(folder, monkeypatch, prompt, [record])
    assert spelt == [expected]


def test_no_record_changes_the_shared_start_the_limit_or_another_prompt(
    folder, monkeypatch
):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice([*"abc: \n"], n)) for n in range(40)]
    texts += [":", "\ud800", "ab " * 9999]
    prompt = Prompt("a b acccccc", "\nb", 5, 4)
    *together, spelt = spelt_prompts(folder, monkeypatch, prompt, texts)
    for text, expected in zip(texts, spelt, strict=True):
        assert spelt_prompts(folder, monkeypatch, prompt, [text]) == (
            *together,
            [expected],
        )
