"""Which implementation each operation uses on a GPU.

A training run chooses its kernels at start-up, by comparing each with the reference one (`training/kernel_checks`). The
choice applies to the whole process, as torch's own choice of a FlashAttention version does.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch.nn.attention

REFERENCE = "reference"  # The implementation in ordinary PyTorch operators, which also runs on a CPU.
# The names that torch has for the FlashAttention versions that are separate packages.
OPTIONAL_FLASH_VERSIONS = {"flash3": "FA3", "flash4": "FA4"}


@dataclass(frozen=True)
class KernelChoices:
    """The defaults serve commands that do not train."""

    attention: str = "flash2"  # reference, flash2, flash3, flash4 or cudnn
    equal_length_attention: str = "flash2"  # the same, for batches whose sequences all have one length
    loss: str = REFERENCE  # reference or triton


REFERENCE_KERNELS = KernelChoices(REFERENCE, REFERENCE, REFERENCE)
_active_choices = [KernelChoices()]


def get_active_kernels() -> KernelChoices:
    return _active_choices[-1]


@contextlib.contextmanager
def use_kernels(choices: KernelChoices) -> Iterator[None]:
    """Make `choices` active. Raises ImportError if they name a FlashAttention package that is not installed."""
    with contextlib.ExitStack() as cleanup:
        if flash_version := OPTIONAL_FLASH_VERSIONS.get(choices.attention):
            torch.nn.attention.activate_flash_attention_impl(flash_version)
            cleanup.callback(torch.nn.attention.restore_flash_attention_impl)
        _active_choices.append(choices)
        cleanup.callback(_active_choices.pop)
        yield
