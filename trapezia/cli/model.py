"""The commands that use a model or check the kernels: generate, export and doctor."""

from dataclasses import asdict, astuple
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result, command
from trapezia.cli.flags import add_checkpoint_flags, add_compute_flags, read_flags
from trapezia.errors import UserError
from trapezia.eval.options import SubjectOptions
from trapezia.tables import Table


def _add_generate_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_checkpoint_flags(parser)
    add("--prompt", help="The text to continue. Without one, the model starts a new document.")
    add("--prompt_file", help="A text file to continue, of any length.")
    add("--media", nargs="+", help="Image, audio or video files, for a model that was trained on media.")
    add("--data", help="A list of media documents or a prepared set. One is read up to its last clip.")
    add("--document", type=int, default=0, help="Which document, from 0. A prepared set's are held out.")
    add("--max_new_tokens", type=int, default=100, help="The most tokens to add.")
    add("--temperature", type=float, help="0 is greedy, and the default. With --top_k or --top_p it is 1.")
    add("--top_k", type=int, default=0, help="Sample among this many likeliest tokens; 0 for all.")
    add("--top_p", type=float, default=1.0, help="Sample among the likeliest tokens that make up this share.")
    add("--seed", type=int, default=0, help="Seed of the sampling.")
    add_compute_flags(parser)


@command(_add_generate_flags)
def generate(args: Namespace) -> Result:
    """Continue a prompt, greedily or by sampling, until the end-of-text token or --max_new_tokens.

    Media come before the prompt's text. The continuation is model-written.

    Examples:
      trapezia generate runs/rotary --prompt "The harbour was" --temperature 0.8 --top_p 0.95
      trapezia generate runs/media --media harbour.mp4 --prompt "The clip shows"
    """
    from trapezia.generate import continue_prompt
    from trapezia.models.generation import Sampling

    restricted = args.top_k != 0 or args.top_p != 1
    temperature = float(restricted) if args.temperature is None else args.temperature
    found = continue_prompt(
        args.checkpoint,
        _read_prompt(args),
        media=args.media or (),
        data=args.data,
        document=args.document,
        max_new_tokens=args.max_new_tokens,
        sampling=Sampling(temperature, args.top_k, args.top_p, args.seed) if temperature else None,
        options=read_flags(SubjectOptions, args),
    )
    return Result(found._asdict(), [found.prompt + found.text])


def _read_prompt(args: Namespace) -> str:
    from trapezia.data.formats import read_text

    if args.prompt_file is None:
        return args.prompt or ""
    if args.prompt is not None:
        raise UserError("--prompt and --prompt_file both give the prompt.", "Keep one.")
    return read_text(Path(args.prompt_file).expanduser())


def _add_export_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_checkpoint_flags(parser)
    add("--out", required=True, help="A new or empty folder.")
    add("--format", choices=("official", "transformers"), default="official", help="official is mamba-ssm's.")
    add(
        "--allow_softplus",
        action="store_true",
        help="Write a model with a softplus decay in the official format, for a mamba-ssm that uses it.",
    )


@command(_add_export_flags)
def export(args: Namespace) -> Result:
    """Write a checkpoint in mamba-ssm's official format, or as a folder that transformers loads.

    Example:
      trapezia export runs/rotary --format transformers --out exported/rotary
    """
    from trapezia.export import export as export_checkpoint

    out = export_checkpoint(
        args.checkpoint, args.out, args.format, tokenizer=args.tokenizer, allow_softplus=args.allow_softplus
    )
    return Result({"folder": str(out), "format": args.format}, [f"Wrote {out}"])


def _add_doctor_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=str, help="cpu, cuda or cuda:N. By default a GPU, if there is one.")
    parser.add_argument("--length", type=int, default=275, help="Tokens in each trial; it takes 16 or more.")


@command(_add_doctor_flags)
def doctor(args: Namespace) -> Result:
    """Check every scan backend against the float64 reference at the paper's shapes, and list what is missing.

    Run it on a compute node. It exits with 1 if a kernel is wrong or fails, or if no fused backend works.

    Example:
      srun --gpus 1 trapezia doctor
    """
    from trapezia.models.diagnosis import PACKAGES, check_machine

    found = check_machine(args.device, args.length)
    packages = [
        [name, use, found.versions[name] or f"missing: {fix}"] for name, (use, fix) in PACKAGES.items()
    ]
    kernels = [astuple(finding) for finding in found.findings]
    shown = [
        Table("Packages", ["package", "needed for", "version"], packages),
        Table(f"Kernels on {found.machine}", ["kernel", "case", "verdict", ""], kernels, found.advice),
    ]
    data = {
        "healthy": found.healthy,
        "device": str(found.device),
        "packages": found.versions,
        "assembler": found.assembler and found.assembler._asdict(),
        "kernels": [asdict(finding) for finding in found.findings],
    }
    return Result(data, shown, status=0 if found.healthy else 1)
