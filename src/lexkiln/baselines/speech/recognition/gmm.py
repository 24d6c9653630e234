"""A Gaussian mixture model (GMM) with diagonal covariances for each HMM state. Features must be standardized."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

_MIN_VARIANCE = 0.05
_MIN_FRAMES_PER_COMPONENT = 20
_EM_ITERATIONS = 2
_SPLIT_OFFSET_STDS = 0.2
_WEIGHT_EPSILON = 1e-30
_UNUSED_LOG_DENSITY = -1e30
# Lower bounds on the arguments of exp(), which keep float32 results out of the subnormal range.
_MIN_DENSITY_EXPONENT = -80
_MIN_RESPONSIBILITY_EXPONENT = -60


@dataclass(frozen=True)
class GaussianMixtures:
    """The mixtures of all states."""

    weights: np.ndarray  # [state_count, component_count]; 0 for an unused component
    means: np.ndarray  # [state_count, component_count, feature_count]
    variances: np.ndarray  # [state_count, component_count, feature_count]

    @classmethod
    def from_flat_start(cls, state_count: int, feature_count: int) -> Self:
        """Return one standard normal component for each state."""
        shape = (state_count, 1, feature_count)
        return cls(np.ones((state_count, 1)), np.zeros(shape), np.ones(shape))

    @cached_property
    def _coefficients(self) -> np.ndarray:
        """The coefficients of x², x and 1 in each weighted log density, so that one matmul evaluates all of them."""
        normalizers = (np.log(2 * np.pi * self.variances) + self.means**2 / self.variances).sum(2)
        constants = np.log(self.weights + _WEIGHT_EPSILON) - normalizers / 2
        constants = np.where(self.weights > 0, constants, _UNUSED_LOG_DENSITY)
        return np.dstack([-0.5 / self.variances, self.means / self.variances, constants]).astype(np.float32)

    def compute_log_densities(self, frames: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Return the log density of `frames`, [frame_count, feature_count], as [frame_count, len(states)]."""
        log_joint = self._coefficients[states] @ _compute_monomials(frames).T  # [states, components, frames]
        max_log_joint = log_joint.max(1)
        relative_densities = np.exp((log_joint - max_log_joint[:, None]).clip(_MIN_DENSITY_EXPONENT))
        return (max_log_joint + np.log(relative_densities.sum(1))).T.copy()

    def fit_em(self, frames_by_state: dict[int, np.ndarray]) -> GaussianMixtures:
        """Return the mixtures after expectation-maximization (EM) on the frames that are aligned to each state."""
        monomials_by_state = {state: _compute_monomials(frames) for state, frames in frames_by_state.items()}
        mixtures = self
        for _ in range(_EM_ITERATIONS):
            mixtures = mixtures._run_em_iteration(monomials_by_state)
        return mixtures

    def _run_em_iteration(self, monomials_by_state: dict[int, np.ndarray]) -> GaussianMixtures:
        weights = self.weights.copy()
        means = self.means.copy()
        variances = self.variances.copy()
        for state, monomials in monomials_by_state.items():
            log_joint = self._coefficients[state] @ monomials.T  # [components, frames]
            relative_densities = np.exp((log_joint - log_joint.max(0)).clip(_MIN_RESPONSIBILITY_EXPONENT))
            responsibilities = relative_densities / relative_densities.sum(0)
            statistics = responsibilities @ monomials  # For each component, the weighted sums of x², x and 1.
            occupancies = statistics[:, -1]
            # A component with less than one frame becomes unused, unless it is the state's largest.
            counts = np.where(occupancies >= min(1, occupancies.max()), occupancies, 0)
            second_moments, means[state] = np.split(statistics[:, :-1] / occupancies[:, None], 2, 1)
            weights[state] = counts / counts.sum()
            variances[state] = second_moments - means[state] ** 2
        return GaussianMixtures(weights, means, variances.clip(_MIN_VARIANCE))

    def split_components(self, component_count: int, frame_counts: np.ndarray) -> GaussianMixtures:
        """Return mixtures of up to `component_count` components, by splitting each state's heaviest ones in two.

        A component is split only if its fraction of the state's entry in `frame_counts` is enough for both halves.
        """
        old_count = self.weights.shape[1]
        weights, means, variances = (
            np.concatenate([array, array[:, : component_count - old_count]], 1)
            for array in (self.weights, self.means, self.variances)
        )
        weights[:, old_count:] = 0
        for state, state_weights in enumerate(weights):
            for unused, source in zip(np.flatnonzero(state_weights == 0), np.argsort(-state_weights), strict=False):
                if state_weights[source] * frame_counts[state] >= 2 * _MIN_FRAMES_PER_COMPONENT:
                    offset = _SPLIT_OFFSET_STDS * np.sqrt(variances[state, source])
                    state_weights[[unused, source]] = state_weights[source] / 2
                    variances[state, unused] = variances[state, source]
                    means[state, [unused, source]] = means[state, source] + [offset, -offset]
        return GaussianMixtures(weights, means, variances)


def _compute_monomials(frames: np.ndarray) -> np.ndarray:
    """Return x², x and 1 for each of `frames`, of shape [frame_count, 2 * feature_count + 1]."""
    return np.hstack([frames**2, frames, np.ones_like(frames[:, :1])])
