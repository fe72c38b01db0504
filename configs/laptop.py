"""The method on a frozen DINOv2-small with compact context networks. The default on a CPU; see docs/results.md.

mcua train --config=laptop --data=FOLDER
"""

from mcua_jax.config import Branch, Config, Context, Finetune, Gate, Member


def get_config() -> Config:
    branch = Branch(
        name="dinov2",
        architecture="vit",
        weights="facebook/dinov2-small",
        members=tuple(map(Member, ("singles", "pairs", "lines", "corners", "squares", "whole"))),
        trained_blocks=0,
        # Middle blocks describe texture, which the last ones have traded for everyday objects.
        pooled_depths=(0.5, 0.66, 0.83, 1),
    )
    context = Context(
        steps=200,
        batch_size=32,
        learning_rate=1e-3,
        schedule="cosine",
        weight_decay=0.05,
        label_smoothing=0.1,
        dropout=0.5,
        clean_views=1,
        augmented_views=2,
    )
    return Config(
        name="laptop",
        branches=(branch,),
        finetune=Finetune(probe="ridge", probe_penalty=0.3),
        context=context,
        gate=Gate(score="top_probability", combiner="hard_gate"),
    )
