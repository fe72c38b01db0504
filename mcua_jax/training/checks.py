"""Checks of the parts that a user can plug in, made before their faults cost time or reach a result."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mcua_jax.bayes.samplers import NEED_HEAD
from mcua_jax.bayes.settings import configured
from mcua_jax.config import Config, Gate, Optimisation
from mcua_jax.errors import SamplerFailed, UserError
from mcua_jax.evaluation.rule import Rule
from mcua_jax.models.branch import BranchModel
from mcua_jax.models.context import CONTEXT_NETWORKS, Draws, Features, sample_logits
from mcua_jax.models.graph import Graph, Variables
from mcua_jax.models.head import TrunkAndHead
from mcua_jax.models.losses import LOSSES
from mcua_jax.training.checkpoints import by_name
from mcua_jax.training.optimiser import DEFAULT_OPTIMISER, OPTIMISERS, gradient_step, start_training
from mcua_jax.uncertainty.scores import NEED_SAMPLES, have_spread

_IMAGES = 2


def check_names(config: Config) -> None:
    """Fails on an unknown part or setting now, and not after training."""
    samplers = config.gate.samplers
    if len(set(samplers)) < len(samplers):
        raise UserError("gate.samplers names a sampler twice. Give each variant its own name, with a `method`.")
    if unused := sorted(config.samplers.keys() - samplers):
        raise UserError(f"--config.samplers.{unused[0]} has settings, but gate.samplers does not list it. Add it.")
    for name in samplers:
        configured(config, name)
    CONTEXT_NETWORKS[config.context.network]
    for stage in (config.finetune, config.context):
        _check_optimiser(stage)
        rows = jax.ShapeDtypeStruct((2, 4, 3), jnp.float32)
        if jax.eval_shape(LOSSES[stage.loss], rows, rows).shape != (2, 4):
            raise UserError(f"The loss {stage.loss} must give one value for each row of logits. Sum only the classes.")
    Rule.of(config.gate)


def _check_optimiser(stage: Optimisation) -> None:
    """Traces one step of a user's optimiser."""
    OPTIMISERS[stage.optimiser]
    if stage.optimiser == DEFAULT_OPTIMISER:
        return
    stage = replace(stage, steps=stage.steps or 10)
    variables = Variables({"head": {"kernel": np.ones((2, 2), np.float32)}}, {})
    try:
        step = partial(gradient_step, stage, loss_fn=lambda params: (params["head"]["kernel"].sum(), {}))
        jax.eval_shape(step, start_training(stage, variables), key=jax.random.key(0))
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"The optimiser {stage.optimiser} fails with {type(error).__name__}: {str(error).splitlines()[0]}\n"
            "It must be a function from (learning_rate, settings) to an Optax transformation."
        ) from error


def check_network(config: Config, model: BranchModel) -> None:
    """Traces the branch's first context network, which must give a logit for each class and suit the gate."""
    name, gate = config.context.network, config.gate
    graph, spec = model.networks[0], model.feature_spec
    needing_head = [sampler for sampler in gate.samplers if config.method_of(sampler) in NEED_HEAD]
    if needing_head and not isinstance(graph.module, TrunkAndHead):
        raise UserError(
            f"The sampler {needing_head[0]} works on a head, which the context network {name} does not have. "
            "Choose another sampler, such as sgld."
        )
    if config.reads_bags and not CONTEXT_NETWORKS[name].reads_bags:
        raise UserError(
            f"The context network {name} cannot read feature files. Set --config.context.network=attention."
        )

    def abstract(size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((_IMAGES, spec.patches, size), jnp.float32)

    sizes = Features(spec.features, spec.pixels if model.keeps_planes else None, spec.classes)  # type: ignore[arg-type]
    features = jax.tree.map(abstract, sizes)
    if config.reads_bags:
        windows = np.zeros((_IMAGES, spec.patches, 9), np.int32)
        features = features._replace(mask=np.ones((_IMAGES, spec.patches), bool), windows=windows)
    members = graph.module.member_count
    draws = Draws(dropout_keys=np.zeros((1, members, 2), np.uint32))
    trace = jax.make_jaxpr(sample_logits, static_argnums=0, return_shape=True)
    program, logits = trace(graph, graph.shapes, draws, features)
    if logits.shape != (_IMAGES, members, 1, spec.classes):
        raise UserError(
            f"The context network {name} must return logits [image, {spec.classes}]. "
            "Give its last layer spec.classes outputs, and pool over the patches."
        )
    is_random = "random_bits" in str(program)
    if config.method_of(gate.samplers[0]) == "mc_dropout" and gate.score in NEED_SAMPLES and not is_random:
        raise UserError(
            f"The context network {name} has no dropout, so the score {gate.score} would be 0 for every image. "
            "Add dropout, or set --config.gate.score=entropy."
        )


def check_draws(sampler: str, draws: Draws, graph: Graph) -> None:
    """Draws must replace arrays that the network has, all with the same sample axis, and be finite."""
    if not isinstance(draws, Draws):
        raise SamplerFailed(f"The sampler {sampler} must return Draws(params=...), not a {type(draws).__name__}.")
    shapes = {name: leaf.shape for name, leaf in by_name(graph.shapes).items()}
    shapes["dropout_keys"] = graph.module.member_count, 2
    counts = set()
    for name, array in by_name(draws).items():
        if name not in shapes:
            raise SamplerFailed(f"The sampler {sampler} drew {name}, which the network lacks. Follow trained.params.")
        if np.shape(array)[1:] != shapes[name] or not np.ndim(array):
            wanted = ", ".join(map(str, ["sample", *shapes[name]]))
            raise SamplerFailed(
                f"The sampler {sampler} drew {name} with shape {np.shape(array)}. It must be [{wanted}]."
            )
        if not jnp.issubdtype(np.asarray(array).dtype, jnp.number) or not np.isfinite(array).all():
            raise SamplerFailed(
                f"The sampler {sampler} drew values of {name} that are not finite. Mend it, or drop it."
            )
        counts.add(len(array))
    if len(counts) > 1 or 0 in counts:
        raise SamplerFailed(
            f"The sampler {sampler} drew {sorted(counts)} samples. Give every array the same, at least 1."
        )


def check_logits(sampler: str, logits: Float[np.ndarray, "*member sample class"], gate: Gate) -> None:
    """Finite draws can still overflow, and draws that are all alike would leave a score only rounding noise."""
    if not np.isfinite(logits).all():
        raise SamplerFailed(f"The draws of the sampler {sampler} give logits that are not finite. Mend it, or drop it.")
    if sampler == gate.samplers[0] and gate.score in NEED_SAMPLES and not have_spread(logits):
        raise SamplerFailed(
            f"The samples of {sampler} are all alike, so the score {gate.score} would be 0 for every image. "
            "Mend the sampler, or set --config.gate.score=entropy."
        )
