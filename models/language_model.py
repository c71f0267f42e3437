"""The language model: pre-norm blocks on an fp32 residual stream, and a head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trapezia.errors import UserError
from trapezia.kernels.backends import FUSED
from trapezia.kernels.contract import Scan, ScanInputs, ScanState
from trapezia.kernels.cross_entropy import linear_cross_entropy
from trapezia.kernels.linear import linear
from trapezia.models.backend import make_scan
from trapezia.models.config import ModelConfig
from trapezia.models.intervention import Intervention, Site
from trapezia.models.layers import GatedMLP, RMSNorm, upcast
from trapezia.models.media import Media, MediaEmbedding, Placement, check_media, make_placement
from trapezia.models.mixer_base import build_mixer, takes_placement
from trapezia.models.state import ModelState

EMBEDDING_STD = 0.02


class Output(NamedTuple):
    logits: Tensor | None  # (b, l, padded vocabulary); None when targets were given
    state: ModelState  # of no use after `final_state=False`
    loss: Tensor | None = None  # summed over the targets


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # drawing normals on meta imports the compiler
            nn.init.normal_(self.weight, std=EMBEDDING_STD)

    def look_up_with_grad_in_place(self, input_ids: Tensor) -> Tensor:
        """Look up rows whose gradients are added straight to `weight.grad`, sparing a whole matrix."""
        grad, ids = self.weight.grad, input_ids.flatten()
        assert grad is not None, "weight.grad must exist to be added to"

        def add_rows(grad_rows: Tensor) -> None:
            # On each device, the form that adds in a fixed order.
            if grad.is_cuda:
                grad.index_put_((ids,), grad_rows.flatten(0, -2), accumulate=True)
            else:
                grad.index_add_(0, ids, grad_rows.flatten(0, -2))

        rows = nn.functional.embedding(input_ids, self.weight.detach()).requires_grad_()
        rows.register_hook(add_rows)
        return rows


class Head(nn.Linear):
    """The output layer. It also computes the loss, as ZeRO 3 holds a weight whole only inside its module."""

    def forward(self, hidden: Tensor, targets: Tensor | None = None, **options: bool) -> Tensor:  # type: ignore[override]
        if targets is None:
            return linear(hidden, self.weight)
        return linear_cross_entropy(hidden, self.weight, targets, **options)


class Block(nn.Module):
    """A mixer and then an MLP, each after a norm and added to the (b, l, d_model) residual stream."""

    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        self.norm = RMSNorm(config.d_model)
        self.mixer = build_mixer(config, layer)
        self.takes_placement = takes_placement(type(self.mixer))
        self.has_mlp = config.mlp_width > 0
        if self.has_mlp:
            self.norm2 = RMSNorm(config.d_model)
            self.mlp = GatedMLP(config.d_model, config.mlp_width)

    def forward(
        self,
        hidden: Tensor,
        state: Any,
        resets: Tensor | None,
        scan: Scan,
        placement: Placement | None = None,
    ) -> tuple[Tensor, Any]:
        dtype = self.norm.weight.dtype
        media = (placement,) if self.takes_placement else ()  # a mixer for text alone need not
        mixed, state = self.mixer(self.norm(hidden).to(dtype), state, resets, scan, *media)
        hidden = hidden + mixed
        if self.has_mlp:
            hidden = hidden + self.mlp(self.norm2(hidden).to(dtype))
        return hidden, state


class Backbone(nn.Module):
    """A container that gives the parameters the names that they have in mamba-ssm's checkpoints."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = Embedding(config.padded_vocab_size, config.d_model)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.n_layers))
        self.norm_f = RMSNorm(config.d_model)
        self.media = MediaEmbedding(config) if config.takes_media else None


