"""Compare a backend with the float64 reference, for the tests, `auto` and `trapezia doctor`."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from trapezia.kernels.contract import Scan, ScanInputs, ScanShape, ScanState, state_shapes
from trapezia.kernels.cross_entropy import linear_cross_entropy
from trapezia.kernels.scan import scan

# The largest error allowed, as a share of a tensor's largest magnitude or of a head's norm.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# The axis along which each result has its heads, or their groups.
HEAD_AXES = {
    **dict.fromkeys(("y", "x", "z", "B", "C", "frequency"), -2),
    **dict.fromkeys(("dt", "log_decay", "trapezoid"), -1),
    **dict.fromkeys(("B_bias", "C_bias", "mimo_x", "mimo_z", "mimo_o"), 0),
}
WEIGHTS = ("B_bias", "C_bias", "D", "mimo_x", "mimo_z", "mimo_o")
SHARED_BY_HEADS = ("B", "C", "frequency")


@dataclass(frozen=True)
class Problem:
    """The description of a random scan, which `random_scan` draws."""

    shape: ScanShape
    dtype: torch.dtype = torch.float32
    initial_state: bool = False
    final_state: bool = True  # whether the final state is compared and differentiated
    resets: bool = False
    gated: bool = True
    weights: bool = True  # biases, skip and mimo weights
    per_head_frequency: bool = False
    strided: bool = False
    dt_range: tuple[float, float] = (1e-3, 1.0)
    decay_range: tuple[float, float] = (1e-2, 4.0)
    seed: int = 0


def random_scan(problem: Problem, device: torch.device | str = "cpu") -> tuple[ScanInputs, ScanState | None]:
    b, length, H, P, N, G, R, M = problem.shape
    generator = torch.Generator().manual_seed(problem.seed)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator)

    def projected(*size: int) -> Tensor:
        """A mixer rounds these to the low precision, and then activates them in fp32."""
        return normal(*size).to(problem.dtype).float()

    def log_uniform(bounds: tuple[float, float]) -> Tensor:
        return torch.empty(b, length, H).uniform_(*map(math.log, bounds), generator=generator).exp()

    dt = log_uniform(problem.dt_range)
    inputs = ScanInputs(
        x=normal(b, length, H, P).to(problem.dtype),
        B=normal(b, length, R, G, N).to(problem.dtype),
        C=normal(b, length, R, G, N).to(problem.dtype),
        dt=dt,
        log_decay=-dt * log_uniform(problem.decay_range),
        trapezoid=projected(b, length, H).sigmoid(),
    )
    if M:
        frequency = math.pi * projected(b, length, H if problem.per_head_frequency else 1, M).tanh()
        inputs = inputs._replace(frequency=frequency)
    if problem.gated:
        inputs = inputs._replace(z=normal(b, length, H, P).to(problem.dtype))
    if problem.weights:
        inputs = inputs._replace(B_bias=normal(H, R, N), C_bias=normal(H, R, N), D=normal(H))
    if problem.weights and R > 1:
        inputs = inputs._replace(mimo_x=normal(H, R, P), mimo_z=normal(H, R, P), mimo_o=normal(H, R, P))
    if problem.resets:
        resets = torch.rand(b, length, generator=generator) < 0.05
        resets[0, ::64] = True  # the first token, and where chunks meet
        inputs = inputs._replace(resets=resets)

    def place(tensor: Tensor) -> Tensor:
        tensor = tensor.to(device)
        return torch.stack([tensor, tensor], -1)[..., 1] if problem.strided else tensor

    inputs = ScanInputs._make(None if tensor is None else place(tensor) for tensor in inputs)
    if not problem.initial_state:
        return inputs, None
    return inputs, ScanState(*(place(normal(*size)) for size in state_shapes(problem.shape)))


def errors(backend: str, problem: Problem, device: torch.device | str = "cpu") -> dict[str, float]:
    """Measure the error of the output, the final state and every gradient, relative to each one's scale."""
    with torch.inference_mode(False), torch.enable_grad():
        inputs, state = random_scan(problem, device)
        found = _results(backend, problem, inputs, state)
        exact = _results("reference", problem, inputs._replace(x=inputs.x.double()), state)
    return _compare(found, exact)


