"""Continue a prompt, greedily or by sampling, until the end-of-text token or --max_new_tokens.

Media come before the prompt's text. The continuation is model-written.

Examples:
  trapezia generate runs/rotary --prompt "The harbour was" --temperature 0.8 --top_p 0.95
  trapezia generate runs/media --media harbour.mp4 --prompt "The clip shows"
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.flags import add_checkpoint_flags, add_compute_flags, subject_options
from trapezia.data.media.parts import MediaPart, guess_media_type, resolve_media_path
from trapezia.errors import UserError
from trapezia.models.sampling import Sampling

if TYPE_CHECKING:
    from trapezia.eval.media import LazyDocument
    from trapezia.eval.subject import Subject


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_checkpoint_flags(parser)
    add("--prompt", help="The text to continue. Without one, the model starts a new document.")
    add("--prompt_file", help="A text file to continue, of any length.")
    add("--media", nargs="+", help="Image, audio or video files, for a model that was trained on media.")
    add(
        "--data",
        help="A list of media documents or a prepared set. Its document is read up to its last clip.",
    )
    add("--document", type=int, default=0, help="Which, from 0. Of a prepared set, in its validation split.")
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
    files = [MediaPart(guess_media_type(path), path) for path in map(resolve_media_path, args.media or ())]
    if args.document < 0 or (args.document and not args.data):
        raise UserError("--document counts the documents of --data, from 0.")

    import numpy as np

    from trapezia.eval.media import laid_out, tokenised
    from trapezia.eval.subject import open_subject
    from trapezia.models.generation import generate
    from trapezia.models.loading import locate
    from trapezia.models.media import Media

    subject = open_subject(locate(args.checkpoint), subject_options(args), args.checkpoint)
    tokenizer = subject.tokenizer
    end = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    opening = [*_opening(args, subject), *tokenised(files, tokenizer, "--media")]
    ids = tokenizer.encode(prompt) or ([] if opening else end)
    if unknown := sorted(symbol for symbol in set(prompt) if symbol.strip() and not tokenizer.encode(symbol)):
        raise UserError(
            f"The model's tokenizer cannot spell {' '.join(unknown[:10])}. Leave that out of the prompt."
        )
    with subject.computing():
        row = laid_out(subject, [*opening, np.array(ids, np.int64)]) if opening else None
        [new] = generate(
            subject.model,
            [ids if row is None else row.inputs[0].tolist()],
            max_new_tokens=args.max_new_tokens,
            stop_tokens=end,
            sampling=sampling,
            vocab_size=tokenizer.vocab_size,
            media=[None if row is None else Media.of(row.media)],
        )
    # Decoded alone, a SentencePiece continuation would lose its leading space.
    text = tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :]
    return Result({"prompt": prompt, "text": text, "tokens": new}, [prompt + text])


def _opening(args: Namespace, subject: Subject) -> LazyDocument:
    """The document that --data names, to the end of its last clip."""
    from trapezia.data.manifest import is_media_dataset
    from trapezia.data.sources import Source
    from trapezia.eval.media import LazyClip, documents_of

    if not args.data:
        return []
    data = Path(args.data).expanduser() if is_media_dataset(args.data) else Source((args.data,))
    documents = documents_of(data, subject, args.document + 1)
    if len(documents) <= args.document:
        raise UserError(
            f"--document is {args.document}, and {args.data} has only {len(documents):,}, from 0."
        )
    clips = [place for place, part in enumerate(documents[-1]) if isinstance(part, LazyClip)]
    if not clips:
        raise UserError(f"Document {args.document} of {args.data} has no media. Choose another --document.")
    return documents[-1][: clips[-1] + 1]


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
