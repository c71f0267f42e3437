"""`eval fidelity`: how far compression moves a video model from itself. It needs no labels.

The uncompressed model captions each clip. The compressed model then reads that caption, and its prediction of
each token is compared with the uncompressed model's.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trapezia import console
from trapezia.data.media.parts import VIDEO_SUFFIXES, guess_media_type
from trapezia.data.sources import make_absolute
from trapezia.errors import UserError
from trapezia.eval.evaluator import Evaluator, list_files
from trapezia.eval.job import Job, Summary, in_batches, spread
from trapezia.eval.options import limit_setting
from trapezia.eval.results import Record, fingerprint
from trapezia.eval.statistics import Interval, holm, mean_interval
from trapezia.eval.video.options import Compression, VideoOptions, keep_setting, readouts_setting
from trapezia.readouts import Readout
from trapezia.settings import setting
from trapezia.tables import Table

if TYPE_CHECKING:
    from torch import Tensor

    from trapezia.data.media.sampling import Video
    from trapezia.eval.subject import Subject
    from trapezia.eval.video.subject import VideoPrompt, VideoSubject

FEW_CLIPS = 20


@dataclass(frozen=True, kw_only=True)
class FidelityOptions(VideoOptions):
    data: tuple[str, ...] = setting(..., "Video files, or folders or globs of them.")
    frame_rate: float | None = setting(
        None, "Also read each folder of images as a clip, with this many frames a second.", gt=0
    )
    keep: tuple[str, ...] = keep_setting("0.5", "0.25", "0.125")
    readouts: tuple[Readout, ...] = readouts_setting("exact", "centre")
    prompt: str = setting("Describe this video.", "What the model is asked about each clip.")
    caption_tokens: int = setting(32, "The most tokens of a caption.", ge=1)
    limit: int | None = limit_setting("clips")


def _make_job(options: FidelityOptions, subject: Subject) -> Job[Video]:
    import torch

    from trapezia.data.media.sampling import check_videos
    from trapezia.eval.video.subject import VideoSubject

    if not isinstance(subject, VideoSubject):
        raise UserError(
            f"fidelity compresses a pretrained video model, and {subject.provenance['source']} is one of "
            "trapezia's own. Name a transformers model, such as HuggingFaceTB/SmolVLM2-256M-Video-Instruct."
        )
    # Clips are known by their contents, so a copy is not a second sample, and files may move.
    listed = spread(_list_clips(options), options.limit)
    clips = dict(reversed([*zip(check_videos(listed), listed, strict=True)]))
    if copies := len(listed) - len(clips):
        console.warn(f"Copies of other clips are left out ({copies:,}).")
    # Times and memory are part of the result, so those of one device must not stand for another's.
    device = subject.model.device
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return Job(
        evaluator="fidelity",
        name="fidelity",
        protocol=options.video_protocol
        | {"prompt": options.prompt, "caption_tokens": options.caption_tokens, "device": machine},
        data={
            "source": [str(make_absolute(each)) for each in options.data],
            "fingerprint": fingerprint(sorted(clips)),
        },
        batches=in_batches(sorted(clips.items(), key=lambda clip: clip[1].path), 1),
        measure=partial(_measure_clips, options),
        summarise=partial(_summarise, options, machine),
        limit=options.limit,
    )


def _list_clips(options: FidelityOptions) -> list[Video]:
    """A file that is named is a video unless its extension says otherwise. In a folder it must say so."""
    from trapezia.data.media.sampling import Video

    clips, others = [], 0
    for place in options.data:
        if not (files := list_files(place)):
            raise UserError(f"--data {place} holds no file. Name videos, or folders or globs of them.")
        is_named = make_absolute(place).is_file()
        for path in map(Path.absolute, files):
            kind = guess_media_type(path)
            if path.suffix.lower() in VIDEO_SUFFIXES.split() or (is_named and kind == "video"):
                clips.append(Video(path))
            elif is_named and len(options.data) == 1:  # Several may be a glob that the shell has expanded.
                raise UserError(
                    f"--data {place} is {'an image' if kind == 'image' else kind}, and not a video."
                )
            elif kind == "image" and options.frame_rate:
                clips.append(Video(path.parent, frame_rate=options.frame_rate))
            else:
                others += 1
    if not clips:
        raise UserError(
            f"--data {' '.join(options.data)} holds no video.",
            "If its images are the frames of clips, give their --frame_rate.",
        )
    if others:
        console.log(f"Files that are not videos are left out ({others:,}).")
    return list(dict.fromkeys(clips))


# Measuring


def _measure_clips(options: FidelityOptions, subject: Any, videos: list[Video]) -> list[Record]:
    return [_measure_clip(options, subject, video) for video in videos]


def _measure_clip(options: FidelityOptions, subject: VideoSubject, video: Video) -> Record:
    prompt = subject.make_prompt(video, options.prompt, options)
    caption = subject.generate_tokens(prompt, None, options.caption_tokens)

    def warm_up(compression: Compression | None) -> int:
        # A GPU chooses its kernels at the first pass of each length, which would count against one readout.
        if subject.model.device.type == "cuda":
            with subject.compressing(compression, prompt.clip):
                subject.predict_tokens(prompt, caption)
        return measure_memory(subject, prompt, compression)

    peak = warm_up(None)
    reference, costs = time_pass(subject, prompt, caption, None)
    peaks: dict[str, int] = {}
    passes: dict[str, dict[str, Record]] = {}
    for (readout, keep), compression in options.compressions.items():
        if keep not in peaks:
            peaks[keep] = warm_up(compression)
        found, own_costs = time_pass(subject, prompt, caption, compression)
        passes.setdefault(readout, {})[keep] = {
            "kl": max((reference.exp() * (reference - found)).sum(1).mean().item(), 0.0),
            "agreement": (reference.argmax(1) == found.argmax(1)).double().mean().item(),
            "peak_bytes": peaks[keep],
            **own_costs,
        }
    return {
        "clip": str(video.path),
        "caption": subject.detokenise(caption),
        "tokens": len(caption),
        "uncompressed": costs | {"peak_bytes": peak},
        "passes": passes,
    }


def measure_memory(subject: VideoSubject, prompt: VideoPrompt, compression: Compression | None) -> int:
    """Count the peak bytes of starting an answer: the prefill, its cache, and one step of decoding.

    On a CPU the counting is slow, so this pass is not timed. It warms the timed ones up.
    """
    from trapezia.peak_memory import peak_bytes

    return peak_bytes(partial(subject.generate_tokens, prompt, compression, 2), subject.model.device)


def time_pass(
    subject: VideoSubject, prompt: VideoPrompt, caption: list[int], compression: Compression | None
) -> tuple[Tensor, dict[str, float]]:
    """Predict the caption's tokens. Also give the seconds before the decoder and from there on."""
    import torch

    times, device = [], subject.model.device

    def note_time(*_: object) -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter())

    with ExitStack() as stack:
        aperture = stack.enter_context(subject.compressing(compression))
        stack.enter_context(subject.decoder.register_forward_pre_hook(note_time))  # after Aperture's own
        note_time()
        found = subject.predict_tokens(prompt, caption)
        note_time()
    merging, decoding = np.diff(times).tolist()
    kept = aperture.kept_tokens[0] if aperture else prompt.visual_tokens
    return found, {"visual_tokens": kept, "merging_seconds": merging, "decoder_seconds": decoding}


