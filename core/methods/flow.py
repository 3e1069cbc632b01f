"""Flow matching (Liu et al. 2023): learn the velocity of straight lines from images to noise, and follow it back."""

from torch import Tensor

from milepost.core.errors import require_whole
from milepost.core.methods.edm import EDM, EDMConfig
from milepost.core.networks.sampling import euler_sample, flow_sigma, flow_time
from milepost.core.training.config import Float, NonNegativeFloat, PositiveFloat, SamplerSteps


class FlowConfig(EDMConfig):
    """logit t is ln σ, so the log-normal noise levels are logit-normal times."""

    log_sigma_mean: Float = 0.0
    log_sigma_std: NonNegativeFloat = 1.0
    sample_steps: SamplerSteps = 8
    sample_shift: PositiveFloat = 1.0  # Above 1 moves the sampler's steps towards the noise, below 1 towards the image.


class FlowMatching(EDM):
    """On z = (1 − t)·x + t·ε a denoiser has the velocity v = (z − D(z / (1 − t), σ)) / t, with σ = t / (1 − t).

    So this is diffusion under another weighting and sampler, and its `net` can be any student's teacher.
    """

    Config = FlowConfig
    config: FlowConfig
    solver = staticmethod(euler_sample)

    def denoising_loss(self, denoised: Tensor, clean: Tensor, sigma: Tensor) -> Tensor:
        """The mean of (v − (ε − x))², which is (D − x)² / t²."""
        return ((denoised - clean) / flow_time(sigma)).square().mean()

    def ladder(self, steps: int) -> list[float]:
        """Even steps in t, from the top of the range to 0, with each σ multiplied by the shift."""
        require_whole("a sampler's steps", steps, least=1)
        bottom, top = self.sigma_range
        shift = self.config.sample_shift
        start = flow_time(top / shift)
        return [top, *(max(shift * flow_sigma(start * (1 - index / steps)), bottom) for index in range(1, steps))]
