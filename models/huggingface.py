"""The language model behind the interface of `transformers`. Importing this registers it there.

Exported folders import this module by name, so it must keep its place.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from trapezia.errors import UserError
from trapezia.models.backend import backend_for
from trapezia.models.config import ModelConfig
from trapezia.models.language_model import LanguageModel
from trapezia.models.state import ModelState, select_rows
from trapezia.models.streaming import stream
from trapezia.models.weights import EMBEDDING, HEAD


class TrapeziaConfig(PreTrainedConfig):
    """`model` holds the fields of `ModelConfig`, as in a checkpoint. `backend` names the scan's."""

    model_type = "trapezia"
    keys_to_ignore_at_inference: ClassVar = ["cache"]

    def __init__(self, model: dict[str, Any] | None = None, backend: str = "auto", **options: Any) -> None:
        super().__init__(**options)
        self.model, self.backend = model or {}, backend
        config = ModelConfig(**self.model)
        if config.has_own_mixer:  # transformers may get here without having asked whether to trust code
            raise UserError(f"A model with the mixer {config.mixer} loads only through trapezia.load.")
        self.vocab_size, self.tie_word_embeddings = config.padded_vocab_size, config.tie_embeddings
        self.hidden_size, self.num_hidden_layers = config.d_model, config.n_layers


@dataclass
class RecurrentCache:
    state: ModelState

    def get_seq_length(self) -> int:
        return self.state.positions[0]


@dataclass
class TrapeziaOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: RecurrentCache | None = None


class TrapeziaForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = TrapeziaConfig
    base_model_prefix = "backbone"
    _no_split_modules: ClassVar = ["Block"]
    _tied_weights_keys: ClassVar = {HEAD: EMBEDDING}
    _is_stateful = True  # a state cannot be rolled back, which assisted decoding needs

    def __init__(self, config: TrapeziaConfig) -> None:
        super().__init__(config)
        core = LanguageModel(ModelConfig(**config.model))
        # The two halves are registered and the whole is not, so the weights keep their names.
        self.backbone, self.lm_head = core.backbone, core.lm_head
        object.__setattr__(self, "core", core)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: RecurrentCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **_ignored: Any,
    ) -> TrapeziaOutput:
        """Padding on either side changes nothing: the state is reset at a row's first real token."""
        core, state = self.core, cache.state if cache else None
        core.backend = backend_for(core.config, self.config.backend, self.device, self.dtype, training=False)
        resets = None if attention_mask is None else _first_tokens(attention_mask)[:, -input_ids.shape[1] :]
        if torch.is_grad_enabled():
            hidden, state = core.features(input_ids, state, resets=resets)
        else:
            pieces = stream(core, input_ids, state, resets=resets)
            _, hidden, state = next(pieces)
            for _, piece, state in pieces:  # noqa: B007
                hidden = torch.cat([hidden[:, -logits_to_keep:], piece], dim=1)
        logits, loss = core.logits(hidden[:, -logits_to_keep:]), None
        if labels is not None:
            loss = cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return TrapeziaOutput(loss, logits, None if use_cache is False else RecurrentCache(state))

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.embedding

    def _init_weights(self, module: nn.Module) -> None:
        """Each module has initialised itself."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _reorder_cache(self, cache: RecurrentCache, beams: Tensor) -> RecurrentCache:
        return RecurrentCache(select_rows(cache.state, beams.tolist()))


def _first_tokens(attention_mask: Tensor) -> Tensor:
    real = attention_mask.bool()
    starts = real & ~pad(real[:, :-1], (1, 0))
    if (starts.sum(1) > 1).any():
        raise UserError("attention_mask has a gap. A recurrent model takes padding only at a row's ends.")
    return starts


AutoConfig.register(TrapeziaConfig.model_type, TrapeziaConfig)
AutoModelForCausalLM.register(TrapeziaConfig, TrapeziaForCausalLM)
