"""The classes and functions on which users build their own models, tasks and callbacks. See docs/extending.md."""

from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.tensor_parallel_collectives import gather_from_sequence_parallel_region
from lexkiln.distributed.tensor_parallel_layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from lexkiln.nn.attention import PackedSequences
from lexkiln.pretrain.tasks.causal_lm import CausalLMTask
from lexkiln.pretrain.tasks.masked_lm import MaskedLMTask
from lexkiln.pretrain.tasks.plain_module import ModuleCausalLMTask, ModuleImageClassificationTask
from lexkiln.pretrain.tasks.text import TextPretrainingTask, TokenWindow
from lexkiln.pretrain.tasks.vision import VitClassificationTask
from lexkiln.training.callbacks import Callback, StepContext
from lexkiln.training.task import Batch, Task

__all__ = [
    "Batch",
    "Callback",
    "CausalLMTask",
    "ColumnParallelLinear",
    "MaskedLMTask",
    "ModuleCausalLMTask",
    "ModuleImageClassificationTask",
    "PackedSequences",
    "ParallelGroup",
    "RowParallelLinear",
    "StepContext",
    "Task",
    "TextPretrainingTask",
    "TokenWindow",
    "VitClassificationTask",
    "VocabParallelEmbedding",
    "gather_from_sequence_parallel_region",
]
