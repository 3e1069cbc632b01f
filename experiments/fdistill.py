"""f-distill (Xu et al. 2025): DMD2 under the Jensen–Shannon divergence, or another."""

from milepost.core.methods.fdistill import FDistill
from milepost.experiments import dmd2
from milepost.experiments.generative import GenerativeExperiment

ex = GenerativeExperiment("fdistill", FDistill)

# With DMD2's own settings, a comparison of the two shows what the divergence does.
ex.named_configs.update({name: dmd2.ex.named_configs[name] for name in ("cfg", "tiny", "fashion")})


@ex.automain
def main() -> float | None:
    return ex.train_generator()