class LanguageModel(nn.Module):
    """An embedding, a stack of blocks and an output head.

    `initialise.build_model` makes one to train, and `trapezia.load` reads a trained one.
    """

    def __init__(self, config: ModelConfig, backend: str = "chunked") -> None:
        super().__init__()
        if config.vocab_size < 1:
            raise UserError("model.vocab_size is not set.")
        self.config, self.backend = config, backend
        self.activation_checkpointing = False
        self.backbone = Backbone(config)
        self.lm_head = Head(config.d_model, config.padded_vocab_size, bias=False)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    @property
    def device(self) -> torch.device:
        return self.lm_head.weight.device

    def compile_blocks(self, **options: Any) -> None:
        """Compile each block in place. Those of a kind share one graph, and parameters keep their names."""
        if options.get("backend", "inductor") == "inductor":
            # Left to itself, Inductor picks kernels by timing, and a resumed run would round otherwise.
            options = {"options": {"deterministic": True}} | options
        for block in self.backbone.layers:
            block.forward = torch.compile(block.forward, **options)

    def forward(
        self,
        input_ids: Tensor,
        state: ModelState | None = None,
        *,
        resets: Tensor | None = None,
        targets: Tensor | None = None,
        intervention: Intervention | None = None,
        media: Media | None = None,
        final_state: bool = True,
        grads_in_place: bool = False,
    ) -> Output:
        """Continue from `state` over (b, l) tokens.

        `resets` is true at the tokens that must see nothing before them. With `targets`, the token
        to predict at each position or −100, the result has the summed loss in place of the logits.

        The last two options are for training. Without `final_state`, no work goes into the state that is
        returned. With `grads_in_place`, the gradients of the embedding and the head go straight into
        their `.grad`, which must exist, and `backward` must be called on the loss as it is, unscaled.
        """
        hidden = self.embed(input_ids, media, grad_in_place=grads_in_place)
        hidden, state = self._run_blocks(hidden, state, resets, intervention, media, final_state)
        if targets is None:
            return Output(self.logits(hidden), state)
        options = {"fused": self.backend in FUSED, "grad_in_place": grads_in_place}
        return Output(None, state, self.lm_head(self._final_norm(hidden), targets, **options))

    def features(
        self,
        input_ids: Tensor,
        state: ModelState | None = None,
        *,
        resets: Tensor | None = None,
        intervention: Intervention | None = None,
        media: Media | None = None,
    ) -> tuple[Tensor, ModelState]:
        """Return the residual stream after the last block, (b, l, d_model), and the new state."""
        return self._run_blocks(self.embed(input_ids, media), state, resets, intervention, media)

    def embed(self, input_ids: Tensor, media: Media | None = None, *, grad_in_place: bool = False) -> Tensor:
        """Turn (b, l) ids, and the media tokens among them, into the (b, l, d_model) residual stream."""
        if input_ids.ndim != 2 or input_ids.numel() == 0:
            raise UserError(
                f"input_ids is {tuple(input_ids.shape)}; give (batch, length), with a token or more."
            )
        table = self.backbone.embedding
        hidden = upcast(table.look_up_with_grad_in_place(input_ids) if grad_in_place else table(input_ids))
        if media is not None:
            check_media(self.config, media, input_ids.shape)
        return hidden if self.backbone.media is None else self.backbone.media(hidden, media)

    def run_layers(
        self, hidden: Tensor, layers: range, *, intervention: Intervention | None = None
    ) -> Tensor:
        """Pass whole sequences through some of the blocks, each from a zero state."""
        for layer in layers:
            hidden, _ = self._run_block(hidden, None, None, intervention, Site(layer, (0,) * len(hidden)))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Compute (..., padded vocabulary) logits from (..., d_model) of the residual stream."""
        return self.lm_head(self._final_norm(hidden))

    def _final_norm(self, hidden: Tensor) -> Tensor:
        return self.backbone.norm_f(hidden).to(self.backbone.norm_f.weight.dtype)

    def _run_blocks(
        self,
        hidden: Tensor,
        state: ModelState | None,
        resets: Tensor | None,
        intervention: Intervention | None,
        media: Media | None,
        final_state: bool = True,
    ) -> tuple[Tensor, ModelState]:
        placement = make_placement(self.config, media, hidden)
        batch, length = hidden.shape[:2]
        carried, positions = state or ((None,) * self.config.n_layers, (0,) * batch)
        if len(positions) != batch:
            raise UserError(f"The state has {len(positions)} rows, and input_ids has {batch}.")
        layers = []
        for layer, previous in zip(range(self.config.n_layers), carried, strict=True):
            hidden, following = self._run_block(
                hidden, previous, resets, intervention, Site(layer, positions), placement, final_state
            )
            layers.append(following)
        return hidden, ModelState(tuple(layers), tuple(position + length for position in positions))

    def _run_block(
        self,
        hidden: Tensor,
        state: Any,
        resets: Tensor | None,
        intervention: Intervention | None,
        site: Site,
        placement: Placement | None = None,
        final_state: bool = True,
    ) -> tuple[Tensor, Any]:
        spec = self.config.layer_spec(site.layer)
        # An intervention or a user's mixer may carry the state from one of its scans to the next.
        final_state = final_state or intervention is not None or spec.is_own
        plain, scanned = make_scan(self.config, self.backend, final_state=final_state), False

        def intervened(inputs: ScanInputs, carried: ScanState | None) -> tuple[Tensor, ScanState]:
            nonlocal scanned
            assert intervention is not None
            scanned = True
            return intervention(plain, inputs, carried, site)

        block = self.backbone.layers[site.layer]
        arguments = hidden, state, resets, plain if intervention is None else intervened, placement
        if self.activation_checkpointing and torch.is_grad_enabled():
            result = checkpoint(
                block, *arguments, use_reentrant=False, preserve_rng_state=not spec.deterministic
            )
        else:
            result = block(*arguments)
        # Only a hybrid's other layers may pass an intervention by: it would seem to have no effect.
        if intervention and not scanned and spec.path == self.config.mixer_spec.path:
            name = self.config.layer_mixer(site.layer)
            raise UserError(f"The {name} mixer runs no scan, so there is none to change or watch.")
        return result
