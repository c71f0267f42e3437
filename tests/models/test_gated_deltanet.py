from functools import partial
from itertools import pairwise

import pytest
import torch

from support.tiny_models import tiny_model
from trapezia.kernels import delta_rule
from trapezia.kernels.conformance import relative_error
from trapezia.kernels.delta_rule import DeltaInputs, chunked_delta_rule, draw_trial_cases, run_packed
from trapezia.kernels.packed import find_fault, passes_trial

CPU = torch.device("cpu")


def recurrence(q, k, v, log_decay, beta, resets, state):
    """The paper's equation, S = α S (I − β k kᵀ) + β v kᵀ, a token at a time, with S as (P, N)."""
    S = v.new_zeros(len(v), v.shape[2], v.shape[3], k.shape[3]) if state is None else state.mT
    outputs = []
    for t in range(v.shape[1]):
        if resets is not None:
            S = S * ~resets[:, t, None, None, None]
        key, alpha, b = k[:, t, :, None], log_decay[:, t, :, None, None].exp(), beta[:, t, :, None, None]
        S = alpha * S @ (torch.eye(k.shape[3]) - b * key.mT @ key) + b * v[:, t, :, :, None] @ key
        outputs.append((S @ q[:, t, :, :, None]).squeeze(-1) / k.shape[3] ** 0.5)
    return torch.stack(outputs, 1), S.mT


def cases(length=150):
    """The trial's arguments: with and without resets, and with and without a state."""
    return [
        (DeltaInputs(*(None if each is None else each[:, :length] for each in inputs)), state)
        for inputs, state in draw_trial_cases(2, 8, 4, torch.float32, CPU)
    ]


@pytest.mark.parametrize("length", [1, 64, 150])
@pytest.mark.parametrize("speed", [1, 1000], ids=["slow decay", "fast decay"])
def test_chunks_give_the_output_state_and_gradients_of_the_recurrence(length, speed):
    for inputs, state in cases(length)[1::2]:
        given, results = [*inputs._replace(log_decay=speed * inputs.log_decay)[:5], state], []
        for dtype in torch.float32, torch.float64:
            *tensors, carried = leaves = [each.to(dtype, copy=True).requires_grad_() for each in given]
            if dtype == torch.float32:
                y, final = chunked_delta_rule(DeltaInputs(*tensors, inputs.resets), carried)
            else:
                y, final = recurrence(*tensors, inputs.resets, carried)
            results.append([y, final, *torch.autograd.grad(y.sin().sum() + final.sin().sum(), leaves)])
        for found, expected in zip(*results, strict=True):
            assert relative_error(found, expected) < 1e-4


@pytest.mark.slow
def test_it_is_the_layer_of_qwen3_next():
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextConfig, Qwen3NextGatedDeltaNet

    mixer = tiny_model(mixer="gated_deltanet", d_state=8).backbone.layers[0].mixer
    sizes = {"key_head_dim": 8, "value_head_dim": 16, "num_key_heads": 4, "num_value_heads": 4}
    config = Qwen3NextConfig(
        hidden_size=32, rms_norm_eps=1e-5, **{f"linear_{k}": v for k, v in sizes.items()}
    )
    qwen = Qwen3NextGatedDeltaNet(config, 0)

    def convert(ours):
        """Qwen keeps the rows of each head together."""
        ours = dict(ours)
        parts = [
            part.unflatten(0, (4, -1)) for part in ours.pop("in_proj.weight").split([32, 32, 64, 64, 4, 4])
        ]
        fused = {"in_proj_qkvz.weight": parts[:4], "in_proj_ba.weight": parts[4:]}
        return ours | {name: torch.cat(own, 1).flatten(0, 1) for name, own in fused.items()}

    qwen.load_state_dict(convert(mixer.state_dict()))
    hidden = torch.randn(2, 150, 32, generator=torch.Generator().manual_seed(0))
    ours, theirs = (hidden.clone().requires_grad_() for _ in range(2))
    found, expected = mixer(ours, None, None, None)[0], qwen(theirs)
    (found.sin().sum() + expected.sin().sum()).backward()
    gradients = convert((name, weight.grad) for name, weight in mixer.named_parameters())
    errors = [relative_error(found, expected), relative_error(ours.grad, theirs.grad)]
    errors += [relative_error(gradients[name], weight.grad) for name, weight in qwen.named_parameters()]
    print(f"Largest error: {max(errors):.1e}")
    assert max(errors) < 1e-4


def by_flas_contract(q, k, v, g, beta, *, initial_state, output_final_state, cu_seqlens=None):
    """What fla documents: with `cu_seqlens`, one row of n sequences, with n states that enter and leave."""
    if cu_seqlens is None:
        return chunked_delta_rule(DeltaInputs(q, k, v, g, beta), initial_state)
    spans = [slice(*ends) for ends in pairwise(cu_seqlens.tolist())]
    states = [None] * len(spans) if initial_state is None else initial_state.split(1)
    assert len(q) == 1 and cu_seqlens.dtype == torch.long and output_final_state
    results = [
        chunked_delta_rule(DeltaInputs(*(each[:, span] for each in (q, k, v, g, beta))), state)
        for span, state in zip(spans, states, strict=True)
    ]
    return torch.cat([y for y, _ in results], 1), torch.cat([state for _, state in results])


def test_rows_with_resets_are_packed_into_sequences():
    assert find_fault(partial(run_packed, by_flas_contract), chunked_delta_rule, cases, torch.float32) is None


@pytest.mark.parametrize(
    "wrong",
    [
        lambda inputs, state: chunked_delta_rule(inputs._replace(resets=None), state),
        lambda inputs, state: chunked_delta_rule(inputs, state if state is None else 0 * state),
        lambda inputs, state: chunked_delta_rule(inputs._replace(k=2 * inputs.k.detach() - inputs.k), state),
        lambda inputs, state: chunked_delta_rule(inputs._replace(v=torch.nan * inputs.v), state),
    ],
    ids=["resets", "state", "gradient", "nan"],
)
def test_the_trial_finds_a_wrong_kernel(wrong):
    assert "differs" in find_fault(wrong, chunked_delta_rule, cases, torch.bfloat16)


def test_rounding_to_bf16_passes_the_trial():
    drawn = partial(draw_trial_cases, 2, 8, 4, torch.bfloat16, CPU)
    assert find_fault(chunked_delta_rule, chunked_delta_rule, drawn, torch.bfloat16) is None


@pytest.mark.slow
def test_fla_is_not_trusted_where_it_cannot_run(capfd):
    drawn = partial(draw_trial_cases, 2, 8, 4, torch.bfloat16, CPU)
    assert not passes_trial("fla", delta_rule.fla_delta_rule, chunked_delta_rule, drawn, torch.bfloat16, CPU)
    assert "Not using fla: it failed a trial run" in capfd.readouterr().err


@pytest.mark.gpu
def test_fla_passes_its_trial():
    pytest.importorskip("fla")
    assert delta_rule.trusts_fla(6, 128, 256, torch.bfloat16, torch.device("cuda"))
