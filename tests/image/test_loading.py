"""Images through a loader: masks and boxes in batches, and bad files that do not end the run."""

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from image.pictures import by_pillow, encode, noise

OPS = (fl.image.RandomResizedCrop(16), fl.image.RandomFlip())
COUNT = 12
JPEG = encode(noise(24, 24, 3), "JPEG")
BAD = {2: b"", 7: JPEG[:-200], 8: encode(noise(24, 24, 3), "PNG")[:-200]}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A class for each file, so that a label tells which file a row came from."""
    root = tmp_path_factory.mktemp("images")
    for number in range(COUNT):
        flat = encode(np.full((24, 24, 3), 20 * number, np.uint8), "JPEG")
        (root / f"{number:02}").mkdir()
        (root / f"{number:02}" / f"photo-{number:02}.jpg").write_bytes(BAD.get(number, flat))
    return fl.image_folder(root).shuffle().decode_image("image", *OPS)


def epoch(data, **options):
    if "service" not in options:
        options.setdefault("workers", 0)
    with fl.Loader(data, **options) as loader:
        return list(loader)


def joined(batches, field):
    return np.concatenate([batch[field] for batch in batches])


def test_unusual_files_named_jpeg_share_a_batch(tmp_path):
    picture = Image.fromarray(noise(24, 24, 3))
    kinds = [("CMYK", "JPEG"), ("L", "JPEG"), ("RGB", "PNG"), ("RGBA", "PNG"), ("P", "GIF")]
    contents = [encode(picture.convert(mode), format) for mode, format in kinds]
    contents.append(contents[0].replace(b"Adobe\0d\0\0\0\0\0", b"Adobe\0d\0\0\0\0\2"))  # YCCK
    assert len(set(contents)) == 6
    (tmp_path / "class").mkdir()
    for number, data in enumerate(contents):
        (tmp_path / "class" / f"{number}.JPEG").write_bytes(data)
    (batch,) = epoch(fl.image_folder(tmp_path).decode_image("image").batch(6))
    assert np.array_equal(batch["image"], [by_pillow(data) for data in contents])


def test_a_bad_file_is_named_by_default(files):
    with pytest.raises(fl.FeedlineError, match=r"photo-0[278]\.jpg.*(empty|truncated)"):
        epoch(files.batch(4))


def test_a_bad_file_has_a_repeatable_substitute(files, anywhere, caplog):
    batches = epoch(files.batch(4), on_error="replace", **anywhere)
    for number, cause in zip(BAD, ["empty", "JPEG is truncated", "PNG is truncated"], strict=True):
        (line,) = [line for line in caplog.messages if f"photo-{number:02}.jpg" in line]
        assert cause in line
    labels = joined(batches, "label")
    assert len(labels) == COUNT
    assert set(labels) == set(range(COUNT)) - set(BAD)
    images = joined(batches, "image")
    assert (images == 20 * labels[:, None, None, None]).all()  # The whole sample was replaced.
    np.testing.assert_equal(batches, epoch(files.batch(4), on_error="replace"))


def test_a_bad_file_is_masked(files, caplog):
    batches = epoch(files.batch(4), on_error="mask")
    valid = joined(batches, "__valid__")
    assert len(valid) == COUNT
    assert sorted(joined(batches, "label")[valid]) == sorted(set(range(COUNT)) - set(BAD))
    assert all(f"photo-{number:02}.jpg" in caplog.text for number in BAD)
    np.testing.assert_equal(batches, epoch(files.batch(4), on_error="mask"))


@pytest.mark.parametrize("on_error", ["replace", "mask"])
def test_ranks_take_equal_steps_past_bad_files(files, on_error):
    data = files.batch(global_size=3)  # Some batches hold nothing but a bad file.
    ranks = [epoch(data, on_error=on_error, rank=rank, world_size=3) for rank in range(3)]
    assert [len(batches) for batches in ranks] == [4, 4, 4]
    for step, whole in enumerate(epoch(data, on_error=on_error)):
        for field in whole:
            assert np.array_equal(joined([rank[step] for rank in ranks], field), whole[field])


@pytest.mark.parametrize("on_error", ["replace", "mask"])
def test_bad_files_have_a_budget(files, on_error):
    assert len(epoch(files.batch(4), on_error=on_error, max_errors=len(BAD))) == 3
    with pytest.raises(fl.FeedlineError, match=r"max_errors=2.*photo-0[278]\.jpg"):
        epoch(files.batch(4), on_error=on_error, max_errors=2)


def test_files_that_are_all_bad_end_the_run():
    with pytest.raises(fl.FeedlineError, match="empty"):
        epoch(fl.source([(b"",)] * 500).decode_image(0).batch(4), on_error="replace")


def marked(number):
    """A white object on black, with a mask of its class and its box."""
    labels = np.zeros((30 + number, 40), np.uint8)
    labels[number : 20 + number, 5:25] = 1
    return {
        "image": encode(labels * 255, "PNG"),
        "seg": encode(labels * (number + 1), "PNG"),
        "xyxy": [[5, number, 25, 20 + number]],
        "number": number,
    }


def test_masks_and_boxes_reach_the_batch_on_their_objects(anywhere):
    samples = fl.source([marked(number) for number in range(8)]).shuffle()
    data = samples.decode_image("image", *OPS, masks=["seg"], boxes=["xyxy"]).batch(8)
    (batch,) = epoch(data, **anywhere)
    assert (batch["seg"].shape, batch["seg"].dtype) == ((8, 16, 16), np.uint8)
    assert (batch["xyxy"].shape, batch["xyxy"].dtype) == ((8, 1, 4), np.float32)
    y, x = np.indices((16, 16)) + 0.5
    for image, mask, (box,), number in zip(*map(batch.get, marked(0)), strict=True):
        assert (mask[image[:, :, 0] == 255] == number + 1).all()
        assert not mask[image[:, :, 0] == 0].any()
        depth = np.minimum.reduce([x - box[0], y - box[1], box[2] - x, box[3] - y])
        assert mask[depth > 1e-3].all()
        assert not mask[depth < -1e-3].any()
    plain = samples.decode_image("image", *OPS).batch(8)
    assert np.array_equal(batch["image"], epoch(plain)[0]["image"])


def test_columns_of_arrays_and_fields_of_tuples():
    images, masks = noise(4, 6, 8, 3), noise(4, 6, 8, seed=1).astype(np.int64)
    data = fl.arrays((images, masks, np.tile([0, 1, 2, 3], (4, 1))))
    (batch,) = epoch(data.decode_image(0, fl.image.RandomFlip(1), masks=[1], boxes=[2]).batch(4))
    np.testing.assert_equal(batch, (images[:, :, ::-1], masks[:, :, ::-1], [[6, 1, 8, 3]] * 4))


def test_a_mask_of_another_size_is_a_bad_sample():
    samples = [marked(0), {**marked(1), "seg": marked(2)["seg"]}]
    data = fl.source(samples).decode_image("image", *OPS, masks=["seg"], boxes=["xyxy"]).batch(2)
    with pytest.raises(fl.FeedlineError, match=r"'seg'.*32 high and 40 wide.*31 high and 40 wide"):
        epoch(data)
    assert epoch(data, on_error="mask")[0]["__valid__"].tolist() == [True, False]
