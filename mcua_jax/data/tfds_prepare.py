"""Preparing TFDS's two histology sets without TensorFlow.

TFDS calls TensorFlow to unpack archives, list folders, encode arrays as PNG and shuffle on disk, and it cannot resume a
download. Those steps are replaced here. The addresses, checksums, splits and features remain the builder's own.
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from PIL import Image

from mcua_jax.data.download import fetch, unpack

Records = Iterator[tuple[str, dict[str, Any]]]
# What the shuffler takes from TensorFlow, once a split passes 1 GB. Python raises OSError in place of its errors.
_SHUFFLERS_TF = SimpleNamespace(
    io=SimpleNamespace(gfile=SimpleNamespace(GFile=open, exists=os.path.exists, remove=os.remove)),
    errors=SimpleNamespace(ResourceExhaustedError=()),
)
_SHUFFLE_FILES = 100  # TFDS's 1,000 would pass the usual limit on open files. The order does not depend on it.


@dataclass(frozen=True)
class _Downloads:
    """What the two builders use of `tfds.download.DownloadManager`."""

    url_infos: dict[str, Any]
    folder: Path

    def download_and_extract(self, urls: str | dict[str, str]) -> Any:
        if isinstance(urls, dict):
            return {key: self.download_and_extract(url) for key, url in urls.items()}
        file = self.folder / urls.rpartition("/")[2]
        fetch(urls, f"sha256:{self.url_infos[urls].checksum}", file)
        unpack(file, file.with_suffix(""))
        return file.with_suffix("")


def prepare(builder: Any, folder: Path) -> None:
    """Downloads wait in `folder` until the set is prepared. Any other set is left to TFDS."""
    if builder.name not in _RECORDS:
        builder.download_and_prepare()
        return
    split_generators, downloads = builder._split_generators, _Downloads(builder.url_infos, folder)
    builder._split_generators = lambda _: split_generators(downloads)
    builder._generate_examples = lambda **split: _RECORDS[builder.name](builder, **split)
    with mock.patch.multiple("tensorflow_datasets.core.shuffle", tf=_SHUFFLERS_TF, BUCKETS_NUMBER=_SHUFFLE_FILES):
        builder.download_and_prepare()
    shutil.rmtree(folder, ignore_errors=True)


def _colorectal_histology(builder: Any, root_dir: Path) -> Records:
    """With the builder's own keys, since they decide the order of the records."""
    for number, label in enumerate(builder.info.features["label"].names, 1):
        folder = root_dir / "Kather_texture_2016_image_tiles_5000" / f"{number:02d}_{label.upper()}"
        for file in sorted(folder.glob("[!.]*.tif")):
            with Image.open(file) as image:
                yield f"{label}/{file.name}", {"image": image.convert("RGB"), "label": label, "filename": file.name}


def _patch_camelyon(builder: Any, **split: Any) -> Records:
    """TFDS encodes a Pillow image with Pillow."""
    for key, record in type(builder)._generate_examples(builder, **split):
        yield key, record | {"image": Image.fromarray(record["image"])}


_RECORDS: dict[str, Any] = {"colorectal_histology": _colorectal_histology, "patch_camelyon": _patch_camelyon}
