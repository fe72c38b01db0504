"""MCUa as published: 3 branches, 18 members, 50 dropout passes. It needs an accelerator.

mcua train --config=mcua --data=bach --config.split=image
"""

from dataclasses import replace

from mcua_jax.config import Branch, Config, Context, Finetune, Gate, Member

SCALE_1 = {
    "P2S1": ((0, 1), (0, 3), (3, 4), (1, 4), (1, 2), (2, 5), (4, 5)),
    "P3S1": ((1, 0, 3), (1, 2, 5), (4, 5, 2), (0, 3, 4), (0, 1, 4), (5, 4, 1)),
    "P4S1": ((0, 1, 3, 4), (1, 2, 4, 5), (0, 1, 2, 4), (3, 4, 5, 1)),
    "P4S2": ((3, 0, 1, 2), (2, 5, 4, 3), (0, 1, 4, 5), (3, 4, 1, 2)),
    "P5S1": ((0, 1, 2, 3, 4), (0, 1, 3, 4, 5), (1, 2, 5, 4, 3), (0, 1, 2, 5, 4)),
    "P6S1": ((0, 1, 2, 5, 4, 3),),
}  # fmt: skip
SCALE_2 = {
    "P2S1": ((0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 6), (6, 7), (7, 8)),
    "P3S1": ((0, 1, 2), (2, 3, 4), (4, 5, 6), (6, 7, 8)),
    "P4S2": ((0, 1, 2, 3), (2, 3, 4, 5), (1, 2, 3, 4), (3, 4, 5, 6), (4, 5, 6, 7), (5, 6, 7, 8)),
    "P5S1": ((0, 1, 2, 3, 4), (2, 3, 4, 5, 6), (4, 5, 6, 7, 8)),
    "P6S1": ((0, 1, 2, 3, 4, 5), (3, 4, 5, 6, 7, 8)),
    "P8S1": ((0, 1, 2, 3, 4, 5, 6, 7, 8),),
}  # fmt: skip


def get_config() -> Config:
    densenet = Branch(
        name="densenet161_scale1",
        architecture="densenet161",
        weights="timm/densenet161.tv_in1k",
        members=tuple(Member(*item) for item in SCALE_1.items()),
        size=(448, 336),
        keep_aspect=False,
        train_stride=28,
        vote_stride=56,
        context_stride=112,
        raw_pixels_for=("timm/densenet161.tv_in1k", "timm/resnet152.tv_in1k", "random"),
    )
    small = replace(
        densenet,
        name="densenet161_scale2",
        members=tuple(Member(*item) for item in SCALE_2.items()),
        size=(296, 224),
        train_stride=9,
        vote_stride=18,
        context_stride=9,
    )
    resnet = replace(densenet, name="resnet152_scale1", architecture="resnet152", weights="timm/resnet152.tv_in1k")
    return Config(
        name="mcua",
        branches=(densenet, small, resnet),
        finetune=Finetune(epochs=5, batch_size=32, learning_rate=1e-4, frozen_norm="batch"),
        context=Context(network="planes", epochs=10, batch_size=8, learning_rate=1e-4, dropout=0.7),
        gate=Gate(samplers=("mc_dropout",), samples=50, score="std", combiner="hard_gate"),
        augmentation="colour",
        balance_classes=False,
        final_model=True,
    )