def decoding_errors(backend: str, problem: Problem, device: torch.device | str = "cpu") -> dict[str, float]:
    """Measure the errors of one token from a state, for which a fused backend has its own kernel."""
    one_token = replace(problem, shape=problem.shape._replace(length=1), initial_state=True)
    scans = partial(scan, backend=backend), partial(scan, backend="reference")
    return state_errors(*scans, *random_scan(one_token, device))


@torch.no_grad()
def state_errors(tried: Scan, exact: Scan, inputs: ScanInputs, state: ScanState | None) -> dict[str, float]:
    """Measure the errors of the output and of the final state."""
    found = _outputs(*tried(inputs, state))
    wide = state and ScanState._make(part.double() for part in state)
    return _compare(found, _outputs(*exact(inputs._replace(x=inputs.x.double()), wide)))


def errors_by_head(
    tried: Scan, exact: Scan, inputs: ScanInputs, state: ScanState | None, *, apart: bool = True
) -> dict[str, float]:
    """Measure the worst head's relative L2 error, in the output and in every input's gradient.

    `tried` sees the inputs as they lie in memory. With `apart`, a head's part of a shared input's gradient
    is judged too. It is found by a pass in which only that head's output has a gradient.
    """
    heads = inputs.x.shape[2]
    with torch.no_grad():  # as in validation, which has a kernel of its own
        y, _ = tried(inputs, state)
    grad_y = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    found = _differentiate(tried, inputs, state, grad_y)
    wanted = _exact_results(exact, inputs, state, grad_y, SHARED_BY_HEADS if apart else ())
    errors = {"y without gradients": head_error(y, wanted["y"], HEAD_AXES["y"])}
    shared = {name: found[name].shape[-2] for name in SHARED_BY_HEADS if name in found}  # by their groups
    for name, tensor in found.items():
        whole = wanted[name].unflatten(-2, (shared[name], -1)).sum(-2) if name in shared else wanted[name]
        # D has one number a head, a sum that may cancel, so its heads are judged together.
        errors[name if name == "y" else f"grad {name}"] = head_error(tensor, whole, HEAD_AXES.get(name))
    if not apart:
        return errors

    parts: dict[str, list[Tensor]] = {name: [] for name in shared}
    for head, mask in enumerate(torch.eye(heads).to(y)):
        alone = _differentiate(tried, inputs, state, grad_y * mask.unsqueeze(-1))
        for name, groups in shared.items():
            parts[name].append(alone[name].select(-2, head * groups // heads))
    for name, part in parts.items():
        by_head = head_error(torch.stack(part, -2), wanted[name], HEAD_AXES[name])
        errors[f"grad {name}"] = max(errors[f"grad {name}"], by_head)
    return errors


def loss_errors(vocabulary: int, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    """Measure the errors of the loss and its gradients, whose kernel is compiled for this size and dtype."""
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(48, 32, generator=generator).to(device).requires_grad_()
    weight = (0.2 * torch.randn(vocabulary, 32, generator=generator)).to(device).requires_grad_()
    targets = torch.randint(vocabulary, (48,), generator=generator).to(device)
    weight.grad = torch.zeros_like(weight)  # training adds to it in place
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        loss = linear_cross_entropy(hidden, weight, targets, grad_in_place=True)
    plain = cross_entropy(hidden.double() @ weight.double().T, targets, reduction="sum")
    found = loss, *torch.autograd.grad(loss, hidden), weight.grad
    exact = plain, *torch.autograd.grad(plain, [hidden, weight])
    names = "loss", "loss's grad hidden", "loss's grad weight"
    return dict(zip(names, map(relative_error, found, exact), strict=True))


def head_error(found: Tensor, exact: Tensor, axis: int | None) -> float:
    """Return the largest L2 error of a head along `axis`, relative to its norm. NaN counts as infinite."""
    if found.shape != exact.shape:
        return math.inf

    def norms(tensor: Tensor) -> Tensor:
        return tensor.norm() if axis is None else tensor.movedim(axis, 0).flatten(1).norm(dim=1)

    error = norms(found.double() - exact) / norms(exact.double()).clamp(min=1e-6)
    return error.nan_to_num(math.inf, math.inf).max().item()


def relative_error(found: Tensor, exact: Tensor) -> float:
    """Return the largest error, relative to the largest exact value. NaN or a wrong shape gives infinity."""
    if found.shape != exact.shape:
        return math.inf
    error = (found.double() - exact).abs().max() / exact.abs().max().clamp(min=1e-6)
    return error.nan_to_num(math.inf, math.inf).item()


def _compare(found: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    return {name: relative_error(found[name], exact[name]) for name in exact if exact[name].numel()}


def _outputs(y: Tensor, final: ScanState | None) -> dict[str, Tensor]:
    if final is None:
        return {"y": y}
    turn = torch.stack([final.phase.cos(), final.phase.sin()])  # whole turns of the phase do not matter
    return {"y": y} | {f"final {name}": part for name, part in final._replace(phase=turn)._asdict().items()}


def _results(
    backend: str, problem: Problem, inputs: ScanInputs, state: ScanState | None
) -> dict[str, Tensor]:
    named = {**inputs._asdict(), **(state._asdict() if state else {})}
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in named.items()
        if tensor is not None and tensor.is_floating_point()
    }
    inputs = ScanInputs._make(leaves.get(name, named[name]) for name in ScanInputs._fields)
    state = state and ScanState._make(leaves[name] for name in ScanState._fields)
    y, final = scan(inputs, state, backend=backend)
    outputs = _outputs(y, final if problem.final_state else None)
    generator = torch.Generator().manual_seed(problem.seed + 1)
    # Weights that bf16 holds exactly give every dtype the same output gradient.
    loss = sum(
        (tensor * torch.randn(tensor.shape, generator=generator).bfloat16().to(tensor)).double().sum()
        for tensor in outputs.values()
    )
    grads = torch.autograd.grad([torch.as_tensor(loss)], list(leaves.values()), materialize_grads=True)
    outputs |= {f"grad {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {name: tensor.detach() for name, tensor in outputs.items()}


def _differentiate(
    scan: Scan, inputs: ScanInputs, state: ScanState | None, grad_y: Tensor
) -> dict[str, Tensor]:
    """Return y, and each input's gradient under the input's name."""
    present = ((name, tensor) for name, tensor in inputs._asdict().items() if tensor is not None)
    leaves = {name: t.detach().requires_grad_() for name, t in present if t.is_floating_point()}
    y, _ = scan(inputs._replace(**leaves), state)
    grads = torch.autograd.grad(y, list(leaves.values()), grad_y.to(y.dtype), materialize_grads=True)
    return {"y": y.detach(), **dict(zip(leaves, grads, strict=True))}


def _exact_results(
    exact: Scan, inputs: ScanInputs, state: ScanState | None, grad_y: Tensor, copied: tuple[str, ...]
) -> dict[str, Tensor]:
    """Differentiate in float64, a row at a time, with a copy of the `copied` inputs for each head."""
    heads, rows = inputs.x.shape[2], []
    for row in (slice(index, index + 1) for index in range(len(grad_y))):
        own = {}
        for name, tensor in inputs._asdict().items():
            if tensor is not None:
                tensor = tensor if name in WEIGHTS else tensor[row]
                if name in copied:
                    tensor = tensor.repeat_interleave(heads // tensor.shape[-2], -2)
                own[name] = tensor.double() if tensor.is_floating_point() else tensor
        carried = state and ScanState._make(part[row].double() for part in state)
        rows.append(_differentiate(exact, ScanInputs(**own), carried, grad_y[row]))
    results = {name: [row[name] for row in rows] for name in rows[0]}
    return {
        n: torch.stack(parts).sum(0) if n in WEIGHTS else torch.cat(parts) for n, parts in results.items()
    }
