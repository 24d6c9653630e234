"""Pins what released parser checkpoints depend on. The feature embedding is too large for a stored fixture."""

import numpy as np

from lexkiln.finetune.tasks.parsing.character_features import compute_character_features
from lexkiln.models.config import BertConfig
from lexkiln.models.registry import get_parameter_specs

# (out_features, in_features) of each linear layer, for a hidden size of 768, 5 tags and 2 relations.
LINEAR_LAYER_SHAPES = {
    "character": (512, 832),
    "character_mix": (512, 512),
    "boundary": (3, 512),
    "word": (512, 1024),
    "tag_classifier": (5, 512),
    "arc_dependent": (512, 512),
    "arc_head": (512, 512),
    "arc": (512, 512),
    "relation_dependent": (96, 512),
    "relation_head": (96, 512),
    "relation_classifier": (194, 96),
}


def test_parser_parameter_names_and_shapes_match_release():
    config = BertConfig(
        hidden=768, heads=12, layers=1, vocab_size=100, task_head="parse", labels=tuple("abcde"), relations=("x", "y")
    )
    expected = {"parser.features.weight": (65536, 64)}
    for layer, shape in LINEAR_LAYER_SHAPES.items():
        expected |= {f"parser.{layer}.weight": shape, f"parser.{layer}.bias": shape[:1]}
    specs = get_parameter_specs(config)
    assert {name: spec.shape for name, spec in specs.items() if name.startswith("parser.")} == expected


def test_character_feature_hashes_match_release():
    follows_space = np.array([1, 0, 0, 0, 1, 0, 0], bool)
    buckets = compute_character_features("猫がパンAb1", follows_space, np.array([0, 0, 1, 1, 2, 2, 2]))
    expected_sums = [240816, 239829, 235162, 280911, 275120, 230357, 174292, 360476, 232384, 190620, 99072]
    assert buckets.sum(0).tolist() == expected_sums
