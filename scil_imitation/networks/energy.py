"""An energy-based head for continuous actions: InfoNCE training and derivative-free inference.

With several dimensions, uniform negatives are too easy to distinguish from the demonstrated action.
Candidates therefore come from a mixture of a learnt Gaussian and a uniform distribution, and the
network learns a correction to that proposal:

    -energy(a) = log proposal(a) + correction(a)

The InfoNCE logit, `-energy - log proposal`, is then the correction alone.
"""

import math

import numpy as np
import torch as th
from torch import nn

from scil_imitation.networks.heads import GaussianHead, make_output_layer
from scil_imitation.space_utils.action_layout import ActionLayout

_HIDDEN_SIZE = 128
# The mixture weight of the proposal's uniform component.
_UNIFORM_FRACTION = 0.25
# The uniform component extends this fraction of the demonstrated range beyond each end.
_UNIFORM_MARGIN = 0.05
# The noise of each refinement iteration, in standard deviations of the Gaussian component.
_REFINEMENT_NOISE_SCALES = (0.33, 0.165, 0.0825)


class EnergyHead(nn.Module):
    """Maps (N, n_features) features to an `EnergyDistribution` over the continuous dimensions.

    Args:
        n_features: The size of the input.
        layout: The columns of the action space.
        n_candidates: The number of candidates for sampling, and for each iteration of `mode`.
        n_negatives: The number of InfoNCE negatives for each demonstrated action.
    """

    def __init__(
        self, n_features: int, layout: ActionLayout, n_candidates: int, n_negatives: int
    ) -> None:
        super().__init__()
        self.n_candidates = n_candidates
        self.n_negatives = n_negatives
        # The proposal's Gaussian component. Its name is a `state_dict` key of saved policies.
        self.guess = GaussianHead(n_features, layout, log_std_init=0)
        self.from_features = nn.Linear(n_features, _HIDDEN_SIZE)
        self.from_action = nn.Linear(2 * len(layout.continuous_columns), _HIDDEN_SIZE, bias=False)
        self.correction = nn.Sequential(
            nn.ReLU(inplace=True),
            nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
            nn.ReLU(inplace=True),
            make_output_layer(_HIDDEN_SIZE, 1),
        )

    def forward(self, latent: th.Tensor) -> "EnergyDistribution":
        return EnergyDistribution(self, latent)


