"""Session-wide fixtures: a small corpus, its tokenizers and prepared data, images, and cached training runs."""

import compileall
import gc
import os
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from lexkiln import api
from support.runs import make_pretrain_kwargs, write_text_jsonl

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["USE_HUB_KERNELS"] = "NO"
os.environ["DS_ACCELERATOR"] = "cpu"  # only the tests marked `gpu` use a GPU, even if the machine has one

TOKENIZER_TYPES = ("bpe", "wordpiece", "unigram")
COLOR_NAMES = ("red", "green", "blue")


def pytest_configure(config):
    # Hypothesis cannot see that a frozen object refers to its generator.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed")
    # Under PYTHONDONTWRITEBYTECODE, each of hundreds of subprocesses would otherwise compile the package again.
    for path in Path(api.__file__).parent.rglob("*.py", recurse_symlinks=True):
        compileall.compile_file(path, quiet=2)


def pytest_unconfigure():
    gc.unfreeze()  # Extension modules report frozen objects as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    # DeepSpeed and fine-tuning run full collections, which would each traverse millions of long-lived objects.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The directory of the public corpora. Tests that download models also require it, as an opt-in."""
    directory = Path(os.environ.get("LEXKILN_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        skip_or_fail = pytest.fail if os.environ.get("CI") else pytest.skip
        skip_or_fail(f"requires the public corpora in {directory}")
    return directory


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """The directory that holds the files of the session-scoped fixtures."""
    return tmp_path_factory.mktemp("fixtures")


@pytest.fixture(scope="session")
def paragraphs():
    """The distinct paragraphs of Python's built-in help topics, with normalized white space."""
    texts = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    return list(dict.fromkeys(text for text in texts if text))


@pytest.fixture(scope="session")
def corpus(home, paragraphs):
    """A JSON Lines file with one document per paragraph."""
    return write_text_jsonl(home / "corpus.jsonl", paragraphs)


@pytest.fixture(scope="session")
def tokenizers(home, corpus):
    """The directories of tokenizers trained on `corpus`, by tokenizer type."""
    directories = {tokenizer_type: home / tokenizer_type for tokenizer_type in TOKENIZER_TYPES}
    for tokenizer_type, directory in directories.items():
        api.tokenizer(corpus, out=directory, set=[f"kind={tokenizer_type}", "vocab_size=701"])
    return directories


@pytest.fixture(scope="session")
def prepared(home, corpus, tokenizers):
    """The directories of `corpus` prepared with each tokenizer, by tokenizer type."""
    directories = {tokenizer_type: home / f"{tokenizer_type}-data" for tokenizer_type in tokenizers}
    for tokenizer_type, directory in directories.items():
        api.prepare(corpus, out=directory, tokenizer=tokenizers[tokenizer_type], set=["val_fraction=0.05"])
    return directories


@pytest.fixture(scope="session")
def image_directory(home):
    """90 noise images of 16 x 16 pixels, in class directories named after the brightest color channel."""
    images = np.random.default_rng(0).integers(128, size=(90, 16, 16, 3), dtype=np.uint8)
    for index, pixels in enumerate(images):
        channel = index % len(COLOR_NAMES)
        class_directory = home / "images" / COLOR_NAMES[channel]
        class_directory.mkdir(parents=True, exist_ok=True)
        pixels[:, :, channel] += 100
        Image.fromarray(pixels).save(class_directory / f"{index}.png")
    return home / "images"


@pytest.fixture(scope="session")
def image_data(home, image_directory):
    """The directory of the prepared images."""
    api.prepare(image_directory, out=home / "image-data", set=["val_fraction=0.2"])
    return home / "image-data"


@pytest.fixture(scope="session")
def data_for(prepared, image_data):
    """A function that returns the prepared data that suits a recipe."""

    def get_data_directory(recipe):
        if recipe.startswith(("vit", "mae")):
            return image_data
        return prepared["wordpiece" if "bert" in recipe else "bpe"]

    return get_data_directory


@pytest.fixture(scope="session")
def trained(home, data_for):
    """A function that returns a finished single-process run. Runs are cached, so tests must not modify them."""
    run_directories = {}

    def get_run_directory(recipe, *overrides):
        if (recipe, overrides) not in run_directories:
            run_directory = home / f"run-{len(list(home.glob('run-*')))}"
            api.pretrain(**make_pretrain_kwargs(recipe, data_for(recipe), run_directory, *overrides))
            run_directories[recipe, overrides] = run_directory
        return run_directories[recipe, overrides]

    return get_run_directory
