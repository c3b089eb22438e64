"""NeMo's and Lhotse's manifests, and bucketing by their durations."""

import gzip
import json

import numpy as np
import pytest

import feedline as fl
from feedline.stages.bucket import Length
from feedline.stages.decode_audio import OpenClip
from sounds import decoded, signal, written
from support import frozen, run

RATE = 16000


@pytest.fixture
def folder(tmp_path, monkeypatch):
    samples = signal(4, channels=3)
    (tmp_path / "left.flac").write_bytes(written(samples[:, 0], format="FLAC"))
    (tmp_path / "pair.wav").write_bytes(written(samples[:, 1:]))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def manifest(lines, name="manifest.jsonl.gz"):
    with gzip.open(name, "wt") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    return fl.jsonl(name)


def recording(**changes):
    sources = [
        {"type": "file", "channels": [1, 2], "source": "pair.wav"},
        {"type": "file", "channels": [0], "source": "left.flac"},
    ]
    sizes = {"sampling_rate": RATE, "num_samples": 4 * RATE, "duration": 4.0}
    return {"id": "a", "sources": sources, **sizes, "channel_ids": [0, 1, 2], **changes}


def cut(channel=0, start=1.5, **changes):
    times = {"id": "c", "start": start, "duration": 0.5, "channel": channel}
    said = {**times, "recording_id": "a", "start": 0, "text": "some words"}
    return {**times, "supervisions": [said], "recording": recording(**changes), "type": "MonoCut"}


def test_nemos_lines_with_and_without_offsets_make_one_batch(folder):
    whole = decoded("left.flac")
    data = manifest(
        [
            {"audio_filepath": "left.flac", "duration": 3.99, "text": "all"},
            {"audio_filepath": "left.flac", "duration": 1, "offset": 2, "text": "a part"},
            {"audio_filepath": "left.flac", "duration": 1.1, "offset": 3.0, "text": "the end"},
        ]
    )
    for named in ({}, {"offset": "offset", "duration": "duration"}):
        clips = data.decode_audio("audio_filepath", rate=RATE, **named)
        (batch,) = run(clips.batch(3, pad={"audio_filepath": 0}))
        assert batch["audio_filepath_length"].tolist() == [64000, 16000, 16000]
        np.testing.assert_array_equal(batch["audio_filepath"][0], whole)
        np.testing.assert_array_equal(batch["audio_filepath"][1:, :RATE].ravel(), whole[32000:])
    several = manifest([{"audio_filepath": ["left.flac", "pair.wav"]}], "several.jsonl.gz")
    (sample,) = run(several.decode_audio("audio_filepath", mono=False))
    assert sample["audio_filepath"].shape == (64000, 3)


def test_lhotses_recordings_and_cuts(folder):
    whole = np.hstack([decoded(name, mono=False) for name in ("left.flac", "pair.wav")])
    (batch,) = run(manifest([recording()] * 2).decode_audio("sources", mono=False).batch(2))
    np.testing.assert_array_equal(batch["sources"], [whole] * 2)
    cuts = manifest([cut(0), cut(2), cut([1, 0])], "cuts.jsonl.gz")
    found = [sample["recording"] for sample in run(cuts.decode_audio("recording", mono=False))]
    assert frozen(found) == frozen([whole[24000:32000, n] for n in ([0], [2], [1, 0])])
    (batch,) = run(cuts.decode_audio("recording").batch(3))
    assert batch["supervisions"][2][0]["text"] == "some words"
    mixed = manifest([recording(), recording(channel_ids=[0])], "mixed.jsonl.gz")
    (batch,) = run(mixed.decode_audio("sources").batch(2))
    np.testing.assert_allclose(batch["sources"], [whole.mean(axis=1), whole[:, 0]], atol=1e-7)
    resampled = [{"name": "Resample", "kwargs": {"target_sampling_rate": 8000}}]
    cuts = manifest([cut(sampling_rate=8000, transforms=resampled)], "8k.jsonl.gz")
    (sample,) = run(cuts.decode_audio("recording"))
    assert (sample["recording"].shape, sample["recording_rate"]) == ((4000,), 8000)


def nemo(**fields):
    return "audio_filepath", {"audio_filepath": "left.flac", **fields}


@pytest.mark.parametrize(
    ("field", "line", "message"),
    [
        (*nemo(duration=4.3), r"given as 4\.3 s, but the file lasts 4\.000 s"),
        (*nemo(duration=2), "add an offset of 0"),
        (*nemo(duration=1.5, offset=3), r"from 3 s to 4\.5 s, but"),
        (*nemo(offset=16000), "must be in seconds"),
        (*nemo(duration=0, offset=1), "holds no samples"),
        (*nemo(duration="4.0"), "holds '4.0', and not seconds"),
        (*nemo(duration=1, offset=-1), "holds -1, and not seconds"),
        ("sources", recording(duration=5), "given as 5 s"),
        ("recording", cut(start=3.9), r"to 4\.4 s, but"),
        ("recording", cut(7), r"has the channels \[7\]"),
        ("recording", cut(transforms=[{"name": "Speed"}]), "the transform 'Speed'"),
        ("recording", cut(sources=[{"type": "command", "source": "true"}]), "may not run"),
        ("recording", cut(1, sources=[{"channels": [0, 1], "source": "left.flac"}]), "more chan"),
    ],
)
def test_a_line_that_its_file_contradicts_is_a_bad_sample(folder, field, line, message):
    with pytest.raises(fl.FeedlineError, match=f"In .*manifest.*{message}"):
        run(data := manifest([line]).decode_audio(field))
    assert run(data.filter(bool), on_error="replace") == []


