"""A comparison method: a linear SVM on the features of a frozen ResNet-50. It runs on a CPU.

mcua train --config=dcnn_svm --data=bach
"""

from mcua_jax.config import Branch, Config, Context, Finetune, Gate, Member


def get_config() -> Config:
    branch = Branch("resnet50", "resnet50", "timm/resnet50.tv_in1k", (Member("whole"),), trained_blocks=0)
    return Config(
        name="dcnn_svm",
        branches=(branch,),
        finetune=Finetune(probe="svm", probe_penalty=0.1),
        # An untrained compact member is the vote of its patches.
        context=Context(steps=0, clean_views=2, augmented_views=0),
        gate=Gate(samplers=("deterministic",), score="top_probability"),
    )
