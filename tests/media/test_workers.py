"""Sound and video have the same bytes whoever decodes them, and through a fault."""

import numpy as np

import feedline as fl
from feedline.audio import LogMel, RandomSpeed, SpecAugment
from sounds import sound
from support import frozen, run, wait_until, worker_processes
from videos import encoded


def test_a_service_a_killed_worker_and_a_stand_in_change_nothing(tmp_path, service):
    (tmp_path / "a.flac").write_bytes(sound("flac"))
    (tmp_path / "a.mp4").write_bytes(encoded())
    durations = [1.9, *np.linspace(0.2, 1, 29).tolist()]  # The first goes past the file's end.
    line = {"audio_filepath": "a.flac", "offset": 0.5, "mp4": "a.mp4"}
    data = (
        fl.source([{**line, "duration": each} for each in durations])
        .shuffle()
        .decode_audio("audio_filepath", RandomSpeed(), LogMel(), SpecAugment(), root=tmp_path)
        .decode_video("mp4", fl.image.RandomResizedCrop(16), frames=3, stride=3, root=tmp_path)
        .bucket("duration", max_total=2, max_size=2, pad={"audio_filepath": 0})
    )
    expected = run(data, 2, on_error="replace")
    assert all(batch["duration"].max() <= 1 for batch in expected)
    assert frozen(run(data, 2, on_error="replace", service=service)) == frozen(expected)
    before = set(worker_processes())
    with fl.Loader(data, workers=1, on_error="replace") as loader:
        found = [next(batches := iter(loader))]
        (worker,) = wait_until(lambda: set(worker_processes()) - before)
        worker.kill()
        assert frozen([*found, *batches, *loader]) == frozen(expected)
