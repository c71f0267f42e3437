"""The language model behind the interface of `transformers`. Importing this registers it there.

Every argument is honoured, or refused by name. Exported folders import this module by name, so it must
keep its place.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AutoConfig, AutoModelForCausalLM, Cache, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import cached_file, can_return_tuple
from transformers.utils.output_capturing import capture_outputs

from trapezia.auto_classes import MODEL_AUTO_MAP, ImportedByLoader, write_loader
from trapezia.errors import UserError
from trapezia.files import write_text
from trapezia.kernels.contract import Scan
from trapezia.models.backend import choose_backend, make_scan
from trapezia.models.checkpoint import CONFIG, MODEL, check_checkpoint
from trapezia.models.config import ModelConfig
from trapezia.models.huggingface_cache import RecurrentGenerationMixin, advance_cache, read_cache
from trapezia.models.huggingface_padding import Layout, read_layout
from trapezia.models.initialise import reset_module
from trapezia.models.language_model import Block, Embedding, Head
from trapezia.models.layers import RMSNorm, upcast
from trapezia.models.loading import MEDIA_RECIPE
from trapezia.models.media import MediaEmbedding
from trapezia.models.mixer_base import build_mixer
from trapezia.models.state import ModelState
from trapezia.models.streaming import PIECE_TOKENS
from trapezia.models.weights import EMBEDDING, HEAD

# A setting's name in transformers, and ours.
SHARED_SETTINGS = {
    "vocab_size": "padded_vocab_size",
    "tie_word_embeddings": "tie_embeddings",
    "hidden_size": "d_model",
    "num_hidden_layers": "n_layers",
}
# Arguments that can have only one value, with the reason.
FIXED_ARGUMENTS = {
    "is_causal": (True, "a recurrent model reads in one direction"),
    "output_attentions": (False, "no layer forms attention weights"),
    "output_router_logits": (False, "the model has no experts"),
}


class TrapeziaConfig(ImportedByLoader, PreTrainedConfig):
    """The config as transformers sees it.

    `model` holds the fields of `ModelConfig`, as in a checkpoint. `backend` names the scan's.
    The settings that transformers has its own names for are kept equal to those in `model`.
    """

    model_type = "trapezia"
    keys_to_ignore_at_inference: ClassVar = ["cache"]

    def __init__(
        self,
        model: dict[str, Any] | None = None,
        backend: str = "auto",
        use_cache: bool = True,
        **options: Any,
    ) -> None:
        shared = {name: options.pop(name) for name in SHARED_SETTINGS if name in options}
        super().__init__(**{"format": MODEL.name, "version": MODEL.version, **options})
        self.model, self.backend, self.use_cache = model or {}, backend, use_cache
        self.update(shared)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "model":
            config = ModelConfig(**value)
            if config.has_own_mixer:  # transformers may get here without having asked whether to trust code
                raise UserError(f"A model with the mixer {config.mixer} loads only through trapezia.load.")
            for theirs, ours in SHARED_SETTINGS.items():
                super().__setattr__(theirs, getattr(config, ours))
            self.num_attention_heads = config.n_heads  # peft's prompt tuning asks for it
        elif name == "vocab_size" and value != self.vocab_size:
            self.set_vocabulary(value, value)
        elif name in SHARED_SETTINGS and value != getattr(self, name):
            self.model = {**self.model, SHARED_SETTINGS[name]: value}
        super().__setattr__(name, value)

    def set_vocabulary(self, tokens: int, rows: int) -> None:
        """Record that the embedding has `rows` rows, of which the first `tokens` are tokens."""
        multiples = (ModelConfig(**self.model).vocab_multiple, 1, rows)
        multiple = next(each for each in multiples if tokens + -tokens % each == rows)
        self.model = {**self.model, "vocab_size": tokens, "vocab_multiple": multiple}

    def save_pretrained(self, save_directory: str | Path, *arguments: Any, **options: Any) -> None:
        self.auto_map = dict(MODEL_AUTO_MAP)
        write_loader(Path(save_directory))
        super().save_pretrained(save_directory, *arguments, **options)


class TrapeziaBlock(GradientCheckpointingLayer, Block):
    """A block that takes padded and packed rows."""

    def forward(self, hidden: Tensor, state: Any, layout: Layout, scan: Scan) -> tuple[Tensor, Any]:  # type: ignore[override]
        def read(hidden: Tensor, state: Any, resets: Tensor | None) -> tuple[Tensor, Any]:
            if self.training or torch.is_grad_enabled():
                return Block.forward(self, hidden, state, resets, scan)
            outputs = []
            for start in range(0, hidden.shape[1], PIECE_TOKENS):  # bounds the mixer's working memory
                span = slice(start, start + PIECE_TOKENS)
                cleared = None if resets is None else resets[:, span]
                output, state = Block.forward(self, hidden[:, span], state, cleared, scan)
                outputs.append(output)
            return torch.cat(outputs, dim=1), state

        return layout.run(read, hidden, state)


class TrapeziaPreTrainedModel(ImportedByLoader, PreTrainedModel):
    config_class = TrapeziaConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _input_embed_layer = "embedding"
    _no_split_modules: ClassVar = ["TrapeziaBlock"]
    _can_record_outputs: ClassVar = {"hidden_states": TrapeziaBlock}

    def __setattr__(self, name: str, value: Any) -> None:
        # peft merges an adapter into its layer's weight, and a tied layer would change with it.
        if (
            name in ("embedding", "lm_head")
            and hasattr(type(value), "merge")
            and self.config.tie_word_embeddings
        ):
            layer = value.get_base_layer()
            if layer.weight.numel():  # ZeRO 3 holds it elsewhere, and does not merge
                layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
        super().__setattr__(name, value)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Give a module's own weights their initial values, but for those that were loaded."""
        weights = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        loaded = [
            (weight, weight.clone()) for weight in weights if getattr(weight, "_is_hf_initialized", False)
        ]
        if isinstance(module, nn.Embedding):  # resizing makes a plain one
            Embedding.reset_parameters(cast(Embedding, module))
        elif weights:
            name = next((name for name, each in self.named_modules() if each is module), "")
            _draw_weights(module, ModelConfig(**self.config.model), name)
        for weight, value in loaded:
            weight.copy_(value)


