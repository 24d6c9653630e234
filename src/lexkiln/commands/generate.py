"""The `generate` command, which samples continuations of prompts from a GPT."""

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from lexkiln.commands.results import GenerateResult, Generation
from lexkiln.config import build_config
from lexkiln.data.io.line_reader import FileReadConfig
from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.errors import UserError
from lexkiln.inference.config import GenerationConfig, InferenceConfig

if TYPE_CHECKING:
    from lexkiln.data.tokenization.tokenizer import Tokenizer
    from lexkiln.inference.prompts import ChatPrompt

log = logging.getLogger(__name__)


class GenerateConfig(FileReadConfig, GenerationConfig, InferenceConfig):
    """The settings of `generate`."""

    text_key: str | None = Field(
        None, description="The column of prompts in a table. By default, it is `prompt`, or else `text`."
    )
    columns: str | None = Field(
        None, description="Comma-separated column names for a CSV or TSV file without a header, such as `id,prompt`."
    )
    system: str | None = Field(
        None, description="With --chat, the system message of each conversation that does not have its own."
    )


def validate_generate(*, chat: bool = False, overrides: Sequence[str]) -> GenerateConfig:
    config = build_config(GenerateConfig, overrides)
    if config.system and not chat:
        raise UserError("system is a message of a conversation, so it needs --chat")
    return config


def run_generate(
    *,
    model: str | Path,
    prompt: str | Sequence[str],
    inputs: Sequence[Path] = (),
    chat: bool = False,
    overrides: Sequence[str] = (),
) -> GenerateResult:
    config = validate_generate(chat=chat, overrides=overrides)
    prompts = _collect_prompts(prompt, inputs, chat, config)
    conversations = [_build_conversation(item, config.system) for item in prompts] if chat else []
    texts = [item if isinstance(item, str) else item.messages[-1]["content"] for item in prompts]
    from lexkiln.data.labeled.chat import ChatEncoder
    from lexkiln.inference.generation import BatchGenerator
    from lexkiln.models.gpt import GptForCausalLM
    from lexkiln.training.checkpoint.model_settings import resolve_model_settings
    from lexkiln.training.checkpoint.pretrained import PretrainedModelSource

    source = PretrainedModelSource(model)
    source.require_lm_head("gpt", "generate")
    tokenizer = source.tokenizer
    eos_token_ids = set(resolve_model_settings(source).eos_token_ids)
    if chat:
        if not tokenizer.chat_template:
            log.warning(f"{model} has no chat template, so it is probably a base model; using the default template")
        encoder = ChatEncoder(tokenizer)
        prompt_ids = [encoder.encode_prompt(*conversation) for conversation in conversations]
        if encoder.end_of_turn_token_id is not None:
            eos_token_ids.add(encoder.end_of_turn_token_id)
    else:
        prompt_ids = list(map(tokenizer.encode_prompt, texts))
    gpt, _ = config.load_model(source)
    assert isinstance(gpt, GptForCausalLM)
    _warn_about_long_prompts(prompt_ids, gpt.config.context)

    start_time = time.perf_counter()
    new_ids = BatchGenerator(gpt, prompt_ids, config, tokenizer.vocab_size, eos_token_ids).generate_completions()
    tokens_per_second = sum(map(len, new_ids)) / (time.perf_counter() - start_time)

    generations = [
        _build_generation(tokenizer, *values, chat) for values in zip(texts, prompt_ids, new_ids, strict=True)
    ]
    result: GenerateResult = {"generations": generations, "tokens_per_s": tokens_per_second}
    if len(generations) == 1:
        result["text"] = generations[0]["text"]
        result["completion"] = generations[0]["completion"]
        result["ids"] = generations[0]["ids"]
    return result


def _collect_prompts(
    prompt: str | Sequence[str], paths: Sequence[Path], is_chat: bool, config: GenerateConfig
) -> Sequence[str | ChatPrompt]:
    """Return the literal prompts, followed by those in the files at `paths`, or else one empty prompt."""
    prompts = [prompt] if isinstance(prompt, str) else list(prompt)
    for number, text in enumerate(prompts, 1):
        if not isinstance(text, str):
            raise UserError(f"prompt {number} must be a string, not {text!r}")
        if text.encode(errors="replace").decode() != text:
            raise UserError(f"prompt {number} is not UTF-8 text")
    if not paths:
        return prompts or [""]
    from lexkiln.inference.prompts import read_prompt_file

    read_config = ExampleReadConfig(**config.model_dump(include=set(ExampleReadConfig.model_fields)))
    return [*prompts, *(item for path in paths for item in read_prompt_file(path, read_config, is_chat))]


def _build_conversation(prompt: str | ChatPrompt, system: str | None) -> ChatPrompt:
    """Return `prompt` as a conversation, which starts with `system` unless it has a system message."""
    from lexkiln.inference.prompts import ChatPrompt

    if isinstance(prompt, str):
        if not prompt.strip():
            raise UserError("--chat needs a message that is not empty; pass --prompt or a file of prompts")
        prompt = ChatPrompt([{"role": "user", "content": prompt}])
    if not system or prompt.messages[0]["role"] == "system":
        return prompt
    return ChatPrompt([{"role": "system", "content": system}, *prompt.messages], prompt.tools)


def _warn_about_long_prompts(prompt_ids: Sequence[Sequence[int]], context_length: int) -> None:
    long_indices = [index for index, token_ids in enumerate(prompt_ids) if len(token_ids) > context_length]
    if not long_indices:
        return
    first_index = long_indices[0]
    subject = "The prompt" if len(prompt_ids) == 1 else f"Prompt {first_index + 1}"
    others = f", as in {len(long_indices) - 1:,} more prompt(s)" if len(long_indices) > 1 else ""
    log.warning(
        f"{subject} has {len(prompt_ids[first_index])} tokens; the model reads only the last {context_length}{others}"
    )


def _build_generation(
    tokenizer: Tokenizer, prompt: str, prompt_ids: list[int], new_ids: list[int], is_chat: bool
) -> Generation:
    # The new tokens are decoded together with the prompt, because the first would otherwise lose its leading space.
    full_text = tokenizer.decode(prompt_ids + new_ids)
    prompt_text = os.path.commonprefix([tokenizer.decode(prompt_ids), full_text])  # noqa: RUF071
    completion = full_text.removeprefix(prompt_text)
    text = completion if is_chat else prompt + completion
    return {"prompt": prompt, "text": text, "completion": completion, "ids": new_ids}
