"""Three frozen backbones at three scales, weighted by how each does on your patients. The default on a CPU.

docs/results.md has its figures.

mcua train --config=laptop --data=FOLDER
"""

from dataclasses import replace

from mcua_jax.config import Branch, Config, Context, Finetune, Gate, Member


def get_config() -> Config:
    fine = Branch(
        name="dinov2",
        architecture="vit",
        weights="facebook/dinov2-small",
        # Few patterns, so that a branch with a larger grid does not outvote the others.
        members=tuple(map(Member, ("singles", "pairs", "whole"))),
        trained_blocks=0,
        # Middle blocks describe texture, which the last ones have traded for everyday objects.
        pooled_depths=(0.5, 0.66, 0.83, 1),
        pool_roughness=True,
        max_zoom=2,
    )
    # At half the side a patch has few tokens, which pays for a larger network.
    coarse = replace(
        fine,
        name="coarse",
        weights="facebook/dinov2-base",
        short_side=168,
        patch=168,
        max_zoom=0.5,
        pool_roughness=False,
    )
    convolutional = replace(
        fine,
        name="densenet",
        architecture="densenet121",
        weights="timm/densenet121.tv_in1k",
        short_side=224,
        pooled_depths=(0.25, 0.5, 0.75, 1),
        pool_roughness=False,
    )
    context = Context(
        network="vote",
        steps=200,
        batch_size=32,
        learning_rate=1e-3,
        schedule="cosine",
        weight_decay=0.05,
        label_smoothing=0.1,
        dropout=0.5,
        clean_views=1,
        augmented_views=1,
    )
    return Config(
        name="laptop",
        branches=(fine, coarse, convolutional),
        finetune=Finetune(probe="ridge", probe_penalty=(0.1, 0.3, 1, 3, 10, 30)),
        context=context,
        gate=Gate(score="top_probability", combiner="earned_mean"),
    )
