"""The ways to multiply N matrices by one vector. All but BLAS's run the model's own kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from simdrt.kernels.buffers import Activations, Span
from simdrt.kernels.launch import Launch, Tuning
from simdrt.kernels.projection import Product, projection_steps
from simdrt.runtime.plan import Step

# Each rung differs from the one before it in one thing.
RUNGS = SEPARATE, ONE_LAUNCH, TEAM, PREPARED_ONCE, ACCUMULATORS = (
    "separate launches",
    "one launch",
    "persistent team",
    "input prepared once",
    "N accumulators",
)
ON_PRANGE = SEPARATE, ONE_LAUNCH
# Fusion alone: both are on the team with N sums in a tile, from one matrix or from N.
TEAM_SEPARATE, TEAM_FUSED = "N sums, separate", "N sums, fused"
BLAS = BLAS_SEPARATE, BLAS_STACKED = "BLAS, separate", "BLAS, stacked"
READ = "plain read"
EMPTY_LAUNCH, EMPTY_STEP = "an empty launch", "an empty team step"
# What predictions are made from, beside those three. No gain is measured from these.
NO_WEIGHTS = "a step with no weights"
WITH_ONE_SUM, WITH_N_SUMS = "one matrix, one sum", "one matrix, N sums"
PROBES = EMPTY_LAUNCH, EMPTY_STEP, NO_WEIGHTS, WITH_ONE_SUM, WITH_N_SUMS
N_EXPLAINED = 3  # matrices, as Q, K and V are
LAYER_NAMES = {"omp": "OpenMP", "tbb": "TBB", "workqueue": "workqueue"}

# A variant, and the one that its gain is measured from.
BASELINES = dict(zip(RUNGS[1:], RUNGS, strict=False)) | {
    TEAM_FUSED: TEAM_SEPARATE,
    BLAS_STACKED: BLAS_SEPARATE,
}


def steps_of_each(
    launch: Launch, x: Activations, products: Sequence[Product]
) -> dict[str, list[Step]]:
    def fused(chosen: Sequence[Product], n_accumulators: int) -> Step:
        tuned, span = Tuning(streams=n_accumulators, prefetch_bytes=0), Span(start=0, stop=1)
        (step,) = projection_steps(replace(launch, tuned=tuned), "", x, None, chosen, span)
        # Even a tiny matrix is shared by all the threads, or a rung would change their number too.
        tasks = [
            replace(task, n_chunks=max(task.n_chunks, launch.n_threads)) for task in step.tasks
        ]
        return replace(step, tasks=tasks)

    # Likewise, a tiny matrix has fewer sums sooner than leave a thread without a panel.
    n_own_sums = max(1, min(len(products), len(products[0].matrix.panels) // launch.n_threads))
    separate = [fused([product], n_accumulators=1) for product in products]
    tasks = [task for step in separate for task in step.tasks]
    together = Step("", tasks, setup=[task for step in separate for task in step.setup])
    return {
        SEPARATE: separate,
        ONE_LAUNCH: [together],
        TEAM: [together],
        PREPARED_ONCE: [Step("", tasks, setup=separate[0].setup)],  # they share its buffer
        ACCUMULATORS: [fused(products, n_accumulators=len(products))],
        TEAM_SEPARATE: [fused([product], n_own_sums) for product in products],
        TEAM_FUSED: [fused(products, len(products))],
    }


def probes(launch: Launch, x: Activations, products: Sequence[Product]) -> dict[str, list[Step]]:
    """The first matrix alone; and a step that prepares x and starts the kernel, and reads none."""
    steps, empty = steps_of_each(launch, x, products), steps_of_each(launch, x, products)
    step = empty[TEAM_SEPARATE][0]
    args: Any = step.tasks[0].args
    args.n_blocks, args.n_bundles = 0, min(args.n_bundles, launch.n_threads)
    return {
        WITH_ONE_SUM: steps[SEPARATE][:1],
        WITH_N_SUMS: steps[TEAM_SEPARATE][:1],
        NO_WEIGHTS: [replace(step, tasks=[replace(step.tasks[0], n_chunks=launch.n_threads)])],
    }