# Summarising


def _summarise(options: FidelityOptions, machine: str, records: list[Record], _folder: Path) -> Summary:
    def tabulate(compute: Callable[[str, str], Any]) -> dict[str, dict[str, Any]]:
        return {
            readout: {keep: compute(readout, keep) for keep in options.keep} for readout in options.readouts
        }

    gather = partial(_gather, records)
    kl = tabulate(lambda *pair: mean_interval(gather("kl", *pair)).clipped(0.0, np.inf))
    agreement = tabulate(lambda *pair: mean_interval(gather("agreement", *pair)).clipped(0.0, 1.0))
    first, differences = options.readouts[0], _compare_readouts(options, records)
    costs = {"uncompressed": _summarise_costs([record["uncompressed"] for record in records])}
    for keep in options.keep:
        costs[keep] = _summarise_costs(
            [each[keep] for record in records for each in record["passes"].values()]
        )
    data = {
        "clips": len(records),
        "policy": options.policy,
        "kl": tabulate(lambda readout, keep: kl[readout][keep].estimate),
        "agreement": tabulate(lambda readout, keep: agreement[readout][keep].estimate),
        "intervals": {
            "kl": tabulate(lambda readout, keep: _list_bounds(kl[readout][keep])),
            "agreement": tabulate(lambda readout, keep: _list_bounds(agreement[readout][keep])),
        },
        "differences": [
            {"readout": readout, "minus": first, "keep": keep, **asdict(change)}
            for (readout, keep), change in differences.items()
        ],
        "decoder_seconds": tabulate(lambda *pair: float(gather("decoder_seconds", *pair).mean())),
        "costs": costs,
        "device": machine,
    }
    rows = [
        [
            keep,
            readout,
            kl[readout][keep].text(".4f"),
            agreement[readout][keep].scaled(100).text(".1f"),
            *_format_difference(differences.get((readout, keep))),
        ]
        for readout, keep in options.compressions
    ]
    columns = "keep", "readout", "KL, nats a token", "same top token, %", f"KL minus {first}'s", "Holm's p"
    note = f"Means over {len(records):,} clip{'s' * (len(records) > 1)}, with 95% intervals."
    note += " So few clips say little about a ranking." * (len(records) < FEW_CLIPS)
    title = f"Distance from the uncompressed model, under the {options.policy} policy"
    return Summary(data, [Table(title, columns, rows, note), _tabulate_costs(costs, machine)])


