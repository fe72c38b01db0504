"""How many augmented copies are found, how many distinct images are taken for copies, and how long it takes.

    python benchmarks/copies.py SOURCE [--copies=100] [--count=N] [--only=NAME,...]

Each row searches the whole source once. For recall, copies of some of its images are added. For false pairs, every
image is given something that all share. Pairs that the untouched source has are listed, and not counted as false.
False pairs within one patient are counted apart, because tiles that overlap do show the same tissue.
"""

import argparse
import io
import time
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from mcua_jax.data.copies import find_copies
from mcua_jax.data.duplicates import connected, sketch
from mcua_jax.data.images import decode
from mcua_jax.data.scan import digest_of, thumbnail_of
from mcua_jax.data.sources import open_source

Rng = np.random.Generator
Change = Callable[[Image.Image, Rng], Image.Image]
BLACK, WHITE, GLASS = (0, 0, 0), (255, 255, 255), (240, 238, 242)


def turned(picture: Image.Image, rng: Rng) -> Image.Image:
    """By any angle, with black, white or reflected corners."""
    angle, fill = rng.uniform(0, 360), (BLACK, WHITE, None)[rng.integers(3)]
    if fill:
        return picture.rotate(angle, Image.Resampling.BILINEAR, expand=rng.random() < 0.3, fillcolor=fill)
    margin = max(picture.size) // 2
    padded = np.pad(picture, ((margin, margin), (margin, margin), (0, 0)), "reflect")
    return ImageOps.crop(Image.fromarray(padded).rotate(angle, Image.Resampling.BILINEAR), margin)


def cropped(picture: Image.Image, rng: Rng, least: float = 0.5, most: float = 0.95) -> Image.Image:
    """Enlarged to the same size, and slightly stretched."""
    shares = np.minimum(rng.uniform(least, most) * rng.uniform(1, 1.1, 2), 1)
    corner = rng.uniform(0, 1 - shares) * picture.size
    return picture.resize(picture.size, Image.Resampling.BILINEAR, (*corner, *(corner + shares * picture.size)))


def shifted(picture: Image.Image, rng: Rng) -> Image.Image:
    return picture.rotate(0, translate=tuple(rng.uniform(-0.2, 0.2, 2) * picture.size))


def resaved(picture: Image.Image, rng: Rng) -> Image.Image:
    """Recoloured, perhaps mirrored, and saved as JPEG."""
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        picture = enhancer(picture).enhance(rng.uniform(0.8, 1.15))
    picture = ImageOps.mirror(picture) if rng.random() < 0.5 else picture
    picture.save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(60, 95)))
    return Image.open(file).convert("RGB")


def augmented(picture: Image.Image, rng: Rng) -> Image.Image:
    return resaved(cropped(turned(picture, rng), rng, least=0.7), rng)


def behind(picture: Image.Image, colour: tuple[int, int, int], mask: Image.Image) -> Image.Image:
    return Image.composite(picture, Image.new("RGB", picture.size, colour), mask)


def eyepiece(picture: Image.Image, share: float = 0.98, blur: float = 0) -> Image.Image:
    mask = Image.new("L", picture.size)
    ImageDraw.Draw(mask).circle((picture.width / 2, picture.height / 2), share * min(picture.size) / 2, fill=255)
    return behind(picture, BLACK, mask.filter(ImageFilter.GaussianBlur(blur * picture.width)))


def captioned(picture: Image.Image) -> Image.Image:
    picture = picture.copy()
    width, height = picture.size
    pen = ImageDraw.Draw(picture)
    pen.rectangle((0, 0, 0.8 * width, 0.13 * height), fill=WHITE)
    pen.text((0.02 * width, 0), "H&E 20x Pathology", BLACK, font_size=0.11 * height)
    pen.rectangle((0.65 * width, 0.92 * height, 0.95 * width, 0.95 * height), fill=BLACK)
    pen.text((0.67 * width, 0.8 * height), "100 um", BLACK, font_size=0.09 * height)
    return picture


def on_glass(picture: Image.Image, share: float = 0.4) -> Image.Image:
    mask = Image.new("L", picture.size)
    ImageDraw.Draw(mask).rectangle((0, (1 - share) * picture.height, *picture.size), fill=255)
    return behind(picture, GLASS, mask)


CHANGES: dict[str, Change] = {
    "resaved": resaved,
    "turned": turned,
    "cropped": cropped,
    "halved": lambda picture, rng: cropped(picture, rng, 0.5, 0.5),
    "shifted": shifted,
    "combined": augmented,
}
SHARED: dict[str, Callable[[Image.Image], Image.Image]] = {
    "eyepiece": eyepiece,
    "small eyepiece": lambda picture: eyepiece(picture, share=0.6, blur=0.01),
    "letterbox": lambda picture: ImageOps.pad(picture, (picture.width, round(1.6 * picture.height))),
    "black corners": lambda picture: picture.rotate(30, expand=True),
    "white corners": lambda picture: picture.rotate(45, fillcolor=WHITE),
    "caption": captioned,
    "section edge": on_glass,
    "sliver and caption": lambda picture: captioned(on_glass(picture, 0.15)),
    "eyepiece and caption": lambda picture: captioned(eyepiece(on_glass(picture))),
}


def search(pictures: Sequence[Image.Image]) -> tuple[Int[np.ndarray, "pair 2"], float]:
    """With the processor time, less that of the scan."""
    sketches = np.stack([sketch(picture) for picture in pictures])
    digests = np.array([digest_of(picture) for picture in pictures])
    thumbnails = [thumbnail_of(picture) for picture in pictures]
    start = time.process_time()
    pairs = find_copies(sketches, digests, thumbnails.__getitem__)
    return pairs, time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--copies", type=int, default=100)
    parser.add_argument("--count", type=int, help="use only this many of the source's images")
    parser.add_argument("--only", default=",".join([*CHANGES, "no original", *SHARED]), help="the rows to measure")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    examples = open_source(options.source).examples
    examples = tuple(examples[row] for row in rng.permutation(len(examples))[: options.count])
    pictures = [decode(example.source) for example in examples]
    count, copies = len(pictures), min(options.copies, len(pictures))

    pairs, seconds = search(pictures)
    print(f"{count} images as they are: {len(pairs)} pairs, {seconds:.1f} s")
    for one, other in pairs:
        print(f"  {examples[one].path} = {examples[other].path}")
    known = connected(count, pairs)
    origins = np.concatenate([known, known[:copies]])
    patients = np.array([example.patient or example.path for example in examples + examples[:copies]])
    for name in options.only.split(","):
        rng = np.random.default_rng(1)
        if name in SHARED:
            changed = [SHARED[name](picture) for picture in pictures]
        elif name in CHANGES:
            changed = pictures + [CHANGES[name](picture, rng) for picture in pictures[:copies]]
        else:
            twice = [augmented(picture, rng) for picture in 2 * pictures[:copies]]
            changed = twice[:copies] + pictures[copies:] + twice[copies:]
        pairs, seconds = search(changed)
        false = pairs[origins[pairs[:, 0]] != origins[pairs[:, 1]]]
        within = np.count_nonzero(patients[false[:, 0]] == patients[false[:, 1]])
        sets = connected(len(changed), pairs)
        recall = "" if name in SHARED else f"{np.mean(sets[:copies] == sets[count:]):.0%} found,"
        print(
            f"{name:22}{recall:>12} {len(false)} false pairs ({within} within a patient), {seconds:.1f} s", flush=True
        )


if __name__ == "__main__":
    main()
