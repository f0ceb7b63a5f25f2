"""Writes tests/reference/encoders: tiny random models, and the vectors that transformers gives.

It also stores the vectors of four real models. It needs the extra `peers`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import sentence_transformers
import tokenizers
import torch
import transformers
from PIL import Image

FOLDER = Path(__file__).parents[2] / "tests/reference/encoders"
REAL = (
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
)
TEXTS = ["a Bad cab", "", "Où est my card?", "be a bee " * 200]
SHAPES = [(40, 61, 3), (33, 20, 3), (9, 9)]
KEPT = 64  # Evenly spaced values of each vector.

SMALL = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}
SEEING = SMALL | {"patch_size": 4, "image_size": 20}
DINO = SEEING | {"mlp_ratio": 2}
READING = SMALL | {"vocab_size": 32, "max_position_embeddings": 40}
FAR = READING | {"max_position_embeddings": 162}  # It reaches MPNet's last bucket.
CROPPING = {"size": {"shortest_edge": 19}, "crop_size": {"height": 16, "width": 16}}
VISION = {
    "vit": (transformers.ViTForImageClassification, SEEING),
    "dinov2": (transformers.Dinov2Model, DINO),
    "dinov2-swiglu": (transformers.Dinov2Model, DINO | {"use_swiglu_ffn": True}),
    "dinov2-registers": (transformers.Dinov2WithRegistersModel, DINO),
}
DISTILLED = {"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 12, "vocab_size": 32}
SENTENCES = {
    "bert": (transformers.BertModel, READING, ["mean_tokens"]),
    "roberta": (transformers.RobertaForMaskedLM, READING, ["cls_token", "max_tokens"]),
    "distilbert": (transformers.DistilBertModel, DISTILLED, ["mean_sqrt_len_tokens"]),
    "mpnet": (transformers.MPNetModel, FAR, ["mean_tokens"]),
}
SAVED = ("bert-saved", "roberta-saved")


def write_random(folder, kind, settings):
    """Every weight is random, so that no scale of 1 or bias of 0 hides a mistake."""
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    model.save_pretrained(folder)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content) + "\n")


def write_sentence_files(folder, modes):
    words = [
        "[UNK]",
        "[PAD]",
        "[CLS]",
        "[SEP]",
        "a",
        "be",
        "bee",
        "bad",
        "cab",
        "my",
        "?",
    ]
    vocabulary = {word: place for place, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
    write_json(folder / "tokenizer_config.json", about)
    limit = 160 if folder.name == "mpnet" else 30
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": limit})
    flags = {"pooling_mode_mean_tokens": False}
    flags |= {f"pooling_mode_{mode}": True for mode in modes}
    write_json(
        folder / "1_Pooling/config.json", {"word_embedding_dimension": 8} | flags
    )
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for kind, path in paths.items()
    ]
    write_json(folder / "modules.json", modules[: 2 + (modes == ["mean_tokens"])])


def write_saved(name):
    """Has sentence-transformers itself save a tiny model, with settings of its own."""
    model = sentence_transformers.SentenceTransformer(
        str(FOLDER / name.removesuffix("-saved")),
        prompts={"query": "my cab ? ", "document": "bad "},
        default_prompt_name="query",
        truncate_dim=5 if name == "bert-saved" else None,
    )
    model.max_seq_length = 11
    if name == "roberta-saved":
        model.set_pooling_include_prompt(False)
    model.save(str(FOLDER / name), create_model_card=False)
    if name == "roberta-saved":
        path = FOLDER / name / "tokenizer_config.json"
        settings = {"truncation_side": "left", "sep_token": "[SEP]"}
        write_json(path, json.loads(path.read_text()) | settings)


def image_vectors(name, side):
    rng = np.random.default_rng(0)
    images = [
        Image.fromarray(rng.integers(256, size=s, dtype=np.uint8)) for s in SHAPES
    ]
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    sizes = {"size": {"height": side, "width": side}} if side else {}
    if side and processor.do_center_crop:
        whole = round(
            side * processor.size["shortest_edge"] / processor.crop_size["width"]
        )
        sizes = {"size": {"shortest_edge": whole}, "crop_size": sizes["size"]}
    pixels = processor([i.convert("RGB") for i in images], return_tensors="pt", **sizes)
    model = transformers.AutoModel.from_pretrained(name)
    stretch = (
        {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    )
    tokens = model(**pixels, **stretch).last_hidden_state.detach().numpy()
    patches = tokens[:, 1 + getattr(model.config, "num_register_tokens", 0) :]
    return np.hstack([tokens[:, 0], patches.mean(1)])


def case(name, side=None):
    source = name if name in REAL else str(FOLDER / name)
    if name in (*SENTENCES, *SAVED, *REAL[2:]):
        vectors = sentence_transformers.SentenceTransformer(source).encode(TEXTS)
    else:
        vectors = image_vectors(source, side)
    step = max(1, vectors.shape[1] // KEPT)
    kept = vectors[:, ::step].astype(float).round(6).tolist()
    return {"name": name, "image_size": side, "step": step, "vectors": kept}


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, (kind, settings) in VISION.items():
        write_random(FOLDER / name, kind, settings)
        processor = transformers.BitImageProcessorPil(**CROPPING)
        if name == "vit":
            processor = transformers.ViTImageProcessorPil(
                size={"height": 20, "width": 20}
            )
        processor.save_pretrained(FOLDER / name)
    for name, (kind, settings, modes) in SENTENCES.items():
        write_random(FOLDER / name, kind, settings)
        write_sentence_files(FOLDER / name, modes)
    for name in SAVED:
        write_saved(name)
    cases = [case(name) for name in (*VISION, *SENTENCES, *SAVED, *REAL)]
    cases += [case("vit", 28), case("dinov2", 26), case(REAL[0], 112)]
    write_json(
        FOLDER / "vectors.json", {"texts": TEXTS, "shapes": SHAPES, "cases": cases}
    )


if __name__ == "__main__":
    main()
