import json
import shutil
from collections import Counter

import numpy as np
import pyarrow
import pytest
import soundfile
import torch
from pyarrow import parquet
from speech_support import FIXTURES, fixture_records, tone
from support import built_recipe, take, write_jsonl, write_recipe

import batchloom
from batchloom.errors import InputError, RecipeError, StoreError

SENTENCES = fixture_records("sentences.jsonl")
DIGITS = {"kind": "speech", "path": FIXTURES / "manifest.jsonl"}
IN_ORDER = {"layout": "padded", "rows": 32, "shuffle": False}


def loader_of(folder, batch=IN_ORDER, **source):
    return batchloom.Loader(built_recipe(folder, sources={"a": {"kind": "speech", **source}}, batch=batch))


def clip(folder, name, seconds=1.0, rate=16_000, hertz=440, **fields):
    soundfile.write(folder / f"{name}.wav", tone(seconds, rate, hertz), rate)
    return {"audio_filepath": f"{name}.wav", "text": name, **fields}


def copy_sentences(folder, pattern):
    folder.mkdir(parents=True, exist_ok=True)
    for number, record in enumerate(SENTENCES):
        soundfile.write(folder / pattern.format(number), *soundfile.read(record["audio_filepath"], dtype="int16"))
    return [(number, record["text"]) for number, record in enumerate(SENTENCES)]


def nemo(folder):
    rows = copy_sentences(folder / "clips", "{}.wav")
    write_jsonl(folder / "manifest.json", [{"audio_filepath": f"clips\\{n}.wav", "text": text} for n, text in rows])
    return {"path": "data/manifest.json"}


def renamed(folder):
    rows = copy_sentences(folder, "{}.wav")
    write_jsonl(folder / "a.jsonl", [{"file": f"data/{n}.wav", "said": text, "text": "no"} for n, text in rows])
    return {"fields": {"audio_filepath": "file", "text": "said"}}


def ljspeech(folder):
    rows = copy_sentences(folder / "wavs", "LJ-{}.wav")
    (folder / "metadata.csv").write_text("".join(f'LJ-{n}|"An open quote, 1|{text}\r\n' for n, text in rows))
    (folder / "README").write_text("About")


def librispeech(folder):
    rows = copy_sentences(folder / "19" / "198", "19-198-{}.flac")
    (folder / "19/198/19-198.trans.txt").write_text("".join(f"19-198-{n} {text.upper()}\n" for n, text in rows))
    (folder / "SPEAKERS.TXT").write_text("; About\n19 | F | train")
    return {"case": "lower"}


def audio_folder(folder):
    rows = copy_sentences(folder, "{}.flac")
    (folder / "metadata.csv").write_text("file_name,transcription\n" + "".join(f"{n}.flac,{t}\n" for n, t in rows))


def barred_with_header(folder):
    rows = copy_sentences(folder, "{}.flac")
    (folder / "metadata.csv").write_text("Text|File Name\n" + "".join(f"{text}|{n}.flac\n" for n, text in rows))


def parquet_of(wrap):
    def write(folder):
        rows = [{"audio": wrap((FIXTURES / r["audio_filepath"]).read_bytes()), "text": r["text"]} for r in SENTENCES]
        folder.mkdir()
        parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train-0.parquet")

    return write


@pytest.mark.parametrize(
    "write",
    [
        *(nemo, renamed, ljspeech, librispeech, audio_folder, barred_with_header),
        *(parquet_of(bytes), parquet_of(lambda data: {"bytes": data, "path": "elsewhere.flac"})),
    ],
)
def test_every_source_format_gives_the_same_clips(tmp_path, write):
    (batch,) = loader_of(tmp_path, **{"path": "data"} | (write(tmp_path / "data") or {}))
    assert batch.texts == [record["text"] for record in SENTENCES]
    assert batch.num_targets == sum(map(len, batch.texts))
    for row, (record, blocks) in enumerate(zip(SENTENCES, batch.as_blocks(), strict=True)):
        samples = soundfile.read(record["audio_filepath"], dtype="float32")[0]
        assert batch.waveform_lengths[row] == len(samples)
        assert np.array_equal(batch.waveforms[row], np.pad(samples, (0, batch.waveforms.shape[1] - len(samples))))
        assert bytes(batch.targets[row, : batch.target_lengths[row]].tolist()).decode() == record["text"]
        assert [(block.spec.name, len(block)) for block in blocks] == [
            ("audio", len(samples)),
            ("transcript", len(record["text"])),
        ]


