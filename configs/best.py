"""Our recommended recipe: `laptop` with every block fine-tuned, more views, and all eight turns and mirrors
at test time. The default on an accelerator; see docs/results.md.

mcua train --config=best --data=FOLDER
"""

from dataclasses import replace

from mcua_jax import load_config
from mcua_jax.config import Config, Finetune


def get_config() -> Config:
    laptop = load_config("laptop")
    finetune = Finetune(
        steps=1000,
        learning_rate=2e-5,
        head_rate_factor=20,
        schedule="cosine",
        weight_decay=0.05,
        label_smoothing=0.1,
        clip_norm=1,
    )
    return replace(
        laptop,
        name="best",
        branches=(replace(laptop.branches[0], trained_blocks="all"),),
        finetune=finetune,
        context=replace(laptop.context, clean_views=2, augmented_views=6),
        test_views=8,
    )
