"""Gradients head by head, on the inputs that a new bf16 mixer gives its scan."""

import torch

from trapezia.kernels.contract import with_uniform_dtypes
from trapezia.kernels.scan import scan
from trapezia.models.config import ModelConfig
from trapezia.models.mamba3 import Mamba3

BOUND = 0.02


@torch.no_grad()
def mixer_inputs(rank, length=256, steps=(0.01, 0.1, 1.0, 4.0), resets=(), carried=False, seed=0):
    """Inputs with a head for each Δ in `steps` and a frequency for each head, and a state if `carried`."""
    seen, heads = [], len(steps)

    def record(inputs, state):
        seen.append(with_uniform_dtypes(inputs))
        return scan(inputs, state, backend="chunked")

    starts = torch.isin(torch.arange(length), torch.tensor(resets))[None] if resets else None
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", torch.bfloat16):
        torch.manual_seed(seed)
        mixer = Mamba3(ModelConfig(d_model=32 * heads, mimo_rank=rank))
        mixer.dt_bias.copy_(torch.tensor(steps).expm1().log())
        _, state = mixer(torch.randn(1, length, 32 * heads), None, None, record)
        mixer(torch.randn(1, length, 32 * heads), None, starts, record)
    frequency = seen[-1].frequency.expand(-1, -1, heads, -1).contiguous()
    return seen[-1]._replace(frequency=frequency), state if carried else None


def errors_by_head(scan, backend, inputs, state):
    """The relative L2 error of each head's gradients of the frequency and of Δ. A state is carried on."""

    def gradients(backend, inputs):
        leaves = {name: getattr(inputs, name).detach().requires_grad_() for name in ("frequency", "dt")}
        y, final = scan(inputs._replace(**leaves), state, backend=backend)
        outputs, generator = [y] if state is None else [y, final.ssm], torch.Generator().manual_seed(1)
        weights = [torch.randn(out.shape, generator=generator).bfloat16().to(out.dtype) for out in outputs]
        grads = torch.autograd.grad(outputs, list(leaves.values()), weights)
        return {
            name: grad.double().movedim(2, 0).flatten(1) for name, grad in zip(leaves, grads, strict=True)
        }

    found, exact = gradients(backend, inputs), gradients("chunked", inputs._replace(x=inputs.x.double()))
    return {name: (found[name] - exact[name]).norm(dim=1) / exact[name].norm(dim=1) for name in exact}