def test_durations_come_from_the_audio_and_an_offset_chooses_a_stretch(tmp_path):
    record = clip(tmp_path, "a", 2.0, hertz=441)
    variants = [{"duration": 0.5}, {"offset": 0.25, "duration": 0.5}, {"offset": 1.5}, {"offset": 0, "duration": 9}]
    loader = loader_of(tmp_path, path=write_jsonl(tmp_path / "a.jsonl", [record | fields for fields in variants]))
    assert loader.lengths("a").tolist() == [32_000, 8000, 8000, 32_000]
    np.testing.assert_allclose(next(iter(loader)).waveforms[1, :8000], tone(2, hertz=441)[4000:12_000], atol=1e-4)
    assert loader.built.sources["a"].notes == {"clips whose `duration` differs from their audio": 2}


def test_each_clip_is_counted_under_the_first_filter_that_it_fails(tmp_path):
    good = {"language": "en-GB", "dnsmos_mos_ovr": 4}
    records = [
        clip(tmp_path, "kept", **good),
        clip(tmp_path, "german", 0.1, 8000, language="de"),
        clip(tmp_path, "narrow", 0.1, 8000, lang="EN"),
        clip(tmp_path, "noisy", 0.1, language="en", dnsmos_mos_ovr=2),
        clip(tmp_path, "short", 0.1, **good) | {"text": ""},
        clip(tmp_path, "empty", 3, **good) | {"text": " "},
        clip(tmp_path, "long", 3, **good) | {"text": "?"},
        clip(tmp_path, "marks", **good) | {"text": "... !"},
    ]
    filters = {"allowed_languages": ["en"], "min_sample_rate": 16_000, "min_dnsmos_score": 3}
    filters |= {"min_audio_duration": 0.5, "max_audio_duration": 2}
    source = loader_of(tmp_path, path=write_jsonl(tmp_path / "a.jsonl", records), **filters).built.sources["a"]
    assert source.rejected == dict.fromkeys(
        [
            *("language not allowed", "below min_sample_rate", "below min_dnsmos_score", "below min_audio_duration"),
            *("empty transcript", "above max_audio_duration", "transcript of only punctuation"),
        ],
        1,
    )
    assert source.notes == {"kept in language en-GB": 1}


def test_bad_records_stop_the_build_at_their_line_or_are_counted(tmp_path):
    (tmp_path / "junk.wav").write_bytes(b"RIFF junk")
    good = clip(tmp_path, "good")
    changes = [{"audio_filepath": name} for name in ("gone.wav", "junk.wav", 7)] + [{"text": None}, {"offset": 5}]
    write_jsonl(tmp_path / "a.jsonl", [good, *(good | change for change in changes)])
    with pytest.raises(InputError, match=r"a\.jsonl, line 2: the audio file .*gone\.wav does not exist"):
        loader_of(tmp_path, path="a.jsonl")
    rejected = loader_of(tmp_path, path="a.jsonl", on_error="skip").built.sources["a"].rejected
    assert rejected == dict.fromkeys(
        ["missing audio", "corrupt audio", "wrong type", "missing field", "offset past the end"], 1
    )


def test_audio_without_a_listing_is_explained(tmp_path):
    copy_sentences(tmp_path / "data", "{}.wav")
    with pytest.raises(InputError, match="has no transcripts"):
        loader_of(tmp_path, path="data")


def test_a_changed_audio_file_is_noticed_and_the_store_needs_no_audio_files(tmp_path):
    (tmp_path / "data").mkdir()
    write_jsonl(tmp_path / "data/a.jsonl", [clip(tmp_path / "data", "a")])
    recipe = loader_of(tmp_path, path="data").recipe
    clip(tmp_path / "data", "a", hertz=880)
    with pytest.raises(StoreError, match="out of date"):
        batchloom.Loader(recipe)
    shutil.rmtree(tmp_path / "data")
    (batch,) = batchloom.Loader(recipe, check_inputs=False)
    np.testing.assert_allclose(batch.waveforms[0], tone(1), atol=1e-4)