class TrapeziaModel(TrapeziaPreTrainedModel):
    """The model without its head. Its weights have the names of `LanguageModel.backbone`."""

    def __init__(self, config: TrapeziaConfig) -> None:
        super().__init__(config)
        self.model_config = own = ModelConfig(**config.model)
        if own.vocab_size < 1:
            raise UserError("model.vocab_size is not set.")
        self.embedding = Embedding(own.padded_vocab_size, own.d_model)
        self.layers = nn.ModuleList(TrapeziaBlock(own, layer) for layer in range(own.n_layers))
        self.norm_f = RMSNorm(own.d_model)
        self.media = MediaEmbedding(own) if own.takes_media else None
        self.post_init()

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        seq_idx: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Return the normalised residual stream, (b, l, d_model). See `TrapeziaForCausalLM.forward`."""
        cache = _one_cache(cache, kwargs)
        _check_other_arguments(self.config, cu_seq_lens_q, kwargs)
        inputs, past = _one_input(input_ids, inputs_embeds), read_cache(cache)
        use_cache = self.config.use_cache if use_cache is None else use_cache
        layout = read_layout(
            inputs,
            past.state.positions if past.state else None,
            past.length,
            attention_mask=attention_mask,
            position_ids=position_ids,
            seq_idx=seq_idx,
            cu_seq_lens_q=cu_seq_lens_q,
            keep_trailing_padding=self.training and not use_cache,
        )
        hidden = upcast(self.embedding(inputs) if inputs_embeds is None else inputs)
        if self.media is not None:  # Its weights get gradients of zero, which DDP needs.
            hidden = self.media(hidden, None)
        scan, states = self._scan(hidden.device), []
        carried = past.state.layers if past.state else (None,) * len(self.layers)
        for block, previous in zip(self.layers, carried, strict=True):
            hidden, state = block(hidden, previous, layout, scan)
            states.append(state if use_cache else None)
        length = inputs.shape[1]
        if use_cache:
            cache = advance_cache(cache, ModelState(tuple(states), layout.seen_after(length)), length)
        hidden = self.norm_f(hidden).to(self.dtype)
        return BaseModelOutputWithPast(last_hidden_state=hidden, cache=cache if use_cache else None)

    def _scan(self, device: torch.device) -> Scan:
        autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if autocast else self.dtype
        # Any batch may be padded or packed, so the backend must take resets.
        backend = choose_backend(
            self.model_config, self.config.backend, device, dtype, training=self.training, resets=True
        )
        return make_scan(self.model_config, backend)


class TrapeziaForCausalLM(TrapeziaPreTrainedModel, RecurrentGenerationMixin):
    """The model that `AutoModelForCausalLM` loads from an exported folder."""

    accepts_loss_kwargs = True
    _tied_weights_keys: ClassVar = {HEAD: EMBEDDING}

    def __init__(self, config: TrapeziaConfig) -> None:
        super().__init__(config)
        self.backbone = TrapeziaModel(config)
        self.lm_head = Head(config.hidden_size, config.vocab_size, bias=False)
        self.media_recipe: str | None = None  # the file's text, which trapezia's commands need
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        seq_idx: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Compute logits for (b, l) `input_ids` or (b, l, d_model) `inputs_embeds` that follow `cache`.

        Padding, wherever `attention_mask` has it, changes nothing. A packed document starts where
        `position_ids` restarts, `seq_idx` changes or `cu_seq_lens_q` says, and sees nothing before it.
        `cache` may be named `past_key_values` or `cache_params`. `shift_labels` stays in `kwargs`, because
        Trainer takes every parameter with "label" in its name for a column that each batch must have.
        """
        cache = _one_cache(cache, kwargs)
        targets, count = kwargs.pop("shift_labels", None), kwargs.pop("num_items_in_batch", None)
        ignore_index = kwargs.pop("ignore_index", -100)
        marks: dict[str, Any] = {
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "seq_idx": seq_idx,
            "cu_seq_lens_q": cu_seq_lens_q,
        }
        rescale = None
        if targets is None and labels is not None:
            past = read_cache(cache)
            seen = past.state.positions if past.state else None
            starts = read_layout(_one_input(input_ids, inputs_embeds), seen, past.length, **marks).starts
            if starts is not None:  # Padding, or another document, must not predict a first token.
                counted = (labels[:, 1:] != ignore_index).sum()
                labels = labels.masked_fill(starts.to(labels.device), ignore_index)
                if count is not None:
                    # Trainer's count includes those labels, and spans batches that are not seen here. So
                    # this batch gives its true mean, weighted by its share of that count.
                    rescale = counted / (labels[:, 1:] != ignore_index).sum().clamp(min=1)
            targets = pad(labels[:, 1:], (0, 1), value=ignore_index)

        output = self.backbone(
            input_ids,
            cache=cache,
            use_cache=use_cache,
            inputs_embeds=inputs_embeds,
            return_dict=True,
            **marks,
            **kwargs,
        )
        logits, loss = self.lm_head(slice_logits_to_keep(output.last_hidden_state, logits_to_keep)), None
        if targets is not None:
            if targets.shape != logits.shape[:-1]:
                targets = slice_logits_to_keep(targets.unsqueeze(-1), logits_to_keep).squeeze(-1)
            loss = self.loss_function(
                logits=logits,
                labels=labels,
                vocab_size=logits.shape[-1],
                shift_labels=targets.contiguous(),
                num_items_in_batch=count,
                ignore_index=ignore_index,
            )
            if rescale is not None:
                loss = loss * rescale.to(loss.device)
            if self.training and (spare := self._spare_rows()) and (last := int(targets.max())) in spare:
                self._set_tokens(last + 1, spare)  # an added token that needed no resizing
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, cache=output.cache, hidden_states=output.hidden_states
        )

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
    ) -> nn.Embedding:
        spare = self._spare_rows()
        embedding = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        self._set_tokens(new_num_tokens or spare.start, spare)
        return embedding

    def _spare_rows(self) -> range:
        """Find the embedding's last rows, which are not tokens, and which `generate` suppresses."""
        suppressed, first = set(self.generation_config.suppress_tokens or ()), self.config.vocab_size
        while first - 1 in suppressed:
            first -= 1
        return range(first, self.config.vocab_size)

    def _set_tokens(self, tokens: int, formerly_spare: range) -> None:
        rows, generation = self.config.vocab_size, self.generation_config
        self.config.set_vocabulary(tokens, rows)
        kept = [key for key in generation.suppress_tokens or () if key < min(tokens, formerly_spare.start)]
        generation.suppress_tokens = [*kept, *range(tokens, rows)] or None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any) -> Any:
        """Load a folder, and check its files against their checksums, as every reader of one does."""
        place = {key: options[key] for key in ("subfolder", "revision", "cache_dir") if key in options}
        loaded = super().from_pretrained(pretrained_model_name_or_path, *arguments, **options)
        config_file = pretrained_model_name_or_path and cached_file(
            str(pretrained_model_name_or_path),
            CONFIG,
            local_files_only=True,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **place,
        )
        if config_file:
            check_checkpoint(folder := Path(config_file).parent)
            if (folder / MEDIA_RECIPE).is_file():
                model = loaded[0] if isinstance(loaded, tuple) else loaded
                model.media_recipe = (folder / MEDIA_RECIPE).read_text("utf-8")
        return loaded

    def save_pretrained(
        self, save_directory: str | Path, is_main_process: bool = True, *arguments: Any, **options: Any
    ) -> None:
        """Save a folder that is also a trapezia checkpoint."""
        head, embedding = self.lm_head, self.backbone.embedding
        if isinstance(head, nn.Linear) and isinstance(embedding, nn.Embedding):
            self.config.tie_word_embeddings &= head.weight is embedding.weight
        if self.media_recipe is not None and is_main_process:
            write_text(Path(save_directory, MEDIA_RECIPE), self.media_recipe)
        super().save_pretrained(save_directory, is_main_process, *arguments, **options)