def _gather(records: list[Record], name: str, readout: str, keep: str) -> np.ndarray:
    """Gather one figure of each clip."""
    return np.array([record["passes"][readout][keep][name] for record in records])


def _compare_readouts(options: FidelityOptions, records: list[Record]) -> dict[tuple[str, str], Interval]:
    """Pair each readout's KL with the first readout's, by readout and share. The p-values are Holm's."""
    first, *others = options.readouts
    whole = np.array([record["uncompressed"]["visual_tokens"] for record in records])
    changes = {
        (readout, keep): mean_interval(
            _gather(records, "kl", readout, keep) - _gather(records, "kl", first, keep)
        )
        for keep in options.keep
        # A share that drops nothing compares a model with itself, and would only dilute the correction.
        if (_gather(records, "visual_tokens", first, keep) < whole).any()
        for readout in others
    }
    corrected = zip(changes, holm([each.p_value for each in changes.values()]), strict=True)
    return {pair: replace(changes[pair], p_value=p_value) for pair, p_value in corrected}


def _summarise_costs(passes: list[Record]) -> dict[str, float]:
    names = "visual_tokens", "merging_seconds", "decoder_seconds"
    means = {name: float(np.mean([each[name] for each in passes])) for name in names}
    return means | {"peak_bytes": max(each["peak_bytes"] for each in passes)}


def _list_bounds(interval: Interval) -> list[float | None] | None:
    return None if interval.low is None else [interval.low, interval.high]


def _format_difference(change: Interval | None) -> tuple[str, str]:
    if change is None:
        return "-", "-"
    return change.text("+.4f"), "-" if change.p_value is None else f"{change.p_value:.3f}"


def _tabulate_costs(costs: dict[str, dict[str, float]], machine: str) -> Table:
    rows = [
        [
            keep,
            f"{each['visual_tokens']:,.0f}",
            f"{each['merging_seconds']:.3f}",
            f"{each['decoder_seconds']:.3f}",
            f"{each['peak_bytes'] / 1e6:,.1f}",
        ]
        for keep, each in costs.items()
    ]
    note = (
        "Times are of one pass over a prompt and its caption. Merging includes preparing the prompt.\n"
        "Memory is the most that starting any caption takes, with the cache and without the weights."
    )
    columns = "keep", "visual tokens", "merging, s", "decoder, s", "peak MB"
    return Table(f"Cost by share, on {machine}", columns, rows, note)


FIDELITY = Evaluator(
    name="fidelity",
    description="""Measure how far compressing its visual tokens moves a pretrained video model.

The figures are the KL divergence from the uncompressed model, over that model's own caption of each clip, and
how often the likeliest token stays the same. No labels are needed. Audio and images in a folder are left out.

Example:
  trapezia eval fidelity HuggingFaceTB/SmolVLM2-256M-Video-Instruct --data clips --frames 4 --keep 1 0.25""",
    options=FidelityOptions,
    job=_make_job,
    takes_video=True,
    title="Fidelity under compression",
    suits=lambda _config: False,  # It runs on no model that a study trains.
)
