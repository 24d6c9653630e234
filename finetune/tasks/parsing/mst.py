"""Decodes the highest-scoring dependency tree with a single root, using the Chu-Liu/Edmonds algorithm."""

import numpy as np


def decode_mst(scores: np.ndarray) -> np.ndarray:
    """Return the 1-based head of each word, with 0 for the root word.

    `scores[dependent, head]` has shape [word_count, word_count]. Its diagonal holds each word's score as the root.
    """
    node_count = len(scores) + 1  # Node 0 is the virtual root.
    arc_scores = np.full((node_count, node_count), -np.inf)
    arc_scores[1:, 1:] = scores
    arc_scores[1:, 0] = scores.diagonal()
    np.fill_diagonal(arc_scores, -np.inf)
    greedy_heads = arc_scores.argmax(1)
    if (greedy_heads[1:] == 0).sum() == 1 and not _find_cycle(greedy_heads):
        return greedy_heads[1:]
    # This penalty exceeds the score difference between any two trees, so the best tree has exactly one root arc.
    arc_scores[1:, 0] -= node_count * (np.ptp(scores) + 1)
    return _find_maximum_arborescence(arc_scores)[1:]


def _find_maximum_arborescence(arc_scores: np.ndarray) -> np.ndarray:
    """Return the head of each node, given `arc_scores[dependent, head]`, which is overwritten.

    Every node takes its best head, and each cycle is contracted into one node until no cycle remains. The contractions
    are then expanded in reverse order.
    """
    node_count = len(arc_scores)
    nodes = np.arange(node_count)
    # The original arc that each entry of `arc_scores` represents, as dependent * node_count + head.
    arc_ids = np.arange(node_count * node_count).reshape(node_count, node_count)
    words_by_node = {node: [node] for node in range(1, node_count)}
    best_heads = arc_scores.argmax(1)
    contractions = []
    while cycle := _find_cycle(best_heads):
        contractions.append([(arc_ids[node, best_heads[node]], words_by_node.pop(node)) for node in cycle])
        # An incoming arc replaces one arc of the cycle, so it is scored relative to that arc.
        gains = arc_scores[cycle] - arc_scores[cycle, best_heads[cycle]][:, None]
        incoming = gains.max(0), arc_ids[cycle][gains.argmax(0), nodes]
        outgoing = arc_scores[:, cycle].max(1), arc_ids[:, cycle][nodes, arc_scores[:, cycle].argmax(1)]
        contracted_node, *removed_nodes = cycle
        arc_scores[contracted_node], arc_ids[contracted_node] = incoming
        arc_scores[:, contracted_node], arc_ids[:, contracted_node] = outgoing
        arc_scores[removed_nodes] = -np.inf
        arc_scores[:, removed_nodes] = -np.inf
        arc_scores[contracted_node, contracted_node] = -np.inf
        words_by_node[contracted_node] = [word for _, words in contractions[-1] for word in words]
        best_heads[np.isin(best_heads, cycle)] = contracted_node
        best_heads[cycle] = arc_scores[cycle].argmax(1)
    heads = np.full(node_count, -1)
    for node in words_by_node:
        dependent, head = divmod(arc_ids[node, best_heads[node]], node_count)
        heads[dependent] = head
    for contraction in reversed(contractions):
        for arc_id, words in contraction:
            # Restore every arc of the cycle, except to the node that already has a head outside the cycle.
            if (heads[words] < 0).all():
                dependent, head = divmod(arc_id, node_count)
                heads[dependent] = head
    return heads


def _find_cycle(heads: np.ndarray) -> list[int]:
    """Return the nodes of one cycle in the graph in which each node points to its head, or an empty list."""
    head_list = heads.tolist()
    visited_from = [0] * len(head_list)  # the start node of the traversal that first reached each node
    for start in range(1, len(head_list)):
        node = start
        path = []
        while node and not visited_from[node]:
            visited_from[node] = start
            path.append(node)
            node = head_list[node]
        if visited_from[node] == start:
            return path[path.index(node) :]
    return []
