"""What the `exact` readout costs a pretrained video model over `centre`, and what compression saves.

    python benchmarks/video_readouts.py

A pass reads a prompt of SmolVLM2 and a caption, from the clip's features to the caption's log-probabilities.
The features are random, since the time does not depend on them. The readouts take turns, in alternating
order, and the ratio is the median over the rounds. It includes merging, which is where they differ.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from trapezia.data.media.sampling import Video
from trapezia.eval.options import SubjectOptions
from trapezia.eval.pretrained import locate_checkpoint
from trapezia.eval.video.feature_cache import EncodedClip
from trapezia.eval.video.fidelity import measure_memory, time_pass
from trapezia.eval.video.options import Compression
from trapezia.eval.video.subject import VideoPrompt, open_video_subject
from trapezia.tables import Table

READOUTS = ("exact", "centre")
CAPTION = list(range(100, 132))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct", help="A SmolVLM2.")
    parser.add_argument("--frames", type=int, default=4)
    parser.add_argument("--keep", type=float, nargs="+", default=[0.5, 0.25, 0.125])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device")
    args = parser.parse_args()

    torch.manual_seed(0)
    subject = open_video_subject(
        locate_checkpoint(args.model), SubjectOptions(device=args.device), args.model
    )
    model, layout = subject.model, {"seconds": list(range(args.frames)), "duration": args.frames}
    features = torch.randn(args.frames * model.model.image_seq_len, model.config.text_config.hidden_size)
    text = subject.processor.write_prompt(layout, "Describe this video.")
    prompt = VideoPrompt(Video(Path("random")), EncodedClip(features.to(model.dtype), layout), text, "")

    def measure(compression: Compression | None) -> tuple[float, float]:
        costs = time_pass(subject, prompt, CAPTION, compression)[1]
        return costs["merging_seconds"], costs["decoder_seconds"]

    compressions = [None, *map(Compression, args.keep)]
    peaks = [f"{measure_memory(subject, prompt, each) / 1e6:.1f}" for each in compressions]  # and warm up
    plain, times = [], np.zeros((len(args.keep), len(READOUTS), args.rounds, 2))
    for turn in range(args.rounds):
        plain.append(measure(None)[1])
        for row, keep in enumerate(args.keep):
            for column in (0, 1) if turn % 2 else (1, 0):
                times[row, column, turn] = measure(Compression(keep, readout=READOUTS[column]))

    rows = [["uncompressed", "-", "-", *[f"{np.median(plain):.3f}"] * 2, "-"]]
    for keep, own in zip(args.keep, times, strict=True):
        merging, decoder = np.median(own, 1).T
        ratios = own[0].sum(1) / own[1].sum(1) - 1
        spread = f"{np.median(ratios):+.1%} ({ratios.min():+.1%} to {ratios.max():+.1%})"
        rows.append(
            [
                f"{keep:g}",
                *(f"{1e3 * each:.1f}" for each in merging),
                *(f"{each:.3f}" for each in decoder),
                spread,
            ]
        )
    rows = [[*row, peak] for row, peak in zip(rows, peaks, strict=True)]
    columns = [f"{part}, {readout}" for part in ("merging ms", "decoder s") for readout in READOUTS]
    note = f"Medians of {args.rounds} rounds, on {len(features):,} visual tokens, on {model.device}."
    print(
        Table(
            "A pass over a prompt and its caption",
            ("keep", *columns, "exact over centre", "peak MB"),
            rows,
            note,
        )
    )


if __name__ == "__main__":
    main()