def _draw_weights(module: nn.Module, config: ModelConfig, name: str) -> None:
    """Give initial values to the tensors that the module called `name` holds itself."""
    inside = re.search(r"layers\.(\d+)\.mixer\.?(.*)", name)
    if inside is None or config.layer_spec(int(inside[1])).meta_init:
        reset_module(module, config, name)
        return
    # Only this mixer's constructor knows them. transformers also empties the buffers that are not saved.
    new = build_mixer(config, int(inside[1])).get_submodule(inside[2])
    for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        tensor.copy_(getattr(new, key))


def _one_input(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    name, inputs, axes = (
        ("input_ids", input_ids, 2) if inputs_embeds is None else ("inputs_embeds", inputs_embeds, 3)
    )
    if inputs is None or (input_ids is not None and inputs_embeds is not None):
        raise UserError("Give exactly one of input_ids and inputs_embeds.")
    if inputs.ndim != axes or inputs.numel() == 0:
        raise UserError(
            f"{name} is {tuple(inputs.shape)}; give {axes} axes, batch first, with a token or more."
        )
    return inputs


def _one_cache(cache: Cache | None, kwargs: dict[str, Any]) -> Cache | None:
    """Return the cache, given under any of its three names. The other two are taken out of `kwargs`."""
    named = cache, kwargs.pop("past_key_values", None), kwargs.pop("cache_params", None)
    given = [each for each in named if each is not None]
    if len(given) > 1:
        raise UserError("Give only one of cache, past_key_values and cache_params.")
    return given[0] if given else None


def _check_other_arguments(
    config: TrapeziaConfig, cu_seq_lens_q: Tensor | None, kwargs: Mapping[str, Any]
) -> None:
    given = {name: value for name, value in kwargs.items() if value is not None}
    for name, (only, reason) in FIXED_ARGUMENTS.items():
        if bool(given.pop(name, getattr(config, name, only))) != only:
            raise UserError(f"{name} must be {only}: {reason}.")
    keys = given.pop("cu_seq_lens_k", None)
    if keys is not None and (cu_seq_lens_q is None or not torch.equal(keys, cu_seq_lens_q)):
        raise UserError("cu_seq_lens_k must equal cu_seq_lens_q.")
    # `capture_outputs` acts on the first. The other two only size flash attention's launch.
    if unknown := given.keys() - {"output_hidden_states", "max_length_q", "max_length_k"}:
        raise UserError(f"This model takes no {' or '.join(sorted(unknown))}. Leave it out.")


AutoConfig.register(TrapeziaConfig.model_type, TrapeziaConfig)
AutoModelForCausalLM.register(TrapeziaConfig, TrapeziaForCausalLM)
# Under label smoothing, Trainer shifts the labels only for the classes that are named here.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[TrapeziaConfig.model_type] = TrapeziaForCausalLM.__name__
