"""A pretrained video model as a `Subject`: it answers prompts about clips, under any compression.

    prompt = subject.make_prompt(Video(path), "What happens?", options)
    subject.generate_answer(prompt, Compression(keep=0.25), max_new_tokens=32)

The vision tower runs once for a clip, and the head only where its logits are read.
"""

import copy
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trapezia.data.aperture.policies import choose_groups
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.media.sampling import Video
from trapezia.data.tokenizer import encode_endings
from trapezia.errors import UserError, require
from trapezia.eval.options import SubjectOptions
from trapezia.eval.results import fingerprint
from trapezia.eval.transformers_loading import explain_loading, load_pretrained
from trapezia.eval.transformers_subject import TransformersSubject
from trapezia.eval.video.families import find_family
from trapezia.eval.video.feature_cache import EncodedClip, read_features, write_features
from trapezia.eval.video.options import Compression, VideoOptions
from trapezia.eval.video.processors import Processor
from trapezia.eval.video.wrapper import Aperture, apply_aperture
from trapezia.files import read_json
from trapezia.models.checkpoint import CONFIG

FEATURES_VERSION = 1  # Raise it when a change to decoding or to a processor changes any features.
CLIPS_IN_MEMORY = 2  # a clip and its reverse
SMALLER_CLIPS = "Ask for fewer --frames, or for a Qwen model a smaller --max_pixels."


@dataclass(frozen=True)
class VideoPrompt:
    """A clip, and the whole text of a chat about it, up to where the answer goes on."""

    video: Video
    clip: EncodedClip
    text: str
    separator: str  # what comes between the text and an answer

    @property
    def visual_tokens(self) -> int:
        return len(self.clip.features)


