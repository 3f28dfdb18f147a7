"""A pass that needs only some tokens' logits, and so only some of the classifier's panels."""

from collections.abc import Callable

import numpy as np

from simdrt.codegen.structs import LANES
from simdrt.kernels.matmul import MatmulArgs
from simdrt.kernels.projection import in_streams
from simdrt.runtime.plan import Plan
from simdrt.runtime.team import Team

# Gives a bit for each token whose logit will be read, lowest first, or None for them all.
# It is called while the team runs the layers. The other logits are left as they were.
Shortlist = Callable[[], np.ndarray | None]

PANEL_BITS = np.dtype(f"u{LANES // 8}")
MAX_SHARE = 0.5  # of the panels; more would save little, and break up the streams from memory


def run_shortlisted(
    team: Team, plan: Plan, shortlist: Shortlist, steps_per_call: int | None = None
) -> None:
    place, classifier = next(
        (place, task.args)
        for place in reversed(range(len(plan.steps)))
        for task in plan.steps[place].tasks
        if isinstance(task.args, MatmulArgs)
    )
    if n_earlier := max(0, place - (steps_per_call or place)):
        team.run(plan[:n_earlier], steps_per_call)
    bits = team.run_beside(plan[n_earlier:place], shortlist)
    bundles = classifier.referents["panels"]
    wanted = np.flatnonzero(bits.view(PANEL_BITS)) if bits is not None else np.empty(0, int)
    try:
        if 0 < len(wanted) <= MAX_SHARE * bundles.size:
            # Each stream is a column. A panel knows its outputs' place, so each logit keeps its id.
            panels = bundles[wanted % len(bundles), wanted // len(bundles)]
            _aim(classifier, in_streams(panels[:, np.newaxis], bundles.shape[1]))
        team.run(plan[place:])
    finally:
        _aim(classifier, bundles)


def _aim(args: MatmulArgs, bundles: np.ndarray) -> None:
    args.panels, args.n_bundles = bundles, len(bundles)
