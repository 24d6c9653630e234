#!/usr/bin/env bash
# Trains a model with the depth, width and tokenizer of GPT-2 124M on FineWeb, and exports it.
#
# Goal:   a validation loss of 3.28, which llm.c's GPT-2 124M reaches after 10B tokens and 6 hours of H100 time.
# Status: NOT YET RUN at this size. The budget below is that of the best published run of a plain model with Muon.
# Cost:   1.7B tokens; about one H100-hour, or 8 minutes on a node of eight, by `lexkiln plan`. Preparing the corpus
#         downloads about 30 GB, and stores 20 GB of tokens.
#
# The published loss is measured on other documents of the same sample, so expect a difference of about 0.01.
#
# Usage:  examples/fineweb_gpt2.sh OUTPUT_DIRECTORY [KEY=VALUE ...]
# The variables RANKS, CORPUS and TOKENIZER replace the defaults below. Repeat the command to resume it.
set -euo pipefail

output_directory=${1:?pass an output directory}
shift
ranks=${RANKS:-8}
corpus=${CORPUS:-hf://datasets/HuggingFaceFW/fineweb/sample/10BT/*.parquet}
tokenizer=${TOKENIZER:-openai-community/gpt2}

# FineWeb is deduplicated already. A thousandth of it is 10M validation tokens, as in the published runs.
lexkiln prepare "$corpus" --out "$output_directory/data" --tokenizer "$tokenizer" \
    --set val_fraction=0.001 dedup.exact=false

lexkiln pretrain gpt --data "$output_directory/data" --out "$output_directory/run" --ranks "$ranks" \
    --set model.layers=12 train.tokens=1.7B train.val_examples=10240 "$@"

lexkiln export "$output_directory/run" --out "$output_directory/model"
