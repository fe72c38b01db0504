"""Generated pictures that look like H&E, for the demo and the tests. They are not tissue."""

import io
from functools import partial
from typing import IO

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from mcua_jax.data.dataset import Dataset, Example
from mcua_jax.tiling import Size

CLASSES = ("sparse", "glandular", "crowded")
_IMAGES_PER_PATIENT = 4


def draw(label: int, seed: int, size: Size = (96, 64)) -> Image.Image:
    """Nuclei on stroma. Neighbouring classes overlap on purpose, so some pictures are ambiguous."""
    rng = np.random.default_rng([seed, label])
    grade = label + rng.normal(0, 0.27)
    width, height = 2 * size[0], 2 * size[1]
    area = width * height / (192 * 128)
    fibres = Image.fromarray(rng.integers(0, 256, (height // 7, width // 14), np.uint8))
    eosin = np.asarray(fibres.resize((width, height), Image.Resampling.BICUBIC))[..., None] / 255
    stroma = 250 - (0.35 + 0.65 * eosin) * np.array([28, 115, 65]) * rng.uniform(0.85, 1.15)
    picture = Image.fromarray(stroma.astype(np.uint8))
    pen = ImageDraw.Draw(picture)
    nuclei = list(rng.uniform(0, (width, height), (round(area * 22 * 2.1**grade), 2)))
    for centre in rng.uniform(0, (width, height), (round(area * 5 * max(1 - abs(grade - 1), 0)), 2)):
        radius = rng.uniform(9, 15)
        pen.ellipse([*(centre - radius), *(centre + radius)], fill=(246, 240, 246))
        nuclei += [centre + (radius + 3) * np.array([np.cos(a), np.sin(a)]) for a in np.linspace(0, 6.28, 10, False)]
    for centre in nuclei:
        radii = rng.uniform(2.2, 3.8, 2) + 0.4 * grade
        pen.ellipse([*(centre - radii), *(centre + radii)], fill=tuple(rng.integers((70, 35, 115), (115, 70, 160))))
    return picture.filter(ImageFilter.GaussianBlur(0.7)).reduce(2)


def _encoded(label: int, seed: int) -> IO[bytes]:
    file = io.BytesIO()
    draw(label, seed).save(file, "BMP")
    return file


def synthetic_dataset(images_per_class: int = 80) -> Dataset:
    examples = (
        Example(f"{name}/{seed:03}", partial(_encoded, label, seed), name, f"{name}-{seed // _IMAGES_PER_PATIENT}")
        for label, name in enumerate(CLASSES)
        for seed in range(images_per_class)
    )
    return Dataset("synthetic", tuple(examples), synthetic=True)