def test_the_validation_share_goes_by_the_sound_alone(tmp_path):
    copies = []
    for number, record in enumerate(fixture_records()):
        soundfile.write(tmp_path / f"{number}.wav", *soundfile.read(record["audio_filepath"], dtype="int16"))
        copies.append({"audio_filepath": f"{number}.wav", "text": "other"})
    first = loader_of(tmp_path / "x", path=DIGITS["path"], validation=0.4).indices("a").tolist()
    second = loader_of(tmp_path, path=write_jsonl(tmp_path / "a.jsonl", copies), validation=0.4, sample_rate=8000)
    assert 5 < len(first) < 18 and second.indices("a").tolist() == first


def test_a_clip_longer_than_the_fixed_length_follows_overflow(tmp_path, caplog):
    write_jsonl(tmp_path / "a.jsonl", [clip(tmp_path, "short", 0.5), clip(tmp_path, "long", 2)])
    fixed = IN_ORDER | {"length": 1.25, "pad_to_length": True}
    (batch,) = loader_of(tmp_path, fixed, path="a.jsonl")
    assert (batch.waveforms.shape, batch.texts) == ((1, 20_000), ["short"])
    assert "dropped" in caplog.text
    (batch,) = loader_of(tmp_path, fixed, path="a.jsonl", overflow="truncate")
    assert (batch.waveform_lengths.tolist(), batch.truncated.tolist()) == ([8000, 20_000], [False, True])
    assert "truncated" in caplog.text
    for overflow, message in {"error": "line 2, with 2 seconds", "split": "cannot be split"}.items():
        with pytest.raises(RecipeError, match=message):
            loader_of(tmp_path, fixed, path="a.jsonl", overflow=overflow)


def test_buckets_keep_to_the_budget_on_any_ranks_and_resume_exactly(tmp_path):
    recipe = built_recipe(tmp_path, sources={"a": DIGITS}, batch={"layout": "bucketed", "max_seconds": 2})
    batches = list(batchloom.Loader(recipe))
    assert max(batch.waveforms.numel() for batch in batches) <= 32_000
    assert sorted(sample.index for batch in batches for sample in batch.samples) == list(range(20))
    loader = batchloom.Loader(recipe)
    take(loader, 2)
    ranks = len(batches) - 1  # One more than there are batches left, so the last gets a filler.
    for rank, expected in enumerate([*batches[2:], None]):
        resumed = batchloom.Loader(recipe, rank=rank, world_size=ranks)
        resumed.load_state_dict(loader.state_dict())
        (batch,) = resumed
        if expected is None:
            assert (batch.index, batch.samples, batch.waveform_lengths.tolist()) == (None, [], [0])
        else:
            assert batch.samples == expected.samples and torch.equal(batch.waveforms, expected.waveforms)


def test_weights_are_shares_of_seconds(tmp_path):
    sentences = {"kind": "speech", "path": FIXTURES / "sentences.jsonl", "weight": 0.25}
    sources = {"digits": DIGITS | {"weight": 0.75}, "sentences": sentences}
    loader = batchloom.Loader(built_recipe(tmp_path, sources=sources, batch={"layout": "padded", "rows": 8}))
    lengths = Counter()
    for batch in take(loader, 100):
        for sample in batch.samples:
            lengths[sample.source] += sample.length
    assert lengths["digits"] / lengths.total() == pytest.approx(0.75, abs=0.02)


def test_the_build_counts_clips_too_short_for_their_transcript(tmp_path, cli):
    write_jsonl(tmp_path / "a.jsonl", [clip(tmp_path, "three", 0.2), clip(tmp_path, "seven", 0.2)])
    recipe = write_recipe(tmp_path, sources={"a": {"kind": "speech", "path": "a.jsonl"}}, batch=IN_ORDER)
    status, out, _ = cli("build", recipe, "--workers", 1, "--json")
    assert status == 0
    assert '"clips with too few 40 ms frames for their transcript": 1' in json.dumps(json.loads(out))
