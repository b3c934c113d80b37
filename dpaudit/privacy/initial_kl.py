"""How the initialisation sets the privacy loss of unclipped noisy gradient descent (Ye et al. 2023).

These are bounds on KL divergence, for a linearised ReLU network. That is weaker than differential privacy.
"""

import math
from dataclasses import dataclass

SCHEMES = ("lecun", "he", "ntk", "xavier")


@dataclass(frozen=True)
class Langevin:
    """Full-batch descent on a fully connected network, adding N(0, 2 × lr × σ²) to each weight at each step."""

    width: int
    depth: int
    lr: float
    steps: int
    sigma: float

    @property
    def time(self) -> float:
        """How long the diffusion that it follows runs."""
        return self.lr * self.steps


def layer_variance(scheme: str, fan_in: int, fan_out: int, is_last: bool) -> float:
    """The variance that a scheme draws a layer's weights with."""
    variances = {
        "lecun": 1 / fan_in,
        "he": 2 / fan_in,
        "ntk": (1 if is_last else 2) / fan_out,
        "xavier": 2 / (fan_in + fan_out),
    }
    return variances[scheme]


def gradient_scale(scheme: str, inputs: int, width: int, outputs: int, depth: int) -> float:
    """The expected squared norm of the outputs' gradient at the start, for an input with ‖x‖² = `inputs`."""
    sizes = [inputs, *[width] * (depth - 1), outputs]
    variances = [layer_variance(scheme, sizes[i], sizes[i + 1], i == depth - 1) for i in range(depth)]
    hidden = math.prod(variance * width / 2 for variance in variances[:-1])
    return inputs * outputs * hidden * sum(variances[-1] / variance for variance in variances)


def kl_bound(scale: float, time: float, records: int, sigma: float) -> float:
    """For Langevin diffusion dθ = -∇L dt + √2 σ dW, run for `time`."""
    return 2 * scale * time / (records * sigma) ** 2
