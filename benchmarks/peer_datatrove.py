"""Runs a datatrove pipeline over a directory of JSON Lines files, and prints its duration and the retained ids.

datatrove requires older libraries than lexkiln, so this script runs in a separate environment.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter

WORKER_COUNT = len(os.sched_getaffinity(0))


def run_pipeline(directory: Path, *steps: Any, task_count: int = WORKER_COUNT) -> None:
    log_directory = tempfile.mkdtemp(dir=directory)
    worker_count = min(task_count, WORKER_COUNT)
    LocalPipelineExecutor(
        list(steps), task_count, workers=worker_count, logging_dir=log_directory, start_method="fork"
    ).run()


def run_minhash(directory: Path, reader: JsonlReader, writer: JsonlWriter) -> None:
    """Run the four stages of datatrove's MinHash deduplication, with their intermediate files under `directory`."""
    signatures = str(directory / "signatures")
    buckets = str(directory / "buckets")
    duplicates = str(directory / "duplicates")
    run_pipeline(directory, reader, dedup.MinhashDedupSignature(signatures))
    run_pipeline(
        directory, dedup.MinhashDedupBuckets(signatures, buckets), task_count=dedup.MinhashConfig().num_buckets
    )
    run_pipeline(directory, dedup.MinhashDedupCluster(buckets, duplicates), task_count=1)
    run_pipeline(directory, reader, dedup.MinhashDedupFilter(duplicates), writer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline", choices=["tokenize", "gopher", "minhash"])
    parser.add_argument("corpus")
    parser.add_argument("--tokenizer", help="a tokenizer.json")
    parser.add_argument("--separator", help="the end-of-document token")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        output_directory = directory / "output"
        reader = JsonlReader(options.corpus)
        start_time = time.perf_counter()
        writer = JsonlWriter(str(output_directory), compression=None)
        if options.pipeline == "tokenize":
            tokenizer = DocumentTokenizer(
                str(output_directory), options.tokenizer, eos_token=options.separator, shuffle_documents=False
            )
            run_pipeline(directory, reader, tokenizer)
        elif options.pipeline == "gopher":
            run_pipeline(directory, reader, GopherRepetitionFilter(), GopherQualityFilter(), writer)
        else:
            run_minhash(directory, reader, writer)
        seconds = time.perf_counter() - start_time
        lines = (line for path in output_directory.glob("*.jsonl") for line in path.read_bytes().splitlines())
        print(json.dumps({"seconds": seconds, "retained_ids": [json.loads(line)["id"] for line in lines]}))


if __name__ == "__main__":
    main()
