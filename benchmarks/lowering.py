"""Lists the kernels that each workload calls on an H100, with their shapes. It needs JAX 0.11.2, and no GPU.

    python benchmarks/lowering.py [--baseline=CHECKOUT] [WORKLOAD ...]

Each workload is lowered for that card and never run. With `--baseline`, the lists are compared with those of another
checkout of this project, and the exit status is 1 if they differ.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

ROOT = Path(__file__).parent.parent
CARD = "NVIDIA H100 80GB HBM3"
HEAVY = ("stablehlo.custom_call", "stablehlo.convolution", "stablehlo.dot_general", "stablehlo.reduce_window")


def count_kernels(module: Any) -> Counter[str]:
    """Follows calls between the module's functions, so that a kernel counts as often as it runs."""
    functions = {function.name.value: function for function in module.body if function.operation.name == "func.func"}

    def inside(operation: Any) -> Counter[str]:
        counts = Counter[str]()
        if operation.name == "func.call":
            return inside(functions[operation.attributes["callee"].value].operation)
        if operation.name in HEAVY:
            counts[describe(operation)] += 1
        for child in (child for region in operation.regions for block in region for child in block):
            counts += inside(child.operation)
        return counts

    return inside(functions["main"].operation)


def describe(operation: Any) -> str:
    name = operation.name.removeprefix("stablehlo.")
    if name == "custom_call":
        name = operation.attributes["call_target_name"].value
        kernel = re.search(r"(convolve|kernel_gradient)\dx\d_\d+_\d+(_[a-z]+)*", str(operation))
        name += f" {kernel[0]}" if kernel else ""
    operands = ", ".join(str(value.type) for value in operation.operands)
    results = ", ".join(str(value.type) for value in operation.results)
    return f"{name}({operands}) -> {results}"


def lower_workload(name: str, folds: list[int]) -> Counter[str]:
    """Runs a workload's step once, with every outermost `jit` lowered for the card and answered with zeros."""
    import jax
    import numpy as np
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    counts, real_jit, is_timed = Counter[str](), jax.jit, [False]
    card = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(CARD, 132, "cuda"))

    def lowering_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        if "out_shardings" not in options:
            return real_jit(function, **options)
        del options["out_shardings"]

        def call(*arguments: Any, **keywords: Any) -> Any:
            arguments = jax.tree.map(lambda x: unplaced(x) if isinstance(x, jax.Array) else x, arguments)
            with jax.sharding.use_abstract_mesh(card):
                lowered = (
                    real_jit(function, **options).trace(*arguments, **keywords).lower(lowering_platforms=("cuda",))
                )
            if is_timed[0]:
                counts.update(count_kernels(lowered.compiler_ir()))
            return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), lowered.out_info)

        return call

    def unplaced(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    def once(step: Callable[[], object], items: int) -> None:
        is_timed[0] = True
        step()

    device = SimpleNamespace(compute_capability="9.0", memory_stats=lambda: {"bytes_limit": 60 * 2**30})
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(jax, "jit", lowering_jit))
        stack.enter_context(mock.patch.object(jax, "local_devices", lambda: [device]))
        stack.enter_context(mock.patch.object(jax, "default_backend", lambda: "gpu"))
        stack.enter_context(mock.patch.object(cudnn, "check_cudnn_version", lambda: 91500))
        stack.enter_context(mock.patch.object(cudnn, "check_compute_capability", lambda capability: True))
        stack.enter_context(mock.patch("mcua_jax.devices.describe", lambda: f"1 x {CARD}"))
        import workloads

        workloads.timed = once
        workloads.WORKLOADS[name]("auto", *folds)
    return counts


def kernels_of(checkout: Path, workload: str) -> Counter[str]:
    """In a process of its own, which imports that checkout's package and workloads."""
    path = os.pathsep.join([str(checkout), str(checkout / "benchmarks")])
    command = [sys.executable, "-P", __file__, "--lower", workload]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.PIPE, check=True)
    return Counter(json.loads(done.stdout))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="as in run.py; NAME:1 trains one fold alone")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--lower", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.lower:
        name, *folds = options.lower.split(":")
        print(json.dumps(lower_workload(name, [int(count) for count in folds])))
        return 0
    from run import WORKLOADS

    differs = False
    for workload in options.workloads or WORKLOADS:
        ours = kernels_of(ROOT, workload)
        theirs = kernels_of(options.baseline, workload) if options.baseline else Counter()
        fused = sum(count for kernel, count in ours.items() if kernel.startswith(("mosaic", "__cudnn")))
        print(f"{workload}: {ours.total()} calls, {fused} of them fused", "(the same)" * (ours == theirs), flush=True)
        for sign, kernels in (("+", ours - theirs), ("-", theirs - ours)):
            for kernel, count in kernels.items():
                print(f"  {sign}{count} {kernel}")
        differs |= ours != theirs
    return int(differs and options.baseline is not None)


if __name__ == "__main__":
    sys.exit(main())
