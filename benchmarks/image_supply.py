"""How many augmented `vit-base` images the host supplies each second, from raw and from JPEG-compressed shards.

    python benchmarks/image_supply.py [--images DIRECTORY]

Batches come from the trainer's loader, and are page-locked if there is a GPU. A row with N cores confines the loader
and its N worker processes to those cores. The shards are in the page cache, so the storage device is not measured.
"""

import argparse
import gc
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from lexkiln import api
from lexkiln.data.prepared.dataset import PreparedDataset
from lexkiln.distributed.mesh import Mesh
from lexkiln.pretrain.job import build_job
from lexkiln.pretrain.tasks.vision import VitClassificationTask
from lexkiln.training.data_loader import PrefetchingLoader
from lexkiln.training.device import choose_loader_thread_count

IMAGE_COUNT = 256
IMAGE_SIZE = (500, 375)  # the most common size in ImageNet
BATCH_SIZE = 128  # one rank's part of the recipe's batch, on 8 GPUs
WARMUP_SECONDS = 1
MEASURED_SECONDS = 4
STORAGE_OVERRIDES = {"raw": [], "JPEG 90": ["jpeg_quality=90"]}


def write_synthetic_photos(directory: Path) -> None:
    """Write images with detail at every scale, which compress and decode about as photographs do."""
    rng = np.random.default_rng(0)
    for index in range(IMAGE_COUNT):
        pixels = np.full((*IMAGE_SIZE[::-1], 3), 128, np.float32)
        for cell_size, amplitude in ((100, 110), (25, 70), (6, 50), (2, 45)):
            shape = (IMAGE_SIZE[1] // cell_size, IMAGE_SIZE[0] // cell_size)
            noise = 0.75 * rng.random((*shape, 1)) + 0.25 * rng.random((*shape, 3))  # The channels are correlated.
            layer = Image.fromarray((255 * noise).astype(np.uint8)).resize(IMAGE_SIZE, Image.Resampling.BILINEAR)
            pixels += amplitude * (np.asarray(layer, np.float32) / 128 - 1)
        class_directory = directory / f"class-{index % 8}"
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(class_directory / f"{index}.jpg", quality=95)


def get_cpu_seconds() -> np.ndarray:
    """Return the CPU time of this process, and that of its workers."""
    worker_seconds = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return np.array([time.process_time(), worker_seconds])


def measure_supply(data: Path, worker_count: int, device: torch.device) -> tuple[float, float, float]:
    """Return the images per second, the images per CPU-second, and the part of the CPU time in the training process."""
    job = build_job("vit-base", data, data.with_name("unused"), None, [], 1)
    task = VitClassificationTask(job.recipe, job.data.first_dataset)
    task.set_worker_count(worker_count)
    # Start every worker, and let it load its kernels, before the clock does.
    for _ in range(2):
        task.build_train_batch(np.arange(BATCH_SIZE * max(1, worker_count // 2)))
    loader = PrefetchingLoader(Mesh(device=device), BATCH_SIZE, max(2, choose_loader_thread_count(device)))
    global_batches = (np.arange(start, start + BATCH_SIZE) for start in itertools.count(0, BATCH_SIZE))
    batches = loader.iter_local_batches(task.build_train_batch, global_batches)

    def consume_batches(seconds: float) -> float:
        start_time = time.perf_counter()
        image_count = 0
        while time.perf_counter() - start_time < seconds:
            image_count += len(next(batches).micro_batch_inputs[0]["pixels"])
        return image_count

    consume_batches(WARMUP_SECONDS)
    start_cpu_seconds = get_cpu_seconds()
    start_time = time.perf_counter()
    image_count = consume_batches(MEASURED_SECONDS)
    seconds = time.perf_counter() - start_time
    cpu_seconds = get_cpu_seconds() - start_cpu_seconds
    batches.close()
    return image_count / seconds, image_count / cpu_seconds.sum(), cpu_seconds[0] / cpu_seconds.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="labeled images to use instead of synthetic ones")
    arguments = parser.parse_args()
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    torch.set_num_threads(1)
    cores = sorted(os.sched_getaffinity(0))
    core_counts = sorted({count for count in (1, 4, 8) if count < len(cores)} | {len(cores)})
    print("| Storage | kB per image | Cores | Images/s | Images per CPU-second | CPU time in the training process |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        if arguments.images is None:
            write_synthetic_photos(directory / "images")
        for name, overrides in STORAGE_OVERRIDES.items():
            data = directory / name
            api.prepare(arguments.images or directory / "images", out=data, set=["executor=local", *overrides])
            records = PreparedDataset(data).open_split("train")
            kilobytes = records.element_count / records.record_count / 1000
            for core_count in core_counts:
                os.sched_setaffinity(0, cores[:core_count])  # New threads and processes inherit it.
                rate, cpu_rate, fraction = measure_supply(data, core_count, device)
                gc.collect()  # This ends the workers.
                row = f"| {name} | {kilobytes:.0f} | {core_count} | {rate:,.0f} | {cpu_rate:,.0f} | {fraction:.0%} |"
                print(row, flush=True)


if __name__ == "__main__":
    main()
