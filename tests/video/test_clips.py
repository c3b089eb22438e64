"""Which frames make a clip, what the ops make of them, and what `decode_video` refuses."""

import sys

import numpy as np
import pytest
from PIL import ImageOps

import feedline as fl
from support import frozen, run
from videos import assert_same, clips, encoded, plain_decode


def numbers(data, count=1, **options):
    """Of each clip's frames, which must be those that its times name."""
    frames, times = plain_decode(data)
    found = []
    for sample in clips(data, count, **options):
        found.append([int(np.abs(np.subtract(times, at)).argmin()) for at in sample["video_times"]])
        assert_same(sample["video"], [frames[n] for n in found[-1]])
    return found


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"frames": 4, "stride": 5, "clip": "center"}, [12, 17, 22, 27]),
        ({"frames": 4, "fps": 6, "clip": "center"}, [12, 17, 22, 27]),
        ({"frames": 5, "fps": 60, "clip": "center"}, [18, 18, 19, 19, 20]),
        ({"frames": 4, "clip": "uniform"}, [0, 13, 26, 39]),
        ({"frames": 1, "clip": "uniform"}, [19]),
        ({"frames": 4, "stride": 13}, [0, 13, 26, 39]),
        ({"frames": 5, "stride": 15}, [0, 15, 30, 39, 39]),
        ({"frames": 4, "fps": 1}, [0, 30, 39, 39]),
    ],
)
@pytest.mark.parametrize("container", ["mp4", "matroska"])  # Matroska rounds its times.
def test_a_clips_frames(options, expected, container):
    assert numbers(encoded("h264", container), **options) == [expected]


def test_a_short_video_is_spread_evenly_and_one_frame_is_enough():
    assert numbers(encoded(count=2), frames=6, clip="uniform") == [[0, 0, 0, 1, 1, 1]]
    assert numbers(encoded(count=1), frames=3, stride=2) == [[0, 0, 0]]


@pytest.mark.parametrize("spacing", [{"stride": 6}, {"fps": 5}])
def test_a_random_clip_starts_at_every_frame_where_it_fits(spacing):
    found = numbers(encoded("h264", "matroska"), 40, frames=7, **spacing)
    assert {tuple(each) for each in found} == {tuple(range(n, n + 37, 6)) for n in range(4)}


def test_fps_follows_the_clock_where_the_rate_varies():
    data = encoded(count=7, stamps=(0, 1, 2, 3, 30, 31, 45))
    assert numbers(data, frames=4, fps=2) == [[0, 3, 4, 6]]


OPS = [
    [fl.image.RandomResizedCrop(20), fl.image.RandomFlip()],
    [fl.image.Resize(30), fl.image.RandomCrop(33, padding=4)],
    [fl.image.RandomFlip(), fl.image.Resize(20, "bicubic")],
    [fl.image.RandAugment(), fl.image.RandomErasing(1.0)],
    [fl.image.RandomRotation(30), fl.image.ColorJitter(0.4, 0.4, 0.4, 0.1), ImageOps.invert],
    [fl.image.RandomCrop(9), fl.image.Normalize(0.5, 0.25, "float16"), fl.image.ChannelsFirst()],
]
TURNS = [(90,), (270,), (90, True), (270, True), (180,), (180, True), (0, True)]


@pytest.mark.parametrize(
    ("ops", "turn"), [*((ops, None) for ops in OPS), *((OPS[0], turn) for turn in TURNS)]
)
def test_ops_are_drawn_once_and_give_what_they_give_for_an_image(ops, turn, monkeypatch):
    from feedline.stages.decode_image import DecodeImage
    from feedline.stages.decode_video import DecodeVideo

    data = encoded(count=2, turn=turn)
    monkeypatch.setattr(DecodeVideo, "key_name", DecodeImage.key_name)
    found = np.stack([sample["video"] for sample in clips(data, 6, *ops, frames=2)])
    assert len({clip.tobytes() for clip in found}) > 1
    for number, frame in enumerate(clips(data, frames=2)[0]["video"]):
        images = run(fl.source([{"video": frame}] * 6).decode_image("video", *ops).batch(6))
        assert np.array_equal(found[:, number], images[0]["video"])


def test_a_function_that_gives_frames_of_two_sizes_makes_a_bad_sample():
    with pytest.raises(fl.FeedlineError, match="End them at one size"):
        clips(encoded(), 1, lambda image: image.crop((0, 0, 9, 1 + image.getpixel((0, 0))[0])))


def test_a_batch_has_the_clips_and_their_times_and_a_tuple_keeps_its_length():
    crop = fl.image.CenterCrop(8)
    (batch,) = run(fl.source([{"mp4": encoded()}] * 3).decode_video("mp4", crop).batch(3))
    assert {name: (each.dtype, each.shape) for name, each in batch.items()} == {
        "mp4": (np.uint8, (3, 16, 8, 8, 3)),
        "mp4_times": (np.float64, (3, 16)),
    }
    ((video, label),) = run(fl.source([(encoded(), 7)]).decode_video(0, crop))
    assert (video.shape, label) == ((16, 8, 8, 3), 7)
    unlike = fl.source([{"mp4": encoded()}, {"mp4": encoded(), "more": 1}]).decode_video("mp4")
    assert frozen(run(unlike.batch(2, collate=list))[0]) == frozen(run(unlike))
    with pytest.raises(fl.FeedlineError, match="has a field 'mp4_times'"):
        run(fl.source([{"mp4": encoded(), "mp4_times": 1}]).decode_video("mp4"))


@pytest.mark.parametrize(
    ("ops", "options", "message"),
    [
        ((), {"frames": 0}, "frames=0 is not allowed"),
        ((), {"stride": 1.5}, "stride=1.5 is not allowed"),
        ((), {"fps": float("nan")}, "fps=nan is not allowed"),
        ((), {"fps": 8, "stride": 2}, "both space the frames"),
        ((), {"clip": "uniform", "stride": 2}, "stride=2 has no effect"),
        ((), {"clip": "centre"}, "Pass 'random' or 'center' or 'uniform'"),
        ((16,), {}, "16 is not an image op"),
    ],
)
def test_wrong_arguments_are_refused_at_once(ops, options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.source([]).decode_video("video", *ops, **options)


def test_a_worker_without_pyav_names_the_extra(monkeypatch):
    data = encoded()
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "feedline.video.index", raising=False)
    with pytest.raises(fl.FeedlineError, match=r"pip install 'feedline\[video\]'"):
        clips(data)
