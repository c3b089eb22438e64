"""Wherever a video lies and whoever decodes it, a clip has the same bytes, from a part of it."""

import os
import shutil
import threading
import zipfile

import pytest

import feedline as fl
from feedline.video import render
from support import frozen, run, write_tar
from videos import clips, encoded, remuxed, write_classes

CROP = fl.image.RandomResizedCrop(16)


def decoded(data, **options):
    return data.decode_video("mp4", CROP, frames=4, stride=3, **options).batch(2)


def is_a_read(request):
    """And not a question about the file's size and version."""
    return not request.headers.get("range", "-0").endswith("-0")


def only_clips(batches):
    return frozen([(batch["mp4"], batch["mp4_times"]) for batch in batches])


def test_every_place_gives_the_same_clips_with_an_index_or_without(tmp_path, publish, monkeypatch):
    videos = {"a.mp4": encoded(), "b.mp4": encoded("vp9", "webm"), "c.mp4": encoded("mpeg4", "avi")}
    for name, data in videos.items():
        (tmp_path / name).write_bytes(data)
    write_tar(tmp_path / "all.tar", videos)
    named, url = fl.source([{"mp4": name} for name in videos]), publish("http", tmp_path)
    in_memory = fl.source([{"mp4": data} for data in videos.values()])
    columns = fl.source([{"mp4": {"bytes": data, "path": "x"}} for data in videos.values()])
    options = {"clip": "center", "frames": 4, "stride": 3}
    places = [
        in_memory.decode_video("mp4", **options),
        columns.decode_video("mp4", **options),
        named.decode_video("mp4", root=tmp_path, **options),
        named.decode_video("mp4", root=url, **options),
        named.read("mp4", tmp_path).cache().decode_video("mp4", **options),
        fl.webdataset(tmp_path / "all.tar").decode_video("mp4", **options),
        fl.webdataset(f"{url.rstrip('/')}/all.tar").decode_video("mp4", **options),
        fl.webdataset(tmp_path / "all.tar", stream=True).decode_video("mp4", **options),
    ]
    with monkeypatch.context() as patch:
        patch.setenv("FEEDLINE_CACHE_SIZE", "0")
        expected = only_clips(run(places[0]))
    assert all(only_clips(run(data)) == expected for data in places)
    monkeypatch.setattr(render, "scan", lambda _: pytest.fail("The index was made again"))
    assert all(only_clips(run(data)) == expected for data in places)


def test_class_folders_on_a_disk_and_in_an_archive(tmp_path):
    folder = write_classes(tmp_path / "actions", 6)
    (folder / "run" / "poster.jpg").write_bytes(b"")
    archive = shutil.make_archive(tmp_path / "actions", "zip", tmp_path, "actions")
    options = {"frames": 3, "clip": "uniform"}
    expected = [
        {"video": sample["video"], "label": label, "video_times": sample["video_times"]}
        for label in range(3)
        for sample in clips(encoded(seed=label), 2, **options)
    ]
    for data in map(fl.video_folder, (folder, archive)):
        assert data.classes == ["jump", "run", "swim"]
        assert frozen(run(data.decode_video("video", **options))) == frozen(expected)
    with pytest.raises(fl.FeedlineError, match=r"has no images.* fl\.video_folder"):
        len(fl.image_folder(folder))
    (folder / "walk").mkdir()
    with pytest.raises(fl.FeedlineError, match=r"walk has no videos.* fl\.video_folder\(root"):
        len(fl.video_folder(folder))


def test_a_file_that_is_replaced_gets_a_new_index(tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(encoded().ljust(99_999, b"\0"))
    status, _ = path.stat(), clips(path)
    path.write_bytes((other := encoded(seed=1, count=30)).ljust(99_999, b"\0"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert frozen(clips(path)) == frozen(clips(other))


@pytest.mark.parametrize("container", ["mp4", "matroska", "tar", "zip"])
def test_a_second_visit_over_http_fetches_a_small_part(container, tmp_path, proxied):
    data = remuxed([encoded()] * 50, container="matroska" if container == "matroska" else "mp4")
    (path := tmp_path / "long").write_bytes(data)
    if container == "tar":
        url, proxy = proxied("http", write_tar(tmp_path / "long.tar", {"long.mp4": data}))
        source = fl.webdataset(url)
    elif container == "zip":
        with zipfile.ZipFile(tmp_path / "long.zip", "w") as archive:
            archive.write(path, "long.mp4")
        url, proxy = proxied("http", tmp_path / "long.zip")
        source = fl.source([{"mp4": f"{url}/long.mp4"}])
    else:
        url, proxy = proxied("http", path)
        source = fl.source([{"mp4": url}])
    with fl.Loader(source.decode_video("mp4", CROP, stride=4), workers=0) as loader:
        list(loader)
        proxy.reset()
        assert len(list(loader)) == 1
    assert proxy.bytes < 0.05 * len(data) and len(proxy.requests) <= 3


def test_clips_wait_for_a_server_together_and_a_bad_one_is_named(tmp_path, publish, monkeypatch):
    for number in range(4):
        (tmp_path / f"{number}.mp4").write_bytes(encoded()[: 999 if number == 3 else None])
    named, url = fl.source([{"mp4": f"{n}.mp4"} for n in range(4)]), publish("http", tmp_path)
    with pytest.raises(fl.FeedlineError, match=r"\b3\b.*field 'mp4'"):
        run(decoded(named, root=url))
    expected = frozen(run(decoded(named.take(2), root=tmp_path)))
    together, fetch = threading.Barrier(2, timeout=30), render.fetch  # One alone would break it.
    monkeypatch.setattr(render, "fetch", lambda *given: (together.wait(), fetch(*given))[1])
    assert frozen(run(decoded(named.take(2), root=url))) == expected


def test_a_server_that_fails_is_no_bad_sample_and_leaves_no_index(tmp_path, proxied):
    (path := tmp_path / "a.mp4").write_bytes(encoded())
    url, proxy = proxied("http", path)
    data = decoded(fl.source([{"mp4": url}] * 2))
    proxy.rule = lambda request: 403 if is_a_read(request) else None
    with pytest.raises(fl.FeedlineError, match="403"):
        run(data, on_error="replace")
    proxy.rule = lambda request: None
    assert frozen(run(data)) == frozen(run(decoded(fl.source([{"mp4": path}] * 2))))
