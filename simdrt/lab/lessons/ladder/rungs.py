"""The ways to multiply N matrices by one vector. All but BLAS's run the model's own kernel."""

from collections.abc import Sequence
from dataclasses import replace

from simdrt.kernels.buffers import Activations, Span
from simdrt.kernels.launch import Launch, Tuning
from simdrt.kernels.projection import Product, projection_steps
from simdrt.lab.lessons.ladder.noop import noop_task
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
PREPARING = "one thread prepares x"
WITH_ONE_SUM, WITH_N_SUMS = "one thread, one sum", "one thread, N sums"
PROBES = EMPTY_LAUNCH, EMPTY_STEP, PREPARING, WITH_ONE_SUM, WITH_N_SUMS
N_EXPLAINED = 3  # matrices, as Q, K and V are
LAYER_NAMES = {"omp": "OpenMP", "tbb": "TBB", "workqueue": "workqueue"}

# A variant, and the one that its gain is measured from.
BASELINES = dict(zip(RUNGS[1:], RUNGS, strict=False)) | {
    TEAM_FUSED: TEAM_SEPARATE,
    BLAS_STACKED: BLAS_SEPARATE,
}


def _step(launch: Launch, x: Activations, products: Sequence[Product], n_sums: int) -> Step:
    tuned, span = Tuning(streams=n_sums, prefetch_bytes=0), Span(start=0, stop=1)
    (step,) = projection_steps(replace(launch, tuned=tuned), "", x, None, products, span)
    # Even a tiny matrix is shared by all the threads, or a rung would change their number too.
    tasks = [replace(task, n_chunks=max(task.n_chunks, launch.n_threads)) for task in step.tasks]
    return replace(step, tasks=tasks)


def steps_of_each(
    launch: Launch, x: Activations, products: Sequence[Product]
) -> dict[str, list[Step]]:
    # A tiny matrix has fewer sums sooner than leave a thread without a panel.
    n_own_sums = max(1, min(len(products), len(products[0].matrix.panels) // launch.n_threads))
    separate = [_step(launch, x, [product], n_sums=1) for product in products]
    tasks = [task for step in separate for task in step.tasks]
    together = Step("", tasks, setup=[task for step in separate for task in step.setup])
    return {
        SEPARATE: separate,
        ONE_LAUNCH: [together],
        TEAM: [together],
        PREPARED_ONCE: [Step("", tasks, setup=separate[0].setup)],  # they share its buffer
        ACCUMULATORS: [_step(launch, x, products, n_sums=len(products))],
        TEAM_SEPARATE: [_step(launch, x, [product], n_own_sums) for product in products],
        TEAM_FUSED: [_step(launch, x, products, len(products))],
    }


def probes(launch: Launch, x: Activations, products: Sequence[Product]) -> dict[str, list[Step]]:
    """For one thread, so that no launch is in their times: x prepared, and the first matrix."""
    alone, counts = replace(launch, n_threads=1), {WITH_ONE_SUM: 1, WITH_N_SUMS: len(products)}
    steps = {name: _step(alone, x, products[:1], n_sums) for name, n_sums in counts.items()}
    steps[PREPARING] = replace(steps[WITH_ONE_SUM], tasks=[noop_task(1, waits=False)])
    return {name: [step] for name, step in steps.items()}
