"""Whether costs grow faster than the job: each is measured at a usual size, and at ten times that or more."""

from collections.abc import Mapping

from benchmarks.measure import Row, listed

SLACK = 1.5


def flat(work: str, costs: Mapping[str, float], unit: str = "ms", scale: float = 1e3) -> Row:
    """For a cost that must not depend on the size. `costs` names the usual size first, and then the large one."""
    usual, large = costs.values()
    ratio = large / usual
    return Row(work, f"{ratio:.2f}× the cost", f"flat (within {SLACK}×)", ratio <= SLACK, listed(costs, unit, scale))


def linear(work: str, costs: Mapping[str, float], growth: float = 10, unit: str = "ms", scale: float = 1e3) -> Row:
    """For a cost that may grow as the job does, which is `growth` times as large."""
    usual, large = costs.values()
    ratio = large / usual
    result = f"{ratio:.1f}× the cost for {growth:g}× the size"
    return Row(work, result, f"linear (within {SLACK}×)", ratio <= SLACK * growth, listed(costs, unit, scale))
