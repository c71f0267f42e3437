"""Tiny video models of transformers' real classes, with random weights, a tokenizer and settings."""

import json

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from support.tiny_checkpoints import prose

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
FAMILIES = ("smolvlm", "qwen2_5_vl", "qwen2_5_omni")
# The ids of these are their places here.
MARKS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<image>", "<|video_pad|>")
MARKS += ("<|audio|>", "<|audio_start|>", "<|audio_end|>", "<fake_token_around_image>", "<global-img>")
MARKS += ("<end_of_utterance>", "<|image_pad|>")
END, VISION_START, VISION_END, IMAGE, VIDEO = 1, 2, 3, 4, 5
VOCABULARY = 300
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{% if part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>{% else %}{{ part.text }}"
    "{% endif %}{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\n' }}"
)


def tiny_video_config(family, **rope):
    """Heads have 8 pairs. SmolVLM's frames are 4 × 4 tokens, and a Qwen token covers 28 × 28 pixels."""
    shared = {"initializer_range": 0.2, "intermediate_size": 24, "hidden_size": 32}
    text = shared | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": END, "pad_token_id": END}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, **rope}
    if family in ("smolvlm", "idefics3"):
        vision = shared | {
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 4,
        }
        own = {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": END}
        text |= {"model_type": "llama", "max_position_embeddings": 2048}
        return transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **own)
    text["rope_parameters"]["mrope_section"] = [2, 3, 3]
    vision = shared | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "fullatt_block_indexes": [0]}
    own = {"text_config": text, "vision_config": vision, "vision_start_token_id": VISION_START}
    if family == "qwen2_5_vl":
        own |= {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_end_token_id": VISION_END}
        return transformers.Qwen2_5_VLConfig(**own)
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8, "d_model": 8}
    own |= {"audio_config": audio | {"output_dim": 32}, "audio_start_token_id": 7, "audio_end_token_id": 8}
    own |= {"image_token_index": IMAGE, "video_token_index": VIDEO, "audio_token_index": 6}
    return transformers.Qwen2_5OmniThinkerConfig(**own, initializer_range=0.2)


def build_video_model(family, seed=0, **rope):
    """Of Qwen2.5-Omni, this is the thinker."""
    torch.manual_seed(seed)
    return transformers.AutoModelForImageTextToText.from_config(tiny_video_config(family, **rope)).eval()


def tiny_video_model(folder, family="smolvlm", seed=0):
    """Write a model's folder, laid out as on the hub."""
    model = build_video_model(family, seed)
    if family == "qwen2_5_omni":
        config = transformers.Qwen2_5OmniConfig(
            thinker_config=model.config.to_dict(), enable_audio_output=False
        )
        thinker, model = model, transformers.Qwen2_5OmniForConditionalGeneration(config)
        model.thinker.load_state_dict(thinker.state_dict())
    model.save_pretrained(folder)

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([prose(300)], VOCABULARY, special_tokens=list(MARKS), show_progress=False)
    names = {"image_token": MARKS[IMAGE]}
    if family == "smolvlm":
        settings = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}, "resample": 1}
        settings["video_sampling"] = {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 32}}
        settings["image_processor_type"] = "SmolVLMImageProcessor"
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 16}))
    else:
        names |= {"video_token": MARKS[VIDEO], "audio_token": MARKS[6], "audio_bos_token": MARKS[7]}
        names |= {"audio_eos_token": MARKS[8], "vision_bos_token": MARKS[2], "vision_eos_token": MARKS[3]}
        settings = {"min_pixels": 56 * 56, "max_pixels": 112 * 112, "patch_size": 14, "merge_size": 2}
        settings["image_processor_type"] = "Qwen2VLImageProcessor"
        settings["feature_extractor_type"] = "WhisperFeatureExtractor"
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer,
        eos_token=MARKS[END],
        pad_token=MARKS[END],
        extra_special_tokens=names,
    ).save_pretrained(folder)
    return folder
