"""Our state in transformers' `Cache`, and what its `generate` may do with one."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode

from trapezia.errors import UserError
from trapezia.models.state import ModelState, select_rows


@dataclass
class StateLayer:
    """The one layer of a `Cache`, with the whole model's state. Its positions count only real tokens."""

    state: ModelState | None = None
    length: int = 0  # the columns consumed, with padding
    in_place: bool = False  # of a cache that the caller made, and so expects to be filled

    is_compileable: ClassVar = False
    is_croppable: ClassVar = False
    supports_early_init: ClassVar = False

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.state, self.length = None, 0

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.state is not None:
            rows = torch.arange(len(self.state.positions))[torch.as_tensor(indices).cpu()]
            self.state = select_rows(self.state, rows.tolist())

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.state is not None:
            self.batch_select_indices(torch.arange(len(self.state.positions)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise UserError("crop cannot take tokens out of a recurrent state. Keep the earlier cache.")


def read_cache(cache: Cache | None) -> StateLayer:
    """Return the one layer of a cache. An empty `DynamicCache` is made ready to take a state."""
    if cache is None:
        return StateLayer()
    if isinstance(cache, Cache) and len(cache.layers) == 1 and isinstance(cache.layers[0], StateLayer):
        return cache.layers[0]
    if type(cache) is not DynamicCache or cache.get_seq_length() or cache.offloading:
        raise UserError(
            f"The cache (past_key_values, cache_params) is a {type(cache).__name__} that this model cannot "
            "read. It takes one that it returned, or an empty DynamicCache. Prefix tuning, which supplies "
            "keys and values, does not apply; prompt tuning does."
        )
    cache.layers = [layer := StateLayer(in_place=True)]
    return layer


def advance_cache(cache: Cache | None, state: ModelState, length: int) -> Cache:
    """Return the cache after `length` more columns. Only one that the caller made is changed in place."""
    layer = read_cache(cache)
    if not layer.in_place:
        return Cache(layers=[StateLayer(state, layer.length + length)])
    layer.state, layer.length = state, layer.length + length
    return cache


class RecurrentGenerationMixin(GenerationMixin):
    """`generate` for a model whose cache is a `StateLayer`."""

    # Assisted decoding and prompt lookup need a state that can be rolled back.
    _supported_generation_modes = (
        GenerationMode.GREEDY_SEARCH,
        GenerationMode.SAMPLE,
        GenerationMode.BEAM_SEARCH,
        GenerationMode.BEAM_SAMPLE,
    )

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,  # by this name, `generate` knows to check its arguments against `forward`
    ) -> dict[str, Any]:
        if next_sequence_length is not None and next_sequence_length < 1:
            raise UserError(
                "The cache holds as many tokens as the input, or more. Give generate the whole text, and a "
                "cache of all but at least its last token."
            )
        kwargs.pop("tokenizer", None)  # `generate` has used it for `stop_strings`, and passes it on
        return super().prepare_inputs_for_generation(
            input_ids, next_sequence_length=next_sequence_length, inputs_embeds=inputs_embeds, **kwargs
        )

    def init_continuous_batching(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise UserError(
            "Continuous batching (generate_batch, cache_implementation='paged') needs a cache of keys and "
            "values. Use generate."
        )

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *_sizes: Any
    ) -> None:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise UserError(
                f"cache_implementation is {generation_config.cache_implementation!r}, and this model keeps "
                "its own state. Leave it out."
            )
        if generation_config.is_assistant:
            raise UserError("This model cannot be an assistant_model: its state cannot be rolled back.")
        if model_kwargs.get("cache") is None:
            model_kwargs.pop("cache", None)
            if generation_config.use_cache:
                model_kwargs["cache"] = Cache(layers=[StateLayer()])
        elif generation_config.use_cache:
            read_cache(model_kwargs["cache"])
        else:
            raise UserError("generate was given a cache and use_cache=False. Leave one of them out.")

    def _prepare_position_ids_for_generation(self, *_inputs: Any) -> None:
        """Make no position ids, since the mask says all that they would."""

    def _expand_inputs_for_generation(self, expand_size: int = 1, **inputs: Any) -> Any:
        """Start each beam or sample from its prompt's row of a given cache."""
        layer = read_cache(inputs.get("cache"))
        if expand_size > 1 and layer.state is not None:
            inputs["cache"] = Cache(layers=[replace(layer, in_place=False)])
            inputs["cache"].batch_repeat_interleave(expand_size)
        return super()._expand_inputs_for_generation(expand_size=expand_size, **inputs)
