"""Check every scan back end against the float64 reference at the paper's shapes, and list what is missing.

Run it on a compute node. It exits with 1 if a kernel is wrong or fails, or if no fused back end works.

Example:
  srun --gpus 1 trapezia doctor
"""

import shutil
from dataclasses import asdict, astuple
from importlib import metadata
from itertools import chain

from jsonargparse import ArgumentParser, Namespace

from trapezia import console
from trapezia.cli.command import Result
from trapezia.errors import UserError
from trapezia.tables import Table

# Package: what needs it, and how to get it from trapezia's checkout.
PACKAGES = {
    "torch": ("everything", "pip install ."),
    "deepspeed": ("training", "pip install ."),
    "triton": ("the triton back end", "install a CUDA build of torch"),
    "mamba-ssm": ("the mamba_ssm back end", "pip install --no-build-isolation '.[cuda]'"),
    "causal-conv1d": ("Mamba-2's fused convolution", "pip install --no-build-isolation '.[cuda]'"),
    "lm-eval": ("eval tasks", "pip install '.[lm-eval]'"),
    "transformers": ("loading an exported model", "pip install '.[hf]'"),
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=str, help="cpu, cuda or cuda:N. Unset, a GPU if there is one.")
    parser.add_argument("--length", type=int, default=275, help="Tokens in each trial; it takes 16 or more.")


def run(args: Namespace) -> Result:
    import torch

    from trapezia.kernels.backends import FUSED
    from trapezia.kernels.backends import find_device_assembler as assembler_for
    from trapezia.models.diagnosis import diagnose
    from trapezia.models.loading import resolve_device

    if args.length < 1:
        raise UserError(f"--length is {args.length}, and must be at least 1.")
    device = resolve_device(args.device)
    on_gpu = device.type == "cuda"
    findings = []
    dtypes = (torch.bfloat16, torch.float32) if on_gpu else (torch.float32,)
    with console.progress("trials", None) as progress:
        for finding in chain.from_iterable(diagnose(device, dtype, args.length) for dtype in dtypes):
            findings.append(finding)
            progress.advance(note=finding.kernel)

    if any(finding.verdict in ("wrong", "failed") for finding in findings):
        healthy, advice = False, "A kernel is wrong or fails here. Do not train with it."
    elif not any(finding.kernel in FUSED and finding.verdict == "ok" for finding in findings):
        healthy, advice = False, "No fused back end works here; the table says what each lacks."
    else:
        healthy, advice = True, "Every kernel that runs here agrees with the reference."
    if not torch.cuda.is_available() and shutil.which("nvidia-smi"):
        cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "is a CPU build"
        advice += f"\nThis machine has NVIDIA's driver, yet torch sees no GPU. This torch {cause}."
    assembler = assembler_for(device)
    if assembler:
        advice += f"\nTriton assembles with ptxas {assembler.version}, {assembler.path}."
        advice += f"\nwarning: {assembler.problem}" if assembler.problem else ""

    machine = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    versions = {name: _version(name) for name in PACKAGES}
    packages = [[name, use, versions[name] or f"missing: {fix}"] for name, (use, fix) in PACKAGES.items()]
    shown = [
        Table("Packages", ["package", "needed for", "version"], packages),
        Table(f"Kernels on {machine}", ["kernel", "case", "verdict", ""], [*map(astuple, findings)], advice),
    ]
    data = {
        "healthy": healthy,
        "device": str(device),
        "packages": versions,
        "assembler": assembler and assembler._asdict(),
        "kernels": [*map(asdict, findings)],
    }
    return Result(data, shown, status=0 if healthy else 1)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
