"""Continue a prompt, greedily or by sampling, until the end-of-text token or --max_new_tokens.

Example:
  trapezia generate runs/rotary --prompt "The harbour was" --temperature 0.8 --top_p 0.95
"""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.evaluation import add_checkpoint_flags, add_compute_flags
from trapezia.cli.result import Result
from trapezia.errors import UserError
from trapezia.eval.options import SubjectOptions
from trapezia.models.sampling import Sampling


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_checkpoint_flags(parser)
    add("--prompt", help="The text to continue. Without one, the model starts a new document.")
    add("--prompt_file", help="A text file to continue, of any length.")
    add("--max_new_tokens", type=int, default=100, help="Most tokens to add.")
    add(
        "--temperature",
        type=float,
        help="0 is greedy, the default. With --top_k or --top_p the default is 1.",
    )
    add("--top_k", type=int, default=0, help="Sample among this many likeliest tokens; 0 for all.")
    add("--top_p", type=float, default=1.0, help="Sample among the likeliest tokens that make up this share.")
    add("--seed", type=int, default=0, help="Seed of the sampling.")
    add_compute_flags(parser)


def run(args: Namespace) -> Result:
    if args.max_new_tokens < 1:
        raise UserError(f"--max_new_tokens is {args.max_new_tokens}, and must be at least 1.")
    prompt, sampling = _prompt(args), _sampling(args)

    from trapezia.eval.subject import open_subject
    from trapezia.models.generation import generate
    from trapezia.models.loading import locate

    options = SubjectOptions(
        args.tokenizer, args.backend, args.device, args.precision, trust_code=args.trust_code
    )
    subject = open_subject(locate(args.checkpoint), options, args.checkpoint)
    tokenizer = subject.tokenizer
    end = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    ids = tokenizer.encode(prompt) or end
    if unknown := sorted(symbol for symbol in set(prompt) if symbol.strip() and not tokenizer.encode(symbol)):
        raise UserError(
            f"The model's tokenizer cannot spell {' '.join(unknown[:10])}. Leave that out of the prompt."
        )
    with subject.computing():
        [new] = generate(
            subject.model,
            [ids],
            max_new_tokens=args.max_new_tokens,
            stop_tokens=end,
            sampling=sampling,
            vocab_size=tokenizer.vocab_size,
        )
    # Decoded alone, a SentencePiece continuation would lose its leading space.
    text = tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :]
    return Result({"prompt": prompt, "text": text, "tokens": new}, [prompt + text])


def _prompt(args: Namespace) -> str:
    from trapezia.data.decoding import read_text

    if args.prompt_file is None:
        return args.prompt or ""
    if args.prompt is not None:
        raise UserError("--prompt and --prompt_file both give the prompt. Keep one.")
    return read_text(Path(args.prompt_file).expanduser())


def _sampling(args: Namespace) -> Sampling | None:
    restricted = args.top_k != 0 or args.top_p != 1
    temperature = float(restricted) if args.temperature is None else args.temperature
    return Sampling(temperature, args.top_k, args.top_p, args.seed) if temperature else None
