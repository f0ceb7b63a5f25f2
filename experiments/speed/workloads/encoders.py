"""Pretrained encoders, from images or texts to vectors, in our form and in transformers'.

Each run gets new items, so that no cache helps.
"""

import numpy as np

MODELS = {
    "dinov2": "facebook/dinov2-small",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
_TEXT = "my card has not arrived and i would like to know why the transfer failed"


def _items(rng, work):
    if work.shape:
        return rng.integers(256, size=(work.rows, *work.shape), dtype=np.uint8)
    lengths = 3 + rng.geometric(0.1, work.rows)
    return [" ".join(rng.choice(_TEXT.split(), length)) for length in lengths]


def _theirs(name, work):
    import sentence_transformers
    import torch
    import transformers

    if not work.shape:
        return sentence_transformers.SentenceTransformer(name, device="cpu").encode
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name)

    @torch.inference_mode()
    def encode(images):
        for batch in np.split(images, len(images) // work.batch):
            model(**processor([*batch], return_tensors="pt"))

    return encode


def prepare(name, work, form):
    if form == "ours":
        import labeldp_jax as ldp

        encode = ldp.features.Pretrained(MODELS[name])
    else:
        encode = _theirs(MODELS[name], work)
    rng = np.random.default_rng(0)
    return lambda: encode(_items(rng, work))
