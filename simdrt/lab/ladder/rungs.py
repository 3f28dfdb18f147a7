"""The ways to multiply N matrices by one vector. All but BLAS's run the model's own kernel."""

from collections.abc import Sequence
from dataclasses import replace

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
# As a model runs: on the team, and with several panels in a tile even for one matrix.
TUNED_SEPARATE, TUNED_FUSED = "simdrt, separate", "simdrt, fused"
BLAS_SEPARATE, BLAS_STACKED, READ = "BLAS, separate", "BLAS, stacked", "plain read"
EMPTY_LAUNCH, EMPTY_STEP = "an empty launch", "an empty team step"


def steps_of_each(
    launch: Launch, x: Activations, products: Sequence[Product]
) -> dict[str, list[Step]]:
    def fused(chosen: Sequence[Product], n_accumulators: int | None) -> Step:
        tuned = Tuning(streams=n_accumulators, prefetch_bytes=0 if n_accumulators else None)
        span = Span(start=0, stop=1)
        return projection_steps(replace(launch, tuned=tuned), "", x, None, chosen, span)[0]

    separate = [fused([product], n_accumulators=1) for product in products]
    tasks = [task for step in separate for task in step.tasks]
    together = Step("", tasks, setup=[task for step in separate for task in step.setup])
    return {
        SEPARATE: separate,
        ONE_LAUNCH: [together],
        TEAM: [together],
        PREPARED_ONCE: [Step("", tasks, setup=separate[0].setup)],  # they share its buffer
        ACCUMULATORS: [fused(products, n_accumulators=len(products))],
        TUNED_SEPARATE: [fused([product], None) for product in products],
        TUNED_FUSED: [fused(products, None)],
    }
