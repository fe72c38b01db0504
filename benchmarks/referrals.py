"""How many images a run answers that it cannot know: other organs, and its own kind of tissue once spoilt.

    python benchmarks/referrals.py RUN --own=SOURCE --glass=FILE [--count=100] OTHER_SOURCE ...

`--own` is what the run was trained on, of which the test side is used if it has one. `--glass` is a picture of empty
glass. Each kind of image is classified with and without the limits on distance and on tissue.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from mcua_jax.cli.tuning import tune_process
from mcua_jax.data.images import decode
from mcua_jax.data.sources import open_source
from mcua_jax.evaluation.policy import Screen
from mcua_jax.pipelines.classifier import Classifier
from mcua_jax.run import Run

INKS = ((20, 40, 140), (10, 110, 60), (20, 20, 25), (170, 20, 40))
TINT, STRIP, SPOILT = (237, 217, 235), 0.15, 20


def some_of(source: str, count: int, rng: np.random.Generator) -> list[Image.Image]:
    dataset = open_source(source)
    rows = np.flatnonzero(dataset.test_side) if dataset.test_side.any() else np.arange(len(dataset.examples))
    return [decode(dataset.examples[row].source) for row in rng.permutation(rows)[:count]]


def on_glass(picture: Image.Image, glass: Image.Image) -> Image.Image:
    edge = glass.resize(picture.size)
    edge.paste(picture.crop((0, 0, round(STRIP * picture.width), picture.height)))
    return edge


def mosaic(pictures: Sequence[Image.Image], rng: np.random.Generator) -> Image.Image:
    """A quarter of the magnification, at the same size in pixels."""
    width, height = pictures[0].size
    whole = Image.new("RGB", (4 * width, 4 * height))
    for cell, row in enumerate(rng.choice(len(pictures), 16)):
        whole.paste(pictures[row].resize((width, height)), (cell % 4 * width, cell // 4 * height))
    return whole.reduce(4)


def with_pen(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    width, height = picture.size
    stroke = Image.new("L", picture.size)
    points = [(x, int(rng.integers(height))) for x in (0, width // 2, width)]
    ImageDraw.Draw(stroke).line(points, fill=200, width=height // 4, joint="curve")
    ink = Image.new("RGB", picture.size, INKS[rng.integers(len(INKS))])
    return Image.composite(ink, picture, stroke.filter(ImageFilter.GaussianBlur(height / 100)))


def kinds(options: argparse.Namespace) -> Iterator[tuple[str, list[Image.Image]]]:
    rng = np.random.default_rng(1)
    own, glass = some_of(options.own, options.count, rng), decode(options.glass)
    tinted = ImageChops.multiply(glass, Image.new("RGB", glass.size, TINT))
    for source in options.others:
        yield source, some_of(source, options.count, rng)
    yield "a strip on glass", [on_glass(picture, glass) for picture in own[: SPOILT // 2]]
    yield "a strip on tinted glass", [on_glass(picture, tinted) for picture in own[: SPOILT // 2]]
    yield "a quarter of the magnification", [mosaic(own, rng) for _ in range(SPOILT)]
    yield "a drawn pen mark", [with_pen(picture, rng) for picture in own[:SPOILT]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("others", nargs="*")
    parser.add_argument("--own", required=True)
    parser.add_argument("--glass", type=Path, required=True)
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_intermixed_args()
    classifier = Classifier(Run.open(options.run))
    policies = classifier.policy, replace(classifier.policy, screen=Screen(classifier.policy.screen.quality, 0))
    print("| Images | Count | Answered | Without the two limits |\n|---|---|---|---|")
    for name, pictures in kinds(options):
        batch = [classifier.prepare(picture) for picture in pictures]
        logits = classifier.logits(batch)
        answered = []
        for policy in policies:
            classifier.policy = policy
            answered.append(classifier.decide(batch, logits).answered.sum())
        print(f"| {name} | {len(batch)} | {answered[0]} | {answered[1]} |", flush=True)


if __name__ == "__main__":
    tune_process()
    main()
