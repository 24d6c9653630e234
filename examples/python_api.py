"""The same extensions from Python, with mappings in place of a recipe file and of `--set`.

python examples/python_api.py data run
"""

import sys

import torch
from callbacks import PerplexityLogger
from plain_model import LstmLanguageModel

from lexkiln import api

if __name__ == "__main__":
    data_directory, run_directory = sys.argv[1:]
    recipe = {
        "train": {"steps": 100, "seq_len": 64, "global_batch": 8},
        "optimizer": {"lr": 0.01},
        "custom": {
            "model": LstmLanguageModel,
            "model_args": {"hidden_size": 32},
            "optimizer": torch.optim.NAdam,
            "callbacks": [PerplexityLogger()],
        },
    }
    result = api.pretrain(recipe, data=data_directory, out=run_directory)
    print(f"val_perplexity {result['val_perplexity']:.1f}")
