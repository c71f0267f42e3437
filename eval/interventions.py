"""The paper's interventions on a frozen model, and the parser of the text that names one.

Each wraps a layer's scan call, `(scan, inputs, state, site) -> (y, state)`, and runs on the
model's own backend. `intervention_limits.Limited` confines any of them to layers and tokens.
"""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from trapezia.errors import UserError
from trapezia.eval.intervention_limits import Limited
from trapezia.eval.user_code import is_user_code, load_attribute
from trapezia.kernels import pieces
from trapezia.kernels.contract import Scan, ScanInputs, ScanState, get_shape, zero_state
from trapezia.models.config import ModelConfig
from trapezia.models.intervention import Intervention, Site

NAMES = ("removal", "reversal", "shuffle", "decay", "tail_b", "tail_c", "tail_both")
TAIL_TOKENS = 100


def removal(scan: Scan, inputs: ScanInputs, state: ScanState | None, site: Site) -> tuple[Tensor, ScanState]:
    """Set the frequency θ to 0, so that the phase stands still."""
    return scan(inputs._replace(frequency=torch.zeros_like(_require_frequency(inputs))), state)


def reversal(scan: Scan, inputs: ScanInputs, state: ScanState | None, site: Site) -> tuple[Tensor, ScanState]:
    """Negate the frequency θ, so that every pair turns the other way."""
    return scan(inputs._replace(frequency=-_require_frequency(inputs)), state)


@dataclass(frozen=True)
class Shuffle:
    """Deal each token's increments to the pairs in an order set by the seed, layer, head and position."""

    seed: int = 0

    def __call__(
        self, scan: Scan, inputs: ScanInputs, state: ScanState | None, site: Site
    ) -> tuple[Tensor, ScanState]:
        batch, length, heads, *_, pairs = get_shape(inputs)
        device = inputs.x.device
        # Rows at one position share their orders, which are then sorted once.
        starts = site.positions[:1] if len(set(site.positions)) == 1 else site.positions
        positions = torch.tensor(starts, device=device)[:, None] + torch.arange(length, device=device)
        token_keys = _hash(_layer_key(self.seed, site.layer) + positions)
        channels = torch.arange(heads * pairs, device=device).view(heads, pairs)
        order = _hash(token_keys[..., None, None] + channels).argsort(-1).expand(batch, -1, -1, -1)
        return scan(
            inputs._replace(frequency=_require_frequency(inputs).expand_as(order).gather(-1, order)), state
        )


@dataclass(frozen=True)
class DecayPermutation:
    """On the rotary coordinates, head h decays at the rate of head h + s, with one shift s a layer."""

    seed: int = 0

    def shift(self, layer: int, heads: int) -> int:
        return 1 + _layer_key(self.seed, layer) % (heads - 1)

    def __call__(
        self, scan: Scan, inputs: ScanInputs, state: ScanState | None, site: Site
    ) -> tuple[Tensor, ScanState]:
        _, _, heads, _, size, _, _, pairs = get_shape(inputs)
        rate = inputs.log_decay / inputs.dt.clamp(min=torch.finfo(inputs.dt.dtype).tiny)
        permuted = inputs._replace(log_decay=rate.roll(-self.shift(site.layer, heads), -1) * inputs.dt)
        if 2 * pairs == size:
            return scan(permuted, state)

        # The output is a sum over the state's coordinates, so each kind is an ungated scan of its own.
        state = state or zero_state(inputs)
        rotary, still = slice(None, pairs), slice(pairs, None)
        rotary_y, rotary_state = scan(*_select_coordinates(permuted, state, rotary))
        unturned = inputs._replace(frequency=None, D=None), state._replace(phase=state.phase[..., :0])
        still_y, still_state = scan(*_select_coordinates(*unturned, still))
        y = rotary_y.to(state.ssm.dtype) + still_y
        if inputs.z is not None:
            y = pieces.gate(y, inputs.z, inputs.mimo_z, inputs.mimo_o)
        return y.to(rotary_y.dtype), rotary_state._replace(
            ssm=_join_coordinates(rotary_state.ssm, still_state.ssm),
            key=_join_coordinates(rotary_state.key, still_state.key),
        )


@dataclass(frozen=True)
class Unrotated:
    """Use φ = 0 for the keys (B), the queries (C) or both. The phase itself keeps accumulating."""

    keys: bool
    queries: bool

    def __call__(
        self, scan: Scan, inputs: ScanInputs, state: ScanState | None, site: Site
    ) -> tuple[Tensor, ScanState]:
        state = state or zero_state(inputs)
        phase = pieces.phases(inputs, state.phase)
        k = pieces.per_head(inputs.B, inputs.B_bias, inputs.x.shape[2])
        q = pieces.per_head(inputs.C, inputs.C_bias, inputs.x.shape[2])
        k, q = k if self.keys else pieces.rotate(k, phase), q if self.queries else pieces.rotate(q, phase)
        # Each head is now a group of its own, with nothing left for the backend to add or turn.
        given = inputs._replace(
            B=k.transpose(2, 3), C=q.transpose(2, 3), B_bias=None, C_bias=None, frequency=None
        )
        y, after = scan(given, state._replace(phase=state.phase[..., :0]))
        return y, after._replace(phase=phase[:, -1].clone())


