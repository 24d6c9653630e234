"""Every registered baseline implements the interface that the commands call."""

import inspect
from typing import get_type_hints

import pytest

from lexkiln.baselines import registry


@pytest.mark.parametrize("name", registry.BASELINES)
def test_registered_module_satisfies_protocol(name):
    module = registry.import_baseline_module(name)
    is_neural = registry.is_neural_baseline(name)
    assert isinstance(module, registry.NeuralBaseline) == is_neural
    assert isinstance(module, registry.DirectFitBaseline) == (not is_neural)
    # isinstance checks only that the attributes exist, so the signatures are checked separately.
    inspect.signature(module.predict).bind("run", "inputs", "overrides")
    entry_point = module.plan if is_neural else module.train
    config = registry.build_baseline_config(name, [])
    *_, config_parameter = inspect.signature(entry_point).bind("data", "run", config).arguments
    assert isinstance(config, get_type_hints(entry_point)[config_parameter])
    assert config.baseline == name


@pytest.mark.parametrize(("raw_name", "expected"), [("TF-IDF", "tfidf"), ("rnn_lm", "rnn-lm"), ("RNN tag", "rnn-tag")])
def test_resolve_baseline_name_ignores_case_and_separators(raw_name, expected):
    assert registry.resolve_baseline_name(raw_name) == expected
