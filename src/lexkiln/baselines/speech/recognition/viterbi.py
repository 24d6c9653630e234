"""Viterbi search through a graph of left-to-right chains of HMM states, which are connected at junctions."""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np


class HmmChain(NamedTuple):
    """The states of one pronunciation of a word, or of silence. Entering it subtracts `cost` from the log score."""

    word: str
    states: Sequence[int]
    start_junction: int
    end_junction: int
    cost: float = 0.0


class DecodingGraph:
    """A graph whose paths lead from junction 0 to the highest junction.

    A node is one position in one chain. Several nodes may have the same HMM state, and junctions emit no frames.
    """

    def __init__(self, chains: Sequence[HmmChain]) -> None:
        chain_lengths = np.array([len(chain.states) for chain in chains])
        self.chains = chains
        self.node_chain_indices = np.repeat(np.arange(len(chains)), chain_lengths)
        self.node_states = np.concatenate([chain.states for chain in chains])
        self.unique_states, self._emission_columns = np.unique(self.node_states, return_inverse=True)
        self._chain_offsets = np.append(0, chain_lengths.cumsum())
        self._chain_costs = np.array([chain.cost for chain in chains], float)
        self._start_junctions = np.array([chain.start_junction for chain in chains])
        self._end_junctions = np.array([chain.end_junction for chain in chains])

    def find_best_path(self, emissions: np.ndarray, self_loop_probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each frame's node, and whether a chain starts at that frame. Both are empty if no path fits.

        `emissions` has log densities of shape [frame_count, len(unique_states)]. `self_loop_probs` is indexed by state.
        """
        frame_count = len(emissions)
        node_count = len(self.node_states)
        junction_count = self._end_junctions.max() + 1
        node_loop_probs = self_loop_probs[self.node_states]
        node_scores = np.full(node_count, -np.inf)
        junction_scores = np.full((frame_count + 1, junction_count), -np.inf)
        junction_scores[0, 0] = 0
        was_entered = np.zeros((frame_count, node_count), bool)
        best_chains = np.zeros((frame_count, junction_count), np.int32)
        _run_forward_pass(
            emissions,
            self._emission_columns,
            np.log(node_loop_probs),
            np.log1p(-node_loop_probs),
            self._chain_offsets,
            self._start_junctions,
            self._end_junctions,
            self._chain_costs,
            node_scores,
            junction_scores,
            was_entered,
            best_chains,
        )
        path_length = frame_count if junction_scores[-1, -1] > -np.inf else 0
        path = np.zeros(path_length, np.int64)
        is_chain_start = np.zeros(path_length, bool)
        _run_backtrace(self._chain_offsets, self._start_junctions, was_entered, best_chains, path, is_chain_start)
        return path, is_chain_start


# The caller allocates the outputs of both kernels, because compiling NumPy's allocators takes longer than training.
@numba.njit
def _run_forward_pass(
    emissions: np.ndarray,
    emission_columns: np.ndarray,
    loop_log_probs: np.ndarray,
    exit_log_probs: np.ndarray,
    chain_offsets: np.ndarray,
    start_junctions: np.ndarray,
    end_junctions: np.ndarray,
    chain_costs: np.ndarray,
    node_scores: np.ndarray,
    junction_scores: np.ndarray,
    was_entered: np.ndarray,
    best_chains: np.ndarray,
) -> None:
    """Fill `junction_scores`, which has each junction's best score before each frame, and the backpointers.

    `was_entered[frame, node]` is False if the best path to the node took its self-loop. `best_chains[frame, junction]`
    is the chain through which the best path reached the junction after that frame.
    """
    for frame in range(len(emissions)):
        for chain in range(len(start_junctions)):
            first_node = chain_offsets[chain]
            last_node = chain_offsets[chain + 1] - 1
            # In reverse order, the previous node still has its score from the previous frame.
            for node in range(last_node, first_node - 1, -1):
                loop_score = node_scores[node] + loop_log_probs[node]
                if node == first_node:
                    entry_score = junction_scores[frame, start_junctions[chain]] - chain_costs[chain]
                else:
                    entry_score = node_scores[node - 1] + exit_log_probs[node - 1]
                was_entered[frame, node] = entry_score > loop_score
                best_score = entry_score if entry_score > loop_score else loop_score
                node_scores[node] = best_score + emissions[frame, emission_columns[node]]
            exit_score = node_scores[last_node] + exit_log_probs[last_node]
            end_junction = end_junctions[chain]
            if exit_score > junction_scores[frame + 1, end_junction]:
                junction_scores[frame + 1, end_junction] = exit_score
                best_chains[frame, end_junction] = chain


@numba.njit
def _run_backtrace(
    chain_offsets: np.ndarray,
    start_junctions: np.ndarray,
    was_entered: np.ndarray,
    best_chains: np.ndarray,
    path: np.ndarray,
    is_chain_start: np.ndarray,
) -> None:
    """Fill `path` and `is_chain_start` by following the backpointers from the last junction."""
    junction = best_chains.shape[1] - 1  # It is -1 while the path is inside a chain.
    chain = 0
    node = 0
    for frame in range(len(path) - 1, -1, -1):
        if junction >= 0:
            chain = best_chains[frame, junction]
            node = chain_offsets[chain + 1] - 1
        path[frame] = node
        is_chain_start[frame] = was_entered[frame, node] and node == chain_offsets[chain]
        junction = start_junctions[chain] if is_chain_start[frame] else -1
        if was_entered[frame, node]:
            node -= 1
