"""The ops, against Whisper's and Kaldi's own features."""

import numpy as np
import pytest
import soxr

import feedline as fl
from feedline.audio import LogMel, RandomCrop, RandomSpeed, SpecAugment
from sounds import decoded, signal, sound, written
from support import run


@pytest.fixture
def speech(shared_data):
    names = ("2412-153948-0000.flac", "common_voice_en_651325.mp3", "LJ002-0020.wav")
    return [shared_data / "audio" / name for name in names]


def draws(file, *ops, count=20, **options):
    data = fl.source([{"audio": file}] * count).decode_audio("audio", *ops, **options)
    return [sample["audio"] for sample in run(data)]


def kaldis(samples, rate, mels, *, high=0, **framing):
    import kaldi_native_fbank as kaldi

    options = kaldi.FbankOptions()
    options.mel_opts.num_bins, options.mel_opts.high_freq = mels, high
    for name, value in {"dither": 0, "samp_freq": rate, **framing}.items():
        setattr(options.frame_opts, name, value)
    bank = kaldi.OnlineFbank(options)
    bank.accept_waveform(rate, samples.tolist())
    bank.input_finished()
    return np.array([bank.get_frame(n) for n in range(bank.num_frames_ready)])


def test_kaldis_and_lhotses_features(speech):
    for path in speech:
        samples = decoded(path, rate=16000)
        found = decoded(path, LogMel())
        np.testing.assert_allclose(found, kaldis(samples * 32768, 16000, 80), 0, 1e-3)
        expected = kaldis(samples, 16000, 80, high=-400, snip_edges=False)
        np.testing.assert_allclose(decoded(path, LogMel("lhotse")), expected, 0, 1e-3)
    assert (found.dtype, found.flags.c_contiguous) == (np.float32, True)
    found = decoded(path, LogMel(mels=23, window=0.03, hop=0.015), rate=8000)
    framing = {"frame_length_ms": 30, "frame_shift_ms": 15}
    expected = kaldis(decoded(path, rate=8000) * 32768, 8000, 23, **framing)
    np.testing.assert_allclose(found, expected, 0, 1e-3)


WHISPER = """
import sys, numpy as np, transformers, feedline as fl
from sounds import decoded
for path, mels in zip(sys.argv[1:], (80, 128, 80)):
    extract, samples = transformers.WhisperFeatureExtractor(mels), decoded(path, rate=16000)
    found = decoded(path, fl.audio.LogMel("whisper", mels, pad_to=30, time_last=True))
    (expected,) = extract(samples, sampling_rate=16000).input_features
    np.testing.assert_allclose(found, expected, 0, 1e-3, strict=True)
    (expected,) = extract(samples, sampling_rate=16000, padding="longest").input_features
    np.testing.assert_allclose(decoded(path, fl.audio.LogMel("whisper", mels)), expected.T, 0, 1e-3)
"""


def test_whispers_features(speech, start_with, tmp_path):
    (path := tmp_path / "whisper.py").write_text(WHISPER)
    program = start_with("torch", path, *speech)
    output = program.communicate()[0]
    assert program.returncode == 0, output


def test_features_of_silence_of_several_channels_and_of_too_little():
    np.testing.assert_allclose(decoded(written(np.zeros(400)), LogMel()), [[-15.942385] * 80])
    stereo = signal(1, channels=2)
    both = decoded(written(stereo), LogMel(), mono=False)
    np.testing.assert_array_equal(both[:, 1], decoded(written(stereo[:, 1]), LogMel()))
    with pytest.raises(fl.FeedlineError, match="399 samples, too few"):
        decoded(written(np.zeros(399)), LogMel())
    with pytest.raises(fl.FeedlineError, match=r"2\.000 s, more than LogMel's pad_to=1"):
        decoded(sound("wav"), LogMel("whisper", pad_to=1))


def test_a_crop_is_from_any_place_and_a_short_clip_gets_silence():
    ramp = written(np.arange(20, dtype=np.int16), 1000)
    crops = np.array(draws(ramp, RandomCrop(0.016), count=60)) * 32768
    assert set(crops[:, 0]) == {0, 1, 2, 3, 4}
    np.testing.assert_array_equal(crops - crops[:, :1], [np.arange(16)] * 60)
    assert (decoded(ramp, RandomCrop(0.022)) * 32768).tolist() == [*range(20), 0, 0]
    assert len(decoded(ramp, RandomCrop(0.022, pad=False))) == 20


def test_speed_is_a_resampling():
    samples = decoded(file := sound("wav"))
    expected = [soxr.resample(samples, 16000 * f, 16000) for f in (0.9, 1.1)] + [samples]
    by_length = {len(each): each for each in expected}
    found = draws(file, RandomSpeed([0.9, 1.0, 1.1]))
    assert set(map(len, found)) == set(by_length)
    for each in found:
        np.testing.assert_allclose(each, by_length[len(each)], 0, 1e-5)
    tone = written(np.sin(np.arange(48000) * 2 * np.pi * 400 / 16000) / 2)
    for ops in ([RandomSpeed([1.25]), RandomCrop(1)], [RandomCrop(1.25), RandomSpeed([1.25])]):
        spectra = np.abs(np.fft.rfft(draws(tone, *ops, count=3, rate=8000)))
        np.testing.assert_allclose(spectra[:, 500], 2000, 1e-3)


def test_spec_augment_hides_whole_bands_and_frames_within_the_sound():
    plain = decoded(file := sound("wav"), padded := LogMel(pad_to=4))
    masks = SpecAugment(freq_masks=1, freq_width=10, time_masks=1, time_width=0.1)
    widths = []
    for found in draws(file, padded, masks, count=60):
        np.testing.assert_array_equal(found[198:], plain[198:])
        is_hidden = (found != plain)[:198]
        bands, frames = is_hidden.all(axis=0), is_hidden.all(axis=1)
        np.testing.assert_array_equal(is_hidden, bands | frames[:, None])
        np.testing.assert_allclose(found[:198][is_hidden], plain[:198].mean(), 1e-5)
        widths.append((bands.sum(), frames.sum()))
    assert [*np.min(widths, axis=0), *np.max(widths, axis=0)] == [0, 0, 10, 19]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: data.decode_audio("a", 16000), "16000 is not an audio op"),
        (lambda data: data.decode_audio("a", fl.image.Resize(3)), "is not an audio op"),
        (lambda data: data.decode_audio("a", SpecAugment()), "SpecAugment cannot stand"),
        (lambda data: data.decode_audio("a", LogMel(), RandomCrop(1)), "RandomCrop cannot stand"),
        (lambda data: data.decode_audio("a", LogMel("whisper"), rate=8000), "rate=16000"),
        (lambda data: data.decode_audio("a", rate=16), "rate=16 is not allowed"),
        (lambda data: data.decode_audio("a", duration=3), "Name the field"),
        (lambda data: data.batch(2).decode_audio("a"), "after batch"),
        (lambda data: RandomCrop(0), "seconds=0"),
        (lambda data: RandomSpeed(1.1), "factors=1.1"),
        (lambda data: RandomSpeed([90, 100]), "a factor=90"),
        (lambda data: LogMel(window=400), "window=400"),
        (lambda data: LogMel("librosa"), "'kaldi' or 'lhotse' or 'whisper'"),
        (lambda data: SpecAugment(time_width=1.5), "time_width=1.5"),
    ],
)
def test_mistakes_are_refused_at_their_line(make, message):
    with pytest.raises(fl.FeedlineError, match=message):
        make(fl.source([{"a": b""}]))
