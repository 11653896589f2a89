"""Writers of speech-generation datasets, made from the format's description and not from batchloom's readers."""

from pathlib import Path

import numpy as np
from support import write_jsonl

import batchloom

SPEECH = Path(__file__).parent / "fixtures" / "speech"
DIGITS = SPEECH / "manifest.jsonl"
SMALL_CODEC = {"codebooks": 2, "codebook_size": 16, "sample_rate": 8000}
MARKERS = [
    *("<|speech_start|>", "<|speech_end|>", "<|text_prompt_start|>", "<|text_prompt_end|>"),
    *("<|voice_description_start|>", "<|voice_description_end|>", "<|sound_effect_start|>", "<|sound_effect_end|>"),
]


def write_codes(folder, utterances, split="train", rank=None):
    """Write one set of ready-made files. Each utterance is (transcript or record, codes)."""
    tag = "" if rank is None else f"_{rank}"
    records = [{"wav_path": "a.wav", **({"transcript": r} if isinstance(r, str) else r)} for r, _ in utterances]
    write_jsonl(folder / f"{split}_samples{tag}.jsonl", records)
    np.array([code for _, codes in utterances for code in codes], "<i4").tofile(folder / f"{split}_codes{tag}.npy")
    starts = np.cumsum([0] + [len(codes) for _, codes in utterances])[:-1]
    np.save(folder / f"{split}_codes_index{tag}.npy", starts.astype(np.int64))
    return folder


def tts_recipe(folder, path, *, codec=None, batch=None, top=None, **source):
    """Return a dict recipe of one tts source, `voice`, read in file order."""
    return {
        "store": folder / "store",
        "codec": codec or {"codebook_size": 32},
        "sources": {"voice": {"kind": "tts", "path": path, **source}},
        "batch": batch or {"layout": "padded", "rows": 64, "shuffle": False},
        **(top or {}),
    }


def built(recipe, split="train"):
    """Return the summary of the source `voice`, and a loader."""
    summary = batchloom.build(recipe, workers=1)
    return summary.sources["voice"], batchloom.Loader(recipe, split=split)


def sample_ids(batch, tensor=None):
    values = batch.input_ids if tensor is None else tensor
    return [values[s.row, s.column : s.column + s.length].tolist() for s in batch.samples]


def sample_texts(loader):
    return [loader.tokenizer.decode(ids) for batch in loader for ids in sample_ids(batch)]


def spelt(codes):
    return "".join(f"<|s_{code}|>" for code in codes)


def head(text, description=""):
    text = f"<|text_prompt_start|>{text}<|text_prompt_end|>\n<|speech_start|>"
    if not description:
        return f"Convert the text to speech:{text}"
    return (
        f"Given the following voice description <|voice_description_start|>{description}<|voice_description_end|> "
        f"convert the text to speech:{text}"
    )


def utterance(text, codes, description=""):
    return f"{head(text, description)}{spelt(codes)}<|speech_end|>"


def save_tiny_codec(family, folder):
    """Save a random model of 16-entry codebooks, with at least 3 of them."""
    import torch
    import transformers as hf

    seanet = {"num_filters": 4, "hidden_size": 16, "codebook_size": 16, "sampling_rate": 8000}
    dac = {"encoder_hidden_size": 4, "decoder_hidden_size": 16, "codebook_size": 16, "n_codebooks": 3}
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    configs = {
        "encodec": lambda: hf.EncodecConfig(
            **seanet, upsampling_ratios=[8, 5, 4], target_bandwidths=[0.4, 0.8], num_lstm_layers=1
        ),
        "mimi": lambda: hf.MimiConfig(
            **seanet | small,
            upsampling_ratios=[8, 5, 2],
            num_key_value_heads=2,
            num_quantizers=4,
            codebook_dim=8,
            vector_quantization_hidden_dimension=8,
            upsample_groups=16,
        ),
        "dac": lambda: hf.DacConfig(**dac, downsampling_ratios=[4, 5, 8], sampling_rate=8000),
        "xcodec": lambda: hf.XcodecConfig(
            codebook_size=16,
            target_bandwidths=[0.4, 0.8],
            acoustic_model_config=dac | {"downsampling_ratios": [8, 5, 4, 2], "hidden_size": 16},
            semantic_model_config={"model_type": "hubert", "hidden_size": 16, "conv_dim": [8] * 7, **small},
        ),
    }
    torch.manual_seed(0)
    model = hf.AutoModel.from_config(configs[family]())
    with torch.no_grad():  # New codebooks are all zero and new weights tiny, which would give one code for any sound.
        for name, values in model.state_dict().items():
            if name.endswith((".embed", ".embed_sum", "codebook.weight")):
                values.normal_(0, 0.05)
            elif name.endswith("bias"):
                values.zero_()
    model.save_pretrained(folder)
    return model.eval()
