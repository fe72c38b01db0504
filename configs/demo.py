"""The whole method on generated pictures, with a tiny network and no download.

mcua train
"""

from mcua_jax.config import Branch, Config, Context, Finetune, Gate, Member


def get_config() -> Config:
    branch = Branch(
        name="tiny",
        architecture="tiny_cnn",
        weights="random",
        members=tuple(map(Member, ("singles", "pairs", "corners", "whole"))),
        short_side=64,
        patch=32,
        train_stride=8,
        vote_stride=32,
        context_stride=32,
        trained_blocks="all",
    )
    return Config(
        name="demo",
        branches=(branch,),
        finetune=Finetune(steps=200, learning_rate=5e-3, schedule="cosine"),
        context=Context(
            steps=150, batch_size=32, learning_rate=3e-3, width=32, dropout=0.3, clean_views=2, augmented_views=0
        ),
        gate=Gate(samples=50, score="std", combiner="hard_gate"),
        augmentation="colour",
    )
