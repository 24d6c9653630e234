"""ELMo's representations, and `baseline elmo` end to end."""

import torch

from lexkiln import api
from lexkiln.baselines.config import RnnConfig
from lexkiln.baselines.text.corpus import SPECIAL_TOKENS
from lexkiln.baselines.text.language_modeling.elmo import Elmo, ElmoMetadata, build_elmo_inputs
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from support.toys import init_random_weights, train_small_baseline, write_long_range_corpus


def test_elmo_directions_are_causal():
    metadata = ElmoMetadata(
        model=RnnConfig(layers=2, hidden=8), words=WordTokenizerConfig(), vocabulary=[*SPECIAL_TOKENS, *"abc"]
    )
    model = init_random_weights(Elmo(metadata, SINGLE_RANK_GROUP, torch.float32))
    # The first two sentences differ only in their middle word. The third one causes them to be padded.
    sentences = [["a", "猫", "c"], ["a", "犬", "c"], ["much", "longer", "than", "the", "others"]]
    top_layer = model.compute_representations(**build_elmo_inputs(sentences, metadata))[-1]
    differences = (top_layer[0, :3] - top_layer[1, :3]).abs().view(3, 2, 8)  # [word, direction, hidden_size]
    assert (differences.amax(2) > 1e-6).tolist() == [[False, True], [True, True], [True, False]]


def test_elmo_predict_returns_contextual_vectors(tmp_path):
    train_small_baseline("elmo", write_long_range_corpus(tmp_path / "text.txt"), tmp_path / "run", "train.steps=5")
    (prediction,) = api.predict(tmp_path / "run", "one 猫 one")["predictions"]
    first_vector, unseen_word_vector, last_vector = prediction["vectors"]
    assert len(unseen_word_vector) == 64
    assert first_vector != last_vector
