"""Programs for the ranks of a job that reads a model from a mock hub."""

from huggingface_hub import constants

from lexkiln import api, hub
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.models.hf.load import HfModelReader
from support.ranks import init_cpu_mesh


def read_model_and_tokenizer(server_url, cache_directories, name):
    """Read `name` with this rank's entry of `cache_directories`, and return its commit and its vocabulary size."""
    cpu_group = init_cpu_mesh(1).cpu_group
    constants.ENDPOINT = server_url
    constants.HUGGINGFACE_CO_URL_TEMPLATE = server_url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE = str(cache_directories[cpu_group.rank])
    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True
    constants.HF_HUB_DISABLE_TELEMETRY = True
    cpu_group.barrier()  # As under a launcher, every rank has started before the first request.
    return HfModelReader(name).revision, Tokenizer.load(name).vocab_size


def pretrain_with_commits(commits_by_rank, job):
    """Run the pre-training `job`, as if each rank had resolved its entry of `commits_by_rank`."""
    with hub.pin_commits(commits_by_rank[init_cpu_mesh(1).cpu_group.rank]):
        api.pretrain(**job)
