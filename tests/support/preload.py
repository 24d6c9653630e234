"""The imports of the fork server, which every rank of a test inherits instead of repeating."""

import atexit
import gc

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401

import lexkiln.finetune.worker
import lexkiln.pretrain.worker  # noqa: F401

gc.freeze()  # A collection in a rank would otherwise traverse, and so copy, all that it has inherited.
atexit.register(gc.unfreeze)  # Extension modules report frozen objects as leaks.
