"""Checks of the parts that a user can plug in, made before their faults cost time or reach a result."""

import jax
import jax.numpy as jnp
import numpy as np

from mcua_jax.bayes.samplers import NEED_HEAD
from mcua_jax.config import Config
from mcua_jax.errors import UserError
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.context import Draws, Features, sample_logits
from mcua_jax.models.graph import Graph
from mcua_jax.models.head import TrunkAndHead
from mcua_jax.training.checkpoints import by_name
from mcua_jax.uncertainty.scores import NEED_SAMPLES

_IMAGES = 2


def check_network(config: Config, model: BranchModel) -> None:
    """Traces the branch's first context network, which must give a logit for each class and suit the gate."""
    name, gate = config.context.network, config.gate
    graph, spec = model.networks[0], model.feature_spec
    needing_head = [sampler for sampler in gate.samplers if sampler in NEED_HEAD]
    if needing_head and not isinstance(graph.module, TrunkAndHead):
        raise UserError(
            f"The sampler {needing_head[0]} works on a head, which the context network {name} does not have. "
            "Take it out of --config.gate.samplers."
        )

    def abstract(size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((_IMAGES, spec.patches, size), jnp.float32)

    sizes = Features(spec.features, spec.pixels if model.keeps_planes else None, spec.classes)  # type: ignore[arg-type]
    members = graph.module.member_count
    draws = Draws(dropout_keys=np.zeros((1, members, 2), np.uint32))
    trace = jax.make_jaxpr(sample_logits, static_argnums=0, return_shape=True)
    program, logits = trace(graph, graph.shapes, draws, jax.tree.map(abstract, sizes))
    if logits.shape != (_IMAGES, members, 1, spec.classes):
        raise UserError(
            f"The context network {name} must return logits [image, {spec.classes}]. "
            "Give its last layer spec.classes outputs, and pool over the patches."
        )
    is_random = "random_bits" in str(program)
    if gate.samplers[0] == "mc_dropout" and gate.score in NEED_SAMPLES and not is_random:
        raise UserError(
            f"The context network {name} has no dropout, so the score {gate.score} would be 0 for every image. "
            "Add dropout, or set --config.gate.score=entropy."
        )


def check_draws(sampler: str, draws: Draws, graph: Graph) -> None:
    """Draws must replace arrays that the network has, all with the same sample axis, and be finite."""
    if not isinstance(draws, Draws):
        raise UserError(f"The sampler {sampler} must return Draws(params=...), not a {type(draws).__name__}.")
    shapes = {name: leaf.shape for name, leaf in by_name(graph.shapes).items()}
    shapes["dropout_keys"] = graph.module.member_count, 2
    counts = set()
    for name, array in by_name(draws).items():
        if name not in shapes:
            raise UserError(f"The sampler {sampler} drew {name}, which the network lacks. Follow trained.params.")
        if np.shape(array)[1:] != shapes[name] or not np.ndim(array):
            wanted = ", ".join(map(str, ["sample", *shapes[name]]))
            raise UserError(f"The sampler {sampler} drew {name} with shape {np.shape(array)}. It must be [{wanted}].")
        if not np.isfinite(array).all():
            raise UserError(f"The sampler {sampler} drew values of {name} that are not finite. Mend it, or drop it.")
        counts.add(len(array))
    if len(counts) > 1 or 0 in counts:
        raise UserError(f"The sampler {sampler} drew {sorted(counts)} samples. Give every array the same, at least 1.")
