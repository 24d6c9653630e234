"""The `lexkiln` model of lm-evaluation-harness, which runs any of its tasks on a run, an export or a Hub model.

Importing this module registers the model. Running it is `lm_eval` with that model available:

    python -m lexkiln.inference.lm_eval_model --model lexkiln --model_args pretrained=RUN --tasks sciq
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows

from lexkiln.config import build_config
from lexkiln.data.labeled.chat import ChatEncoder, add_default_chat_template
from lexkiln.distributed.mesh import Mesh
from lexkiln.errors import UserError
from lexkiln.evaluation.few_shot.requests import EncodedRequest, adds_bos_token
from lexkiln.inference.config import GenerationConfig, InferenceConfig
from lexkiln.inference.generation import BatchGenerator
from lexkiln.inference.loglikelihood import Loglikelihoods, compute_loglikelihoods, require_finite_loglikelihoods
from lexkiln.models.gpt import GptForCausalLM
from lexkiln.storage import compute_fingerprint
from lexkiln.training.checkpoint.model_settings import resolve_model_settings
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource

# Settings of transformers' `generate` that some tasks state, with the values at which they have no effect.
_NEUTRAL_GENERATION_SETTINGS = {"num_beams": 1, "repetition_penalty": 1.0, "min_p": 0.0}


@register_model("lexkiln")
class LexkilnLM(TemplateLM):
    """A GPT in one process. `pretrained` is a run, RUN@STEP, an export or a Hugging Face name.

    `device` and `precision` are `train.device` and `train.precision`. The harness passes `batch_size` and
    `max_batch_size` to every model. They have no effect, because batches are sized by their tokens and their memory.
    """

    def __init__(
        self,
        pretrained: str,
        device: str | None = None,
        precision: str = "auto",
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        # The harness's command line passes cuda:0 by default, even on a machine without a GPU.
        device_type = "auto" if device in (None, "cuda:0") else device
        config = build_config(InferenceConfig, [f"train.device={device_type}", f"train.precision={precision}"])
        source = PretrainedModelSource(str(pretrained))
        source.require_lm_head("gpt", "lm_eval")
        model, self._device = config.load_model(source)
        assert isinstance(model, GptForCausalLM)
        self._model = model
        self._tokenizer = source.tokenizer
        self._adds_bos_token = adds_bos_token(self._tokenizer)
        self._eos_token_ids = set(resolve_model_settings(source).eos_token_ids)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eod_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands for an empty context."""
        bos_token_id = self._tokenizer.get_special_token_id("bos")
        return self._tokenizer.bos_token_id if bos_token_id is None else bos_token_id

    @property
    def tokenizer_name(self) -> str:
        """The key under which the harness caches prompts that went through the chat template."""
        return f"{self._tokenizer.fingerprint}-{compute_fingerprint(self._tokenizer.chat_template)}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Return the ids of `string`, in which a chat template may have spelled out special tokens."""
        token_ids = self._tokenizer.encode(string)
        start_ids = [self._tokenizer.bos_token_id]
        needs_bos = self._adds_bos_token and add_special_tokens is not False and token_ids[:1] != start_ids
        return start_ids + token_ids if needs_bos else token_ids

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """Return the template's source, which the harness stores with its results."""
        return str(add_default_chat_template(self._tokenizer).chat_template) if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Return the prompt for the assistant's reply, or else the one that continues its last message."""
        history = chat_history if add_generation_prompt else chat_history[:-1]
        reply_start = "" if add_generation_prompt else chat_history[-1]["content"]
        if self._chat_encoder.end_of_turn_token_id is not None:
            self._eos_token_ids.add(self._chat_encoder.end_of_turn_token_id)
        return self._tokenizer.decode(self._chat_encoder.encode_prompt(history)) + reply_start

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        encoded_requests = []
        for texts, context_ids, continuation_ids in requests:
            if not continuation_ids:
                raise UserError(f"the continuation {texts[1]!r} adds no token to its context, so it cannot be scored")
            token_ids = np.array((context_ids or [self.prefix_token_id]) + continuation_ids, np.int32)
            encoded_requests.append(EncodedRequest(token_ids, len(continuation_ids)))
        result = self._score_requests(encoded_requests, checks_greedy=True)
        assert result.is_greedy is not None
        return list(zip(result.values.tolist(), result.is_greedy.tolist(), strict=True))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Return the log-likelihood of each whole text, which is scored in the harness's own windows."""
        windows = []
        request_indices = []
        for index, request in enumerate(requests):
            token_ids = self.tok_encode(request.args[0])
            for inputs, labels in get_rolling_token_windows(
                token_ids, self.prefix_token_id, self._model.config.context, 1
            ):
                windows.append(EncodedRequest(np.array(inputs + labels[-1:], np.int32), len(labels)))
                request_indices.append(index)
        totals = np.zeros(len(requests))
        if windows:
            np.add.at(totals, request_indices, self._score_requests(windows, checks_greedy=False).values)
        return totals.tolist()

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Return each prompt's continuation up to a stop string. Requests with equal settings form one batch."""
        indices_by_settings = defaultdict(list)
        for index, request in enumerate(requests):
            indices_by_settings[json.dumps(request.args[1], sort_keys=True)].append(index)
        texts: dict[int, str] = {}
        for settings, indices in indices_by_settings.items():
            prompts = [requests[index].args[0] for index in indices]
            texts |= dict(zip(indices, self._generate_texts(prompts, json.loads(settings)), strict=True))
        return [texts[index] for index in range(len(requests))]

    def _score_requests(self, requests: Sequence[EncodedRequest], checks_greedy: bool) -> Loglikelihoods:
        result = compute_loglikelihoods(self._model, requests, Mesh(device=self._device), checks_greedy=checks_greedy)
        require_finite_loglikelihoods(result.values)
        return result

    def _generate_texts(self, prompts: Sequence[str], raw_settings: dict[str, Any]) -> list[str]:
        settings = dict(normalize_gen_kwargs(raw_settings))
        stop_strings = [text for text in settings.pop("until") if text]
        config = _build_generation_config(settings)
        max_prompt_length = self._model.config.context - config.max_new_tokens
        if max_prompt_length < 1:
            raise UserError(
                f"max_gen_toks={config.max_new_tokens} leaves no room for a prompt in the model's context of "
                f"{self._model.config.context} tokens; reduce it with --gen_kwargs"
            )

        def has_stop_string(new_ids: list[int]) -> bool:
            text = self._tokenizer.decode(new_ids)
            return any(stop_string in text for stop_string in stop_strings)

        prompt_ids = [self.tok_encode(prompt)[-max_prompt_length:] or [self.prefix_token_id] for prompt in prompts]
        generator = BatchGenerator(
            self._model,
            prompt_ids,
            config,
            self._tokenizer.vocab_size,
            self._eos_token_ids,
            should_stop=has_stop_string,
            resamples_duplicates=True,
        )
        return [
            postprocess_generated_text(self._tokenizer.backend_tokenizer.decode(new_ids), stop_strings, None)
            for new_ids in generator.generate_completions()
        ]


def _build_generation_config(settings: Mapping[str, Any]) -> GenerationConfig:
    """Return the config for the harness's normalized `settings`, or raise UserError if one cannot be honored."""
    sampling_settings = {name: settings[name] for name in ("top_k", "top_p", "seed") if name in settings}
    for name in settings.keys() - {"max_gen_toks", "do_sample", "temperature", *sampling_settings}:
        if settings[name] != _NEUTRAL_GENERATION_SETTINGS.get(name):
            raise UserError(f"the lexkiln model does not support the generation setting {name}={settings[name]}")
    temperature = settings.get("temperature", 1.0) if settings["do_sample"] else 0.0
    base = {"max_new_tokens": settings["max_gen_toks"], "temperature": temperature, **sampling_settings}
    return build_config(GenerationConfig, base=base)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