class EnergyDistribution:
    """An `ActionDistribution` that scores any number of candidates against the same features.

    Candidates have the shape (N, K, D): observations, candidates and continuous dimensions.

    Args:
        head: The layers of the proposal and of the correction.
        latent: The features, of shape (N, n_features).
    """

    def __init__(self, head: EnergyHead, latent: th.Tensor) -> None:
        self._head = head
        self._context = head.from_features(latent)[:, None]
        self._gaussian = head.guess(latent)
        self._mean = self._gaussian.distribution.loc.detach()[:, None]
        self._std = self._gaussian.distribution.scale.detach()[:, None]
        statistics = head.guess.statistics
        self._statistics = statistics
        self._uniform_center = (statistics.low + statistics.high) / 2
        action_range = (statistics.high - statistics.low).maximum(statistics.spread)
        self._uniform_half_width = action_range * (0.5 + _UNIFORM_MARGIN)

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        """Return the Gaussian log-density of (N, D) actions minus their InfoNCE loss, as (N,)."""
        actions = actions.reshape(len(actions), -1)
        negatives = self._sample_candidates(self._head.n_negatives)
        candidates = th.cat([actions[:, None], negatives], dim=1)
        log_density = self._gaussian.log_prob(actions)
        return log_density + self._compute_corrections(candidates).log_softmax(1)[:, 0]

    def entropy(self) -> None:
        """Return None, as the entropy has no closed form."""
        return None

    def sample(self) -> th.Tensor:
        """Return (N, D) actions, by importance resampling of candidates from the proposal."""
        candidates = self._sample_candidates(self._head.n_candidates)
        indices = th.multinomial(self._compute_corrections(candidates).softmax(dim=1), 1)
        return candidates.take_along_dim(indices[..., None], dim=1)[:, 0]

    def mode(self) -> th.Tensor:
        """Return the (N, D) actions of lowest energy that an iterative random search finds.

        The search uses the same noise for every observation and call, so it is deterministic.
        """
        rng = np.random.default_rng(0)
        shape = (1, self._head.n_candidates, self._mean.shape[2])
        normal_noise = self._mean.new_tensor(rng.normal(size=shape))
        uniform_noise = self._mean.new_tensor(rng.random(shape))
        candidates = self._transform_noise(normal_noise, uniform_noise)
        best = self._select_lowest_energy(th.cat([self._mean, candidates], dim=1))
        for scale in _REFINEMENT_NOISE_SCALES:
            noise = scale * self._std * self._mean.new_tensor(rng.normal(size=shape))
            best = self._select_lowest_energy(th.cat([best, best + noise], dim=1))
        return best[:, 0]

    def get_actions(self, deterministic: bool = False) -> th.Tensor:
        """Return the mode if `deterministic`, and otherwise a sample."""
        return self.mode() if deterministic else self.sample()

    @property
    def candidate_shape(self) -> tuple[int, int]:
        """The (K, D) shape of the candidates from which one action is sampled."""
        return self._head.n_candidates, self._mean.shape[2]

    def propose_candidates(
        self, temperature: float, normal_noise: th.Tensor, uniform_noise: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        """Return (N, K, D) candidates, and the (N, K) logits that resample them at a temperature.

        Args:
            temperature: A positive number, by which the energy is divided.
            normal_noise: N(0, 1) values, of shape (N, K, D).
            uniform_noise: U[0, 1) values, of the same shape.
        """
        candidates = self._transform_noise(normal_noise, uniform_noise)
        proposal_log_prob = self._compute_proposal_log_prob(candidates)
        energies = -(proposal_log_prob + self._compute_corrections(candidates))
        return candidates, -energies / temperature - proposal_log_prob

    def _sample_candidates(self, count: int) -> th.Tensor:
        template = self._mean.expand(-1, count, -1)
        return self._transform_noise(th.randn_like(template), th.rand_like(template))

    def _transform_noise(self, normal_noise: th.Tensor, uniform_noise: th.Tensor) -> th.Tensor:
        """Map N(0, 1) and U(0, 1) noise of shape (N or 1, K, D) to samples of the proposal."""
        count = normal_noise.shape[1]
        indices = th.arange(count, device=normal_noise.device)[:, None]
        is_uniform = indices < int(_UNIFORM_FRACTION * count)
        uniform_samples = self._uniform_center + self._uniform_half_width * (2 * uniform_noise - 1)
        return th.where(is_uniform, uniform_samples, self._mean + self._std * normal_noise)

    def _compute_corrections(self, candidates: th.Tensor) -> th.Tensor:
        """Return the (N, K) InfoNCE logits."""
        standardized = (candidates - self._statistics.mean) / self._statistics.spread
        residuals = ((candidates - self._mean) / self._std).asinh()
        hidden = self._context + self._head.from_action(th.cat([standardized, residuals], dim=2))
        return self._head.correction(hidden)[..., 0]

    def _compute_proposal_log_prob(self, candidates: th.Tensor) -> th.Tensor:
        """Return the (N, K) log-densities of the mixture."""
        normal = th.distributions.Normal(self._mean, self._std)
        gaussian_term = math.log(1 - _UNIFORM_FRACTION) + normal.log_prob(candidates).sum(dim=2)
        distances = (candidates - self._uniform_center).abs()
        is_in_support = (distances <= self._uniform_half_width).all(dim=2)
        log_volume = (2 * self._uniform_half_width).log().sum()
        # The logarithm of the indicator is -inf outside the support.
        uniform_term = math.log(_UNIFORM_FRACTION) - log_volume + is_in_support.float().log()
        return th.logaddexp(gaussian_term, uniform_term)

    def _select_lowest_energy(self, candidates: th.Tensor) -> th.Tensor:
        """Return the best candidate of each observation, with shape (N, 1, D)."""
        scores = self._compute_proposal_log_prob(candidates) + self._compute_corrections(candidates)
        indices = scores.argmax(dim=1)
        return candidates.gather(1, indices[:, None, None].expand(-1, 1, candidates.shape[2]))
