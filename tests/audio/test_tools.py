"""`inspect` writes a pipeline that decodes sound, `preview` draws it, and the example learns."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.tools.inspect import run_inspect
from feedline.tools.preview import run_preview
from sounds import sound, write_classes, write_manifests, written
from support import pasted, write_tar

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "speech_ctc.py"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("sounds"), 6)
    write_manifests(Path())
    for name in ("speech.jsonl", "cuts.jsonl.gz"):
        Path(name).rename(f"recordings/{name}")
    write_tar("clips.tar", {"a.mp3": sound("mp3", 6), "a.txt": b"hi"})
    for name, duration in ("seconds", 6), ("milliseconds", 6000):
        Path(f"recordings/{name}.jsonl").write_text(
            json.dumps({"wav": "a.flac", "duration": duration})
        )
    lines = [{"wav": "a.flac", "duration": 6}, {"wav": "a.flac", "duration": 1, "offset": 2}]
    Path("recordings/mixed.jsonl").write_text("\n".join(map(json.dumps, lines)))
    Path("voices/clips").mkdir(parents=True)
    Path("voices/clips/v.wav").write_bytes(sound("wav"))
    Path("voices/train.tsv").write_text('path\tsentence\nv.wav\t"One," she said.\n')
    Path("a.m4a").write_bytes(sound("m4a", 6))
    Path("long").write_bytes(written(np.zeros(70_000), 1000))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("sounds", ["3: cat, dog, owl", "16000 Hz, mono, 0.1..0.2 s", 'fl.audio_folder("sounds")']),
        ("sounds/*/*.wav", ["The first 6", 'glob.glob("sounds/*/*.wav"']),
        ("a.m4a", ["Sound files", "16000 Hz, mono, 6 s"]),
        ("long", ["70 s", "RandomCrop(10), rate=1000)"]),
        ("clips.tar", ["sound: 16000 Hz, mono, 6 s", 'decode_audio("mp3"']),
        ("recordings/speech.jsonl", ['root="recordings"', '.bucket("duration"']),
        (
            "recordings/cuts.jsonl.gz",
            ['shuffle()\n    .decode_audio("recording"', '.bucket("duration"'],
        ),
        ("voices", ['"voices/train.tsv", quotes=False', 'rate=16000, root="voices/clips")']),
        ("recordings/seconds.jsonl", ['duration="duration"', '.bucket("duration"']),
        ("recordings/mixed.jsonl", ['{"offset": None, **line}', 'offset="offset"']),
        ("recordings/milliseconds.jsonl", ['.batch(32, pad={"wav": 0.0})']),
    ],
)
def test_the_pipeline_that_inspect_writes_gives_sound(name, said, files, capsys):
    run_inspect([name])
    output = capsys.readouterr().out
    assert all(words in output for words in said), output
    assert any(getattr(value, "dtype", None) == np.float32 for value in pasted(output).values())


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("start,end\n0.0,1.5\n4.0,4.5", '"duration": line["end"] - line["start"]'),
        ("start,duration\n0.0,1.5\n4.0,0.5", 'offset="start", duration="duration"'),
        ("onset,offset\n0.0,1.5\n4.0,4.5", 'offset="onset"'),
        ("StartTime,EndTime\n0.0,1.5\n4.0,4.5", 'offset="StartTime"'),
        ("begin_ms,end_ms\n0,1500\n4000,4500", "/ 1000"),
        ("start,end\n0,1500\n4000,4500", 'The unit of "start" and "end" is unclear'),
    ],
)
def test_a_manifests_own_times_give_segments(table, said, tmp_path, capsys):
    (tmp_path / "a.wav").write_bytes(written(whole := np.arange(6 * 16000) // 16 / 2**15))
    head, *rows = table.split()
    (tmp_path / "a.csv").write_text("\n".join([f"file,{head}", *(f"a.wav,{row}" for row in rows)]))
    run_inspect([str(tmp_path / "a.csv")])
    output = capsys.readouterr().out
    assert said in output
    batch = pasted(
        output.replace("\nimport ", "\nimport os; seconds = lambda n: n / 1000; import ")
    )
    clips = {
        size: clip[:size]
        for size, clip in zip(*map(batch.get, ["file_length", "file"]), strict=True)
    }
    assert clips[24000] == pytest.approx(whole[:24000], abs=1e-4)
    assert clips[8000] == pytest.approx(whole[64000:72000], abs=1e-4)


def test_times_are_left_alone_if_the_files_are_cut_already(tmp_path, capsys):
    (tmp_path / "a.wav").write_bytes(sound("wav", 2))
    (tmp_path / "a.jsonl").write_text(json.dumps({"file": "a.wav", "start": 30, "end": 32}))
    run_inspect([str(tmp_path / "a.jsonl")])
    assert pasted(capsys.readouterr().out)["file"].shape == (1, 32000)


def test_a_manifest_whose_files_are_elsewhere_and_a_table_of_text(tmp_path, capsys):
    for line, words in [
        ({"path": "a.wav", "offset": 1}, '"path", rate=16000)  # Its files were not found'),
        ({"path": "a.wav", "start": "0:01", "end": "0:02"}, 'seconds(line["end"])'),
        ({"path": "http://127.0.0.1/a.mp4", "start": 1, "end": 2}, "cut the videos first"),
        ({"id": "a", "content": "print(1)"}, '# .tokenize(tokenizer, "content")'),
    ]:
        (path := tmp_path / f"{len(words)}.jsonl").write_text(json.dumps(line))
        run_inspect([str(path)])
        assert words in capsys.readouterr().out


def test_a_damaged_file_and_a_folder_of_another_kind_are_named(files, capsys):
    Path("sounds/cat/00.wav").write_bytes(sound("wav")[:2000])
    run_inspect(["sounds"])
    assert "cat/00.wav" in capsys.readouterr().out.partition("Damaged")[2]
    with pytest.raises(
        fl.FeedlineError, match=r"no images, but sound files\. Use fl\.audio_folder"
    ):
        len(fl.image_folder("sounds"))


def drawn(ops, monkeypatch):
    """The first two pictures for a second of a high tone, and half a second that starts silent."""
    tone = np.sin(np.arange(16000) * 2 * np.pi * 6000 / 16000) / 2
    Path("a.wav").write_bytes(written(tone))
    Path("b.wav").write_bytes(written(tone[:8000] * (np.arange(8000) >= 4000)))
    Path("train.py").write_text(
        "import feedline as fl\n"
        f"clips = fl.source([{{'a': 'a.wav'}}, {{'a': 'b.wav'}}]).decode_audio('a', {ops})\n"
        "data = clips.map(lambda s: {'input': s['a']}).batch(2, pad={'input': 0.0})\n"
    )
    monkeypatch.setattr(sys, "path", sys.path.copy())
    run_preview("train.py:data", "out.png", None, 0, 0, 0, None)
    sheet = np.asarray(Image.open("out.png"))[8:104].mean(axis=2)
    return sheet[:, 8:264], sheet[:, 272:528]


def test_preview_draws_waveforms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = drawn("rate=16000", monkeypatch)
    assert (first < 100).all()
    heights = (second < 100).sum(axis=0)
    assert [set(heights[a:b]) for a, b in [(66, 128), (128, 256)]] == [{96}, {0}]
    assert heights[:62].max() <= 2


def test_preview_draws_spectrograms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = drawn("fl.audio.LogMel()", monkeypatch)
    assert set(first.argmax(axis=0)) <= set(range(7, 14))  # 6 kHz is a tenth from the top.
    assert second[:, :50].max() < 20
    assert (second[:, 128:] == 225).all()


def test_the_example_learns(files, start_with):
    options = ["--root", "recordings", "--epochs", 6]
    one_worker = {"LOCAL_WORLD_SIZE": "1000"}
    program = start_with("torch", EXAMPLE, "recordings/speech.jsonl", *options, env=one_worker)
    output = program.communicate()[0]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 6 and losses[-1] < losses[0] / 2, output