def test_an_offset_beside_any_other_field_is_not_ignored(folder):
    line = {"path": "left.flac", "offset": 1, "duration": 2}
    with pytest.raises(fl.FeedlineError, match="decode_audio's offset="):
        run(fl.source([line]).decode_audio("path"))
    with pytest.raises(fl.FeedlineError, match="Pass offset='offset'"):
        run(fl.source([{**line, "duration": None}]).decode_audio("path"))
    (segment,) = run(fl.source([line]).decode_audio("path", offset="offset"))
    (cut_already,) = run(fl.source([{**line, "duration": 4}]).decode_audio("path"))
    assert (len(segment["path"]), len(cut_already["path"])) == (2 * RATE, 4 * RATE)


def test_a_mistyped_field_is_not_taken_for_a_whole_file(folder):
    data = fl.source([{"path": "left.flac", "start": 1, "seconds": 1}])
    with pytest.raises(fl.FeedlineError, match="there is no field 'offset'"):
        run(data.decode_audio("path", offset="offset"))
    with pytest.raises(fl.FeedlineError, match="there is no field 'duration'"):
        run(data.decode_audio("path", offset="start", duration="duration"))
    with pytest.raises(fl.FeedlineError, match="there is no field 'begin'"):
        run(fl.source([nemo(start=1)[1]]).decode_audio("audio_filepath", offset="begin"))
    (segment,) = run(fl.source([("left.flac", 1)]).decode_audio(0, offset=1))
    assert len(segment[0]) == 3 * RATE


@pytest.mark.parametrize("field", ["path", "audio_filepath"])
def test_nor_is_it_if_the_durations_fit_whole_files(folder, field):
    lines = [{field: "left.flac", "start": 0.125, "duration": 3.875}]
    with pytest.raises(fl.FeedlineError, match=r"no field 'strat'.*'start'.*{'strat': None"):
        run(fl.source(lines).decode_audio(field, offset="strat"))
    mixed = fl.source([*lines, {field: "left.flac", "duration": 4}])
    found = run(mixed.map(lambda line: {"start": None, **line}).decode_audio(field, offset="start"))
    whole = decoded("left.flac")
    assert frozen([each[field] for each in found]) == frozen([whole[2000:], whole])
    assert [each["start"] for each in found] == [0.125, 0]


def test_a_missing_recording_or_an_unpadded_one_gets_advice_that_fits(folder):
    with pytest.raises(fl.FeedlineError, match=r"gone\.flac does not exist.* root="):
        run(fl.source([{"path": "gone.flac"}]).decode_audio("path"))
    with pytest.raises(fl.FeedlineError, match="does not exist") as raised:
        run(fl.source([{"path": str(folder / "gone.flac")}]).decode_audio("path"))
    assert "root=" not in str(raised.value)
    clips = fl.source([nemo(offset=0, duration=d)[1] for d in (1, 1.1)])
    with pytest.raises(fl.FeedlineError, match=r"\. Pass pad={'audio_filepath': 0} to batch or b"):
        run(clips.decode_audio("audio_filepath").bucket("duration", max_total=8, max_size=2))


def bucketed(durations):
    lines = [{"audio_filepath": "left.flac", "offset": 0.5, "duration": d} for d in durations]
    clips = manifest(lines).shuffle().decode_audio("audio_filepath", rate=RATE)
    return clips.bucket("duration", max_total=8, max_size=32, pad={"audio_filepath": 0})


def test_bucketing_opens_no_file_before_its_batch_and_pads_little(folder, monkeypatch):
    opened, apply = [], OpenClip.apply
    monkeypatch.setattr(OpenClip, "apply", lambda *a: opened.extend(a[2]) or apply(*a))
    data = bucketed(np.random.default_rng(0).uniform(0.2, 2, 20_000).round(2).tolist())
    with fl.Loader(data, workers=0) as loader:
        assert len(loader) > 2000
        assert not opened
        batches = [loader.batch_at(step) for step in range(0, 200, 25)]
    assert len(opened) == sum(len(batch["duration"]) for batch in batches)
    heard = sum(batch["audio_filepath_length"].sum() for batch in batches)
    assert heard / sum(batch["audio_filepath"].size for batch in batches) > 0.95


@pytest.mark.parametrize(
    ("text", "block"), [("", 512), ("word " * 2000, 256)], ids=["short", "long"]
)
def test_only_short_lines_are_measured_in_large_blocks(text, block, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.planning.survey._MEASURE_REQUESTS", 1)
    sizes, apply = [], Length.apply
    monkeypatch.setattr(Length, "apply", lambda *a: sizes.append(len(a[2])) or apply(*a))
    line = json.dumps({"audio_filepath": "gone.wav", "duration": 1, "text": text})
    (path := tmp_path / "manifest.jsonl").write_text(f"{line}\n" * 512)
    clips = fl.jsonl(path).decode_audio("audio_filepath")
    assert len(clips.bucket("duration", max_total=8, max_size=8)) == 64
    assert max(sizes) == block


@pytest.mark.parametrize("wrong", [9, -1, 10**30, float("nan"), None, "1"])
def test_bucket_names_the_line_whose_duration_it_cannot_use(folder, wrong):
    with pytest.raises(fl.FeedlineError, match="line 3 of"):
        run(bucketed([1, 1.5, wrong] + [1.5] * 300))
