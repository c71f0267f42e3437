"""A subject under transformers' `generate`, for the settings of a task that our own decoding lacks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lm_eval.models.utils_hf import stop_sequences_criteria
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from trapezia.data.huggingface import TrapeziaTokenizer
from trapezia.errors import UserError
from trapezia.eval.subject import Subject
from trapezia.eval.transformers_subject import TransformersSubject
from trapezia.models.generation import Sampling, prompt_seed
from trapezia.models.huggingface_cache import RecurrentGenerationMixin, advance_cache, read_cache
from trapezia.models.intervention import Intervention
from trapezia.models.streaming import prefill

# A request has one answer, which is text.
REFUSED_SETTINGS = {"num_return_sequences": 1, "return_dict_in_generate": False}


class SubjectGenerator(PreTrainedModel, RecurrentGenerationMixin):
    """Unlike an export, it runs the subject's own model, with its intervention and any mixer."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(PreTrainedConfig(vocab_size=subject.model.config.padded_vocab_size))
        self.subject, self.model = subject, subject.model
        self.generation_config = GenerationConfig()
        self.intervention: Intervention | None = None

    def forward(
        self,
        input_ids: Tensor,
        cache: Cache | None = None,
        use_cache: bool = True,
        return_dict: bool = True,
        attention_mask: Tensor | None = None,
    ) -> CausalLMOutputWithPast:
        """The last position's logits, (b, 1, vocabulary). One prompt has no padding to mask."""
        hidden, state = prefill(
            self.model, input_ids, read_cache(cache).state, intervention=self.intervention
        )
        logits = self.model.logits(hidden).unsqueeze(1)
        if not logits.isfinite().all():
            raise self.subject.not_finite("an lm-eval request")
        cache = advance_cache(cache, state, input_ids.shape[1]) if use_cache else None
        return CausalLMOutputWithPast(logits=logits, cache=cache)


class SettingsDecoder:
    """Generates with any field of a `GenerationConfig`, from one of our models or of transformers'."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.tokenizer = subject, TrapeziaTokenizer(subject.tokenizer)
        self.generator = (
            subject.model if isinstance(subject, TransformersSubject) else SubjectGenerator(subject)
        )
        rows = self.generator.config.get_text_config().vocab_size
        self.spare_rows = list(range(subject.tokenizer.vocab_size, rows))

    def continue_prompt(
        self,
        prompt: list[int],
        count: int,
        stops: Sequence[str],
        sampling: Sampling | None,
        settings: Mapping[str, Any],
    ) -> list[int]:
        """Up to `count` new tokens. `settings` are further fields of a `GenerationConfig`."""
        for name, value in settings.items():
            if not hasattr(self.generator.generation_config, name) or value != REFUSED_SETTINGS.get(
                name, value
            ):
                raise UserError(
                    f"The task's generation_kwargs set {name} to {value!r}, which trapezia cannot apply. "
                    "Take it out of the task."
                )
        subject, device = self.subject, self.subject.model.device
        if isinstance(subject, TransformersSubject):
            input_ids = subject.prepare_prompt(prompt, count)
        else:
            input_ids = torch.tensor([prompt], device=device)
            self.generator.intervention = subject.intervention_over(len(prompt))
        read, eos_id = input_ids.shape[1], subject.tokenizer.eos_id
        options: dict[str, Any] = {"max_length": read + count, "do_sample": sampling is not None}
        options |= {"eos_token_id": eos_id, "pad_token_id": eos_id, **settings}
        options["suppress_tokens"] = [*settings.get("suppress_tokens", ()), *self.spare_rows] or None
        if sampling is not None:
            options |= {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(prompt_seed(sampling.seed if sampling else 0, prompt))
            try:
                output = self.generator.generate(
                    input_ids,
                    attention_mask=torch.ones_like(input_ids),
                    stopping_criteria=stop_sequences_criteria(self.tokenizer, list(stops), read, 1),
                    tokenizer=self.tokenizer,
                    **options,
                )
            except UserError:
                raise
            except ValueError as error:
                raise UserError(
                    f"The task's generation_kwargs {dict(settings)} are refused: {error}"
                ) from error
        return output[0, read:].tolist()
