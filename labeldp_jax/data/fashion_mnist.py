"""Fashion-MNIST (Zalando Research, MIT licence), from this machine or by download."""

import gzip
import hashlib
import http.client
import os
import urllib.request
import zlib
from pathlib import Path

from labeldp_jax import storage
from labeldp_jax.data import idx
from labeldp_jax.data.dataset import Dataset, Split
from labeldp_jax.errors import DataError

CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# Of the unzipped files, in the order of idx.FILES: Debian compresses them anew.
SHA256 = (
    "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
)


def _verify(raw: bytes, checksum: str, origin: object) -> None:
    if hashlib.sha256(raw).hexdigest() != checksum:
        raise DataError(f"{origin} fails the checksum of Fashion-MNIST. Replace it.")


def _download(name: str, checksum: str, folder: Path) -> Path:
    url = f"{URL}/{name}.gz"
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            packed = response.read()
        raw = gzip.decompress(packed)
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise DataError(
            f"Cannot download {url} ({error}).\nInstall Debian's dataset-fashion-mnist, "
            "or set LABELDP_FASHION_MNIST to a folder with the four IDX files."
        ) from error
    _verify(raw, checksum, url)
    storage.write_bytes(folder / f"{name}.gz", packed)
    return folder / f"{name}.gz"


def read() -> Dataset:
    """Returns the data set from $LABELDP_FASHION_MNIST, Debian's copy, or a cached download."""
    configured = os.environ.get("LABELDP_FASHION_MNIST")
    cache = storage.cache_dir() / "fashion_mnist"
    arrays = []
    for name, checksum in zip(idx.FILES, SHA256, strict=True):
        if not configured:
            path = idx.find(DEBIAN_FOLDER, name) or idx.find(cache, name)
            path = path or _download(name, checksum, cache)
        elif (path := idx.find(Path(configured), name)) is None:
            raise DataError(
                f"LABELDP_FASHION_MNIST is {configured}, which has no {name}."
            )
        raw = idx.contents(path)
        _verify(raw, checksum, path)
        arrays.append(idx.parse(raw, path))
    return Dataset(Split(*arrays[:2]), Split(*arrays[2:]), CLASSES)