def parse_intervention(text: str, config: ModelConfig, seed: int = 0) -> Limited:
    """Read `NAME[,layers=0+4:8][,tokens=START:STOP][,seed=N]`. NAME may be `FILE.py:function`."""
    name, *settings = (part.strip() for part in text.split(","))
    options = {key.strip(): value.strip() for key, _, value in (item.partition("=") for item in settings)}
    allowed = ("layers", "tokens", "seed") if name in ("shuffle", "decay") else ("layers", "tokens")
    try:
        intervention = _find_intervention(name, _parse_seed(options.get("seed", str(seed))))
        if len(options) < len(settings) or not options.keys() <= set(allowed):
            raise UserError(
                f"{name} takes each of {', '.join(allowed)} at most once, as in {name},layers=0:2"
            )
        if reason := explain_inapplicable(name, config):
            raise UserError(reason)
        layers = _parse_layers(options["layers"], config.n_layers) if "layers" in options else None
        if set(config.scan_layers).isdisjoint(layers or range(config.n_layers)):
            raise UserError("it changes a scan, and these layers have another mixer")
        default_tokens = f"-{TAIL_TOKENS}:" if isinstance(intervention, Unrotated) else ":"
        return Limited(intervention, layers, *_parse_tokens(options.get("tokens", default_tokens)))
    except UserError as error:
        raise UserError(f"The intervention '{text}' cannot be used: {error}.") from error


def explain_inapplicable(name: str, config: ModelConfig) -> str | None:
    """Say why an intervention means nothing on this model, or return None if it applies."""
    if not config.mixer_spec.scans:
        return f"it changes a scan, and the model has {config.mixer_spec.title} instead"
    if len(config.scan_mixers) > 1:
        return f"it changes one kind of scan, and the model has {' and '.join(config.scan_mixers)}"
    if name in NAMES and config.rotary_pairs == 0:
        return "the model is not rotary, so it has no phase"
    if name == "decay" and config.n_heads == 1:
        return "the model has one head, so there is no other head's decay to take"
    if name == "shuffle" and config.rotary_pairs == 1:
        return "the model has one rotary pair, so there is nothing to shuffle"
    return None


def _find_intervention(name: str, seed: int) -> Intervention:
    known: dict[str, Intervention] = {
        "removal": removal,
        "reversal": reversal,
        "shuffle": Shuffle(seed),
        "decay": DecayPermutation(seed),
        "tail_b": Unrotated(keys=True, queries=False),
        "tail_c": Unrotated(keys=False, queries=True),
        "tail_both": Unrotated(keys=True, queries=True),
    }
    if name in known:
        return known[name]
    if not is_user_code(name):
        raise UserError(f"choose from {', '.join(NAMES)} or FILE.py:function, with options after commas")
    if not callable(function := load_attribute(name)):
        place, _, attribute = name.rpartition(":")
        raise UserError(f"{place} has no function called {attribute}")
    return function


def _parse_seed(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise UserError("the seed should be a whole number of up to 18 digits")
    return int(text)


def _parse_layers(text: str, count: int) -> frozenset[int]:
    layers: set[int] = set()
    for part in text.split("+"):
        chosen = range(0)
        if re.fullmatch(r"[0-9]+", part):
            chosen = range(int(part), int(part) + 1)
        elif match := re.fullmatch(r"([0-9]*):([0-9]*)", part):
            chosen = range(int(match[1] or 0), int(match[2] or count))
        if not chosen or chosen.stop > count:
            raise UserError(
                f"layers should be numbers from 0 to {count - 1} or ranges such as 0:{count}, joined by +"
            )
        layers.update(chosen)
    return frozenset(layers)


def _parse_tokens(text: str) -> tuple[int, int | None]:
    match = re.fullmatch(r"(-?[0-9]{1,18})?:(-?[0-9]{1,18})?", text)
    if match is None:
        raise UserError("tokens should be a range such as 1000:2000, 1000: or -100:")
    start, stop = int(match[1] or 0), int(match[2]) if match[2] else None
    if stop is not None and (stop == 0 or (stop <= start and (start < 0) == (stop < 0))):
        raise UserError(f"the range {text} holds no token")
    return start, stop


def _require_frequency(inputs: ScanInputs) -> Tensor:
    if inputs.frequency is None:
        raise UserError("The model is not rotary, so it has no phase to change.")
    return inputs.frequency


def _select_coordinates(inputs: ScanInputs, state: ScanState, part: slice) -> tuple[ScanInputs, ScanState]:
    """Make the inputs and state of an ungated scan over `part` of each half of the state's coordinates."""

    def take(tensor: Tensor) -> Tensor:
        return tensor.unflatten(-1, (2, -1))[..., part].flatten(-2)

    vectors = {name: getattr(inputs, name) for name in ("B", "C", "B_bias", "C_bias")}
    taken = {name: take(tensor) for name, tensor in vectors.items() if tensor is not None}
    ungated = inputs._replace(z=None, mimo_z=None, mimo_o=None, **taken)
    return ungated, state._replace(ssm=take(state.ssm), key=take(state.key))


def _join_coordinates(rotary: Tensor, still: Tensor) -> Tensor:
    return torch.cat([rotary.unflatten(-1, (2, -1)), still.unflatten(-1, (2, -1))], -1).flatten(-2)


def _layer_key(seed: int, layer: int) -> int:
    return int(_hash(_hash(torch.tensor(seed)) + layer))


def _hash(counters: Tensor) -> Tensor:
    """Hash each int64 counter with SplitMix64, which is one-to-one and the same on every device."""
    bits = (counters + 1) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        # torch's shift copies the sign bit, and the mask clears those copies.
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    return bits
