"""`laptop`'s three frozen branches and two fine-tuned transformers.

New images go through one final model, in three views.
The default on an accelerator; docs/results.md says what has been measured. To fine-tune a pathology model:

mcua train --config=best --data=FOLDER --config.branches.1.weights=owkin/phikon
"""

from dataclasses import replace

from mcua_jax import load_config
from mcua_jax.config import Config


def get_config() -> Config:
    laptop = load_config("laptop")
    small = replace(laptop.branches[0], name="small", trained_blocks="all")
    large = replace(small, name="large", weights="facebook/dinov2-base", trained_blocks=4, pool_roughness=False)
    finetune = replace(
        laptop.finetune,
        steps=800,
        learning_rate=3e-5,
        head_rate_factor=10,
        schedule="cosine",
        weight_decay=0.05,
        label_smoothing=0.1,
        clip_norm=1,
        refit_head=True,
    )
    context = replace(laptop.context, augmented_views=3)
    # Where fine-tuning fits a few patients too closely, the vote passes to the frozen branches.
    branches = small, large, *laptop.branches
    return replace(
        laptop, name="best", branches=branches, finetune=finetune, context=context, test_views=3, final_model=True
    )