@dataclass(frozen=True, kw_only=True)
class VideoSubject(TransformersSubject):
    """Wherever a method takes a `compression`, None stands for the model without Aperture."""

    processor: Processor
    decoder: torch.nn.Module  # the text decoder within the model
    stop_tokens: frozenset[int]
    _recent: dict[str, EncodedClip] = field(default_factory=dict, repr=False)

    def make_prompt(
        self, video: Video, text: str, options: VideoOptions, answer_start: str = ""
    ) -> VideoPrompt:
        """Ask `text` about a clip in the model's chat template. The reply begins with `answer_start`."""
        clip = self._encode(video, options)
        chat = self.processor.write_prompt(clip.layout, text)
        # "Assistant:" is followed by a space, and "assistant\n" is not.
        separator = " " if chat[-1:].strip() else ""
        if answer_start:
            return VideoPrompt(video, clip, chat + separator + answer_start, "")
        return VideoPrompt(video, clip, chat, separator)

    def score_answers(
        self, prompt: VideoPrompt, answers: Sequence[str], compression: Compression | None
    ) -> np.ndarray:
        """Sum the negative log-likelihood of each answer. The prompt is read once."""
        spaced = [prompt.separator + answer for answer in answers]
        shared, endings = encode_endings(self._tokenise, prompt.text, spaced)
        if not all(endings):
            raise UserError(f"The model's tokenizer cannot spell the answer {answers[endings.index([])]!r}.")
        longest, nll = max(map(len, endings)), []
        with self.compressing(compression, prompt.clip):
            first, cache = self._prefill(prompt, shared, room=longest - 1)
            for ending in endings:
                rest = [self._decode(ending[:-1], copy.deepcopy(cache))] if len(ending) > 1 else []
                nll.append(-torch.cat([first, *rest]).gather(1, self._tensor(ending).T).sum().item())
        return np.array(nll)

    def generate_answer(
        self,
        prompt: VideoPrompt,
        compression: Compression | None,
        max_new_tokens: int,
        until: Callable[[str], bool] | None = None,
    ) -> str:
        """Continue the prompt greedily, and return the text. It ends early once `until` holds for it."""
        return self.detokenise(self.generate_tokens(prompt, compression, max_new_tokens, until))

    def generate_tokens(
        self,
        prompt: VideoPrompt,
        compression: Compression | None,
        max_new_tokens: int,
        until: Callable[[str], bool] | None = None,
    ) -> list[int]:
        """Continue the prompt greedily. The tokens include the one that ends the answer, if it comes."""
        tokens: list[int] = []
        with self.compressing(compression, prompt.clip):
            scores, cache = self._prefill(prompt, self._tokenise(prompt.text), room=max_new_tokens - 1)
            while len(tokens) < max_new_tokens and self.stop_tokens.isdisjoint(tokens[-1:]):
                scores = self._decode(tokens[-1:], cache) if tokens else scores
                if not scores.max().isfinite():
                    raise self.not_finite(str(prompt.video.path))
                scores[:, self._placeholders] = -math.inf  # Read again, one would stand for missing features.
                tokens.append(int(scores.argmax()))
                if until and until(self.detokenise(tokens)):
                    break
        return tokens

    def predict_tokens(self, prompt: VideoPrompt, tokens: Sequence[int]) -> Tensor:
        """Return the (tokens, vocabulary) log-probabilities before each of an answer's tokens, in one pass.

        Call it within `compressing`.
        """
        return self._prefill(prompt, [*self._tokenise(prompt.text), *tokens[:-1]], last=len(tokens))[0]

    @contextmanager
    def compressing(
        self, compression: Compression | None, clip: EncodedClip | None = None
    ) -> Iterator[Aperture | None]:
        """Apply Aperture. A `clip` remembers which tokens merge: choosing them is CPU work on any device."""
        if compression is None:
            yield None
            return
        with apply_aperture(self.model, **asdict(compression)) as aperture:
            if clip is not None:
                aperture.choose_groups = partial(_recall_groups, clip)
            yield aperture

    @contextmanager
    def computing(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except torch.OutOfMemoryError as error:  # The runner would advise a smaller batch.
            raise UserError("The device ran out of memory on one clip.", SMALLER_CLIPS) from error

    def detokenise(self, tokens: Sequence[int]) -> str:
        return self.processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def _tokenise(self, text: str) -> list[int]:
        return self.processor.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @property
    def _placeholders(self) -> list[int]:
        """The ids that stand for features, with that of this model's clips first."""
        names = dict.fromkeys([self.processor.modality, "image", "video", "audio"])
        return [id_ for name in names if (id_ := getattr(self.model.config, f"{name}_token_id", None))]

    def _prefill(
        self, prompt: VideoPrompt, ids: list[int], last: int = 1, room: int = 0
    ) -> tuple[Tensor, Any]:
        """Return the log-probabilities after each of the `last` ids, and a cache if `room` more follow."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        what = f"The prompt about {prompt.video.path}"
        self.check_length(len(ids) + room, what, SMALLER_CLIPS)
        own, *others = map(ids.count, self._placeholders)
        if own != prompt.visual_tokens or any(others):
            marks = " or ".join(self.processor.tokenizer.convert_ids_to_tokens(self._placeholders))
            raise UserError(f"{what} holds {marks} as text, which stands for media. Reword it.")
        row, device = self._tensor(ids), self.model.device
        inputs = self.processor.describe_inputs(row, prompt.clip.layout)
        features = BaseModelOutputWithPooling(pooler_output=[prompt.clip.features.to(device)])
        output = self.model.model(
            input_ids=row,
            attention_mask=torch.ones_like(row),
            mm_encoder_outputs={self.processor.modality: features},
            use_cache=room > 0,
            **{name: value.to(device) for name, value in inputs.items()},
        )
        return self._apply_head(output.last_hidden_state[0, -last:]), output.cache

    def _decode(self, tokens: list[int], cache: Any) -> Tensor:
        """Add tokens to the cache, and return the log-probabilities after each."""
        output = self.model.model(input_ids=self._tensor(tokens), cache=cache, use_cache=True)
        return self._apply_head(output.last_hidden_state[0])

    def _apply_head(self, hidden: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(hidden).double().log_softmax(-1)

    def _encode(self, video: Video, options: VideoOptions) -> EncodedClip:
        """Find a clip's features in memory or on disk, or else compute them."""
        clip_key = [video.fingerprint(), video.start or 0, video.end, video.reverse]
        model_key = [self.provenance["fingerprint"], self.provenance["transformers"], self.precision]
        key = fingerprint(
            [json.dumps([FEATURES_VERSION, clip_key, options.sampling, model_key, self.model.device.type])]
        )
        clip = self._recent.pop(key, None) or (read_features(key) if options.cache_gb else None)
        if clip is None:
            pixels, layout = self.processor.prepare_video(video, options)
            # The vision tower may take minutes over a clip that the decoder would then refuse.
            length = len(self._tokenise(self.processor.write_prompt(layout, "")))
            self.check_length(length, f"The prompt about {video.path}", SMALLER_CLIPS)
            encode = getattr(self.model, f"get_{self.processor.modality}_features")
            output = encode(**{name: value.to(self.model.device) for name, value in pixels.items()})
            clip = EncodedClip(torch.cat(list(output.pooler_output)).detach().cpu(), layout)
            write_features(key, clip, options.cache_gb * 1e9)
        self._recent[key] = clip
        for older in list(self._recent)[:-CLIPS_IN_MEMORY]:
            del self._recent[older]
        return clip


def _recall_groups(clip: EncodedClip, tokens: Tokens, policy: str, budget: int) -> Tensor:
    if (policy, budget) not in clip.groups:
        clip.groups[policy, budget] = choose_groups(tokens, policy, budget)
    return clip.groups[policy, budget]


def open_video_subject(folder: Path, options: SubjectOptions, source: str) -> VideoSubject:
    """Load the video model in a folder onto this rank's device. `source` is what the user calls it."""
    model_type = read_json(folder / CONFIG).get("model_type")
    family = find_family(model_type, source)
    if family.processor is None:
        raise UserError(
            f"{source} is a {model_type} model, which has no video processor, so evaluators cannot show it "
            "clips. trapezia.eval.video.apply_aperture works on its images."
        )
    require("av", "media")
    transformers = require("transformers", "hf")
    loaded = load_pretrained(folder, options, source, family.loader)
    with explain_loading(transformers, source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            options.tokenizer or folder, trust_remote_code=options.trust_code
        )
        processor = family.processor(folder, family(loaded.model.config).config, tokenizer)
    stored = folder / "generation_config.json"
    ends = read_json(stored).get("eos_token_id") if stored.is_file() else None
    stop_tokens = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    # The same weights see other inputs under other settings of the processor.
    preparation = json.dumps([processor.settings, processor.template], sort_keys=True)
    identity = fingerprint([loaded.provenance["fingerprint"], preparation])
    shared = vars(replace(loaded, provenance={**loaded.provenance, "fingerprint": identity}))
    decoder = getattr(loaded.model.model, family.decoder)
    return VideoSubject(**shared, processor=processor, decoder=decoder, stop_tokens=frozenset(stop_tokens))
