import io
import itertools
import random
import re
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import simplejpeg
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin

from feedline.core.errors import SampleError
from feedline.image import CenterCrop, RandomCrop, RandomResizedCrop, Resize
from feedline.image.geometry import Box
from feedline.image.jpeg import open_jpeg
from image.pictures import by_pillow, difference, draw, encode, noise, resampled

PICTURE = noise(75, 53, 3)
JPEG = encode(PICTURE, "JPEG")
RESTARTS = encode(PICTURE, "JPEG", restart_marker_rows=1)
PROGRESSIVE = encode(PICTURE, "JPEG", progressive=True)
CMYK = encode(Image.fromarray(PICTURE).convert("CMYK"), "JPEG")
PNG = encode(PICTURE, "PNG")
FLOATS = PICTURE[:, :, 0] / np.float32(255)
INTEGERS = PICTURE[:, :, 0].astype(np.int32)


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    yield
    assert capfd.readouterr().err == ""


def insert(data, position, extra):
    return data[:position] + extra + data[position:]


def overwrite(data, position, new):
    return data[:position] + new + data[position + len(new) :]


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_kind_of_file_matches_pillow(shared_data, mode):
    paths = sorted((shared_data / "images").iterdir())
    assert len(paths) == 20
    for path in paths:
        image = Image.open(path)
        ours = draw(path.read_bytes(), gray=mode == "L")
        assert np.array_equal(draw(image, gray=mode == "L"), ours), path.name
        if image.mode.startswith("I"):
            image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
        image.info.pop("transparency", None)
        assert difference(ours, image.convert(mode)).max() == 0, path.name


# Width, height, and the mean of each channel or of all, as stated where the files are listed.
STATED = {
    **dict.fromkeys(
        [f"hopper.{kind}" for kind in ("jpg", "png", "ppm", "webp")], (128, 128, [89.7, 80.1, 95.4])
    ),
    **{f"hopper_orientation_{n}.jpg": (128, 128, [89.7, 80.1, 95.3]) for n in (3, 6, 8)},
    "hopper_gray.jpg": (128, 128, 84.7),
    "flower.jpg": (480, 360, [119.3, 132.0, 94.1]),
    "app13-multiple.jpg": (256, 160, [119.8, 120.2, 102.9]),
    "pil_sample_cmyk.jpg": (100, 100, [30.2, 5.4, 7.4]),
    "pil_sample_rgb.jpg": (100, 100, [28.0, 4.5, 3.5]),
    "jfif_unit_cm.jpg": (1, 1, 0),
    "pil123p.png": (162, 150, [20.9, 19.6, 2.4]),
    "pil123rgba.png": (162, 150, [21.2, 19.6, 2.6]),
    "uncompressed_la.png": (128, 128, 46.7),
    "hopper_bw_500.png": (500, 500, 98.5),
    "i_trns.png": (64, 64, 0.5),
    "mode_16bit.png": (128, 64, 85.0),
    "hopper_16bit.pgm": (128, 128, 84.2),
}


@pytest.mark.parametrize("name", STATED)
def test_every_file_has_its_stated_size_and_mean(shared_data, name):
    width, height, mean = STATED[name]
    ours = draw((shared_data / "images" / name).read_bytes())
    assert (ours.shape, ours.dtype) == ((height, width, 3), np.uint8)
    is_rough = name.startswith(("hopper.", "i_trns"))  # Stated as "about", and as "under 1".
    found = ours.mean((0, 1) if isinstance(mean, list) else None)
    assert found == pytest.approx(mean, abs=0.49 if is_rough else 0.06)


def test_16_bit_grey_is_scaled(shared_data):
    ours = draw((shared_data / "images" / "hopper_16bit.pgm").read_bytes())
    assert ours.mean() == pytest.approx(84.2, abs=0.5)
    ramp = encode(np.array([[0, 257, 32896, 65535]], np.uint16), "PNG")
    assert draw(ramp, gray=True).ravel().tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize("format", ["PNG", "PPM", "TIFF", "JPEG2000"])
def test_every_16_bit_level_is_rounded(format):
    levels = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    for value in (encode(levels, format), Image.fromarray(levels)):
        assert np.array_equal(draw(value, gray=True)[:, :, 0], np.round(levels / 257))


def test_12_bit_grey_is_scaled_by_its_own_range():
    bits = b"\x02\x01\x03\0\x01\0\0\0"
    packed = np.frombuffer(bytes.fromhex("000800fff0100000"), np.uint16).reshape(1, 4)
    tiff = encode(packed, "TIFF").replace(bits + b"\x10", bits + b"\x0c")
    for data in (tiff, b"P2 4 1 4095 0 2048 4095 16 "):
        assert draw(data, gray=True).ravel().tolist() == [0, 128, 255, 1]


@pytest.mark.parametrize("format", ["AVIF", "BMP", "GIF", "JPEG2000", "QOI", "TGA", "TIFF"])
def test_other_formats(format):
    data = encode(PICTURE, format)
    assert np.array_equal(draw(data), by_pillow(data))


@pytest.mark.parametrize("format", ["AVIF", "GIF", "PNG", "TIFF", "WEBP"])
def test_an_animation_gives_its_first_picture(format):
    data = encode(PICTURE, format, save_all=True, append_images=[Image.fromarray(~PICTURE)])
    assert Image.open(io.BytesIO(data)).n_frames == 2
    assert np.array_equal(draw(data), by_pillow(data))


@pytest.mark.parametrize("kind", [bytearray, memoryview])
def test_buffers_are_read_and_left_unchanged(kind):
    value = kind(JPEG)
    assert np.array_equal(draw(value, CenterCrop(8)), draw(JPEG, CenterCrop(8)))
    assert value == JPEG


@pytest.mark.parametrize("gray", [False, True])
@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
@pytest.mark.parametrize(
    "lay_out",
    [np.asarray, np.asfortranarray, np.flipud, np.fliplr, lambda a: np.broadcast_to(a[0], a.shape)],
)
def test_arrays_of_any_layout(lay_out, channels, gray):
    array = lay_out(noise(20, 30, *channels))
    image = Image.fromarray(array.squeeze()).convert("L" if gray else "RGB")
    assert difference(draw(array, gray=gray), image).max() == 0
    assert np.array_equal(draw(array, Resize(9), gray=gray), draw(image, Resize(9), gray=gray))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "RGB"), ("WEBP", "RGB"), ("TIFF", "RGB")],
)
def test_exif_turns_an_image_only_when_asked(format, mode, orientation):
    image, exif = Image.fromarray(PICTURE).convert(mode), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode(image, format, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))
    assert np.array_equal(draw(data), by_pillow(encode(image, format)))
    assert np.array_equal(draw(data, exif=True), upright)
    assert np.array_equal(draw(Image.open(io.BytesIO(data)), exif=True), upright)
    crop = RandomResizedCrop(16)
    assert np.array_equal(draw(data, crop, exif=True), draw(upright, crop))


@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\x09\0"])
def test_broken_exif_is_ignored(exif, recwarn):
    assert np.array_equal(draw(encode(PICTURE, "JPEG", exif=exif), exif=True), by_pillow(JPEG))
    assert not recwarn


def before(data, marker, extra):
    return insert(data, data.index(marker), extra)


SQUARE = encode(noise(64, 64, 3), "JPEG")
YCCK = overwrite(CMYK, CMYK.index(b"Adobe") + 11, b"\x02")
MOTION = JPEG[: JPEG.index(b"\xff\xc4")] + JPEG[JPEG.index(b"\xff\xda") :]  # It has no tables.
ODD = {
    "after the end": JPEG + b"trailing \xff garbage",
    "half of a second image": JPEG + RESTARTS[:900],
    "padding before the end": insert(JPEG, -2, bytes(40)),
    "a few bytes before the end": insert(JPEG, -2, b"leftover"),
    "many bytes before the end": insert(JPEG, -2, b"left in the camera's buffer " * 9),
    "a few bytes at each restart": re.sub(rb"(?=\xff[\xd0-\xd7])", b"webcam!", RESTARTS),
    "many bytes at a restart": before(RESTARTS, b"\xff\xd1", b"left in the buffer " * 9),
    "more restarts than rows": insert(RESTARTS, -2, b"\xff\xd4scanner\xff\xd5scanner"),
    "many bytes, CMYK": insert(CMYK, -2, b"left in the camera's buffer " * 9),
    "many bytes, Motion JPEG": insert(MOTION, -2, b"left in the camera's buffer " * 9),
    "Motion JPEG": MOTION,
    "several pictures": encode(
        PICTURE, "MPO", save_all=True, append_images=[Image.new("L", (9, 9))]
    ),
    "padding, progressive": insert(PROGRESSIVE, -2, bytes(40)),
    "padding between scans": insert(PROGRESSIVE, PROGRESSIVE.rindex(b"\xff\xc4"), bytes(40)),
    "padding at a restart": before(RESTARTS, b"\xff\xd0", bytes(40)),
    "in the header": before(JPEG, b"\xff\xc0", b"junk"),
    "before the scan": before(JPEG, b"\xff\xda", b"\0\0"),
    "in a progressive header": before(PROGRESSIVE, b"\xff\xc2", b"junk"),
    "fill bytes": before(JPEG, b"\xff\xc0", b"\xff\xff"),
    "JFIF version": overwrite(JPEG, JPEG.index(b"JFIF") + 5, b"\x07"),
    "scan parameters": overwrite(JPEG, JPEG.index(b"\xff\xda") + 12, b"\0"),
    "colour profile": before(JPEG, b"\xff\xdb", b"\xff\xe2\0\x11ICC_PROFILE\0\x05\x01x"),
    "4:4:1": resampled(SQUARE, b"\x14\x11\x11"),
    "CMYK": CMYK,
    "YCCK": YCCK,
    "Adobe transform": overwrite(CMYK, CMYK.index(b"Adobe") + 11, b"\x07"),
}


@pytest.mark.parametrize("data", ODD.values(), ids=ODD)
def test_harmless_oddities_decode(data):
    assert np.array_equal(draw(data), by_pillow(data))
    assert np.array_equal(draw(data, CenterCrop(20)), draw(by_pillow(data), CenterCrop(20)))


@pytest.mark.parametrize("data", ODD.values(), ids=ODD)
def test_harmless_oddities_hide_no_damage(data):
    cut = data[: data.index(b"\xff\xd9") * 2 // 3] + b"\xff\xd9"
    for ops in ([], [CenterCrop((45, 53))]):
        with pytest.raises(SampleError, match="damaged"):
            draw(cut, *ops)


RGB = encode(noise(40, 48, 3), "JPEG", keep_rgb=True)  # Its blocks fill 72 rows at 3 x 1.
RARE = {
    "arithmetic": bytes.fromhex(
        f"ffd8 ffdb004300{'08' * 64} ffc9000b080002000201011100 ffcc000600101005"
        "ffda0008010100003f00 d2a8d376f90656420ef55f739870c91f7fff0080 ffd9"
    ),
    "lossless": bytes.fromhex(
        f"ffd8 ffc3000b080002000201011100 ffc4001600010101{'00' * 13}060507"
        "ffda0008010100010000 3c8f63af ffd9"
    ),
    "3 x 1": resampled(overwrite(RGB, RGB.index(b"\xff\xc0") + 6, bytes([72])), b"\x31\x11\x11"),
}


@pytest.mark.parametrize("data", RARE.values(), ids=RARE)
def test_rare_jpegs_go_through_pillow_at_full_size_and_need_their_end(data):
    assert np.array_equal(draw(data), by_pillow(data))
    assert np.array_equal(draw(data, Resize(6), draft=True), draw(by_pillow(data), Resize(6)))
    with pytest.raises(SampleError, match="truncated"):
        draw(data[:-2])


def test_photographs_with_stray_bytes_before_the_end_decode(photographs):
    rng = random.Random(0)
    for path in photographs[:40]:
        data = path.read_bytes()
        few = bytes(rng.randrange(255) for _ in range(rng.randint(1, 8)))
        for extra in (few, bytes(rng.randint(1, 100))):
            padded = insert(data, data.rindex(b"\xff\xd9"), extra)
            assert np.array_equal(draw(padded), by_pillow(data)), path.name


def test_photographs_with_many_stray_bytes_are_seldom_refused(photographs):
    rng, refused = random.Random(0), []
    for path in photographs[:60]:
        data = path.read_bytes()
        padded = insert(data, data.rindex(b"\xff\xd9"), rng.randbytes(rng.randint(20, 1500)))
        try:
            assert np.array_equal(draw(padded), draw(data)), path.name
        except SampleError as error:
            refused.append(str(error))
    assert len(refused) <= 2, refused


def test_stray_bytes_that_may_be_damage_are_named():
    with pytest.raises(SampleError, match=r"stray bytes.*extraneous.*save it again"):
        draw(insert(PROGRESSIVE, -2, b"left in the camera's buffer " * 9))


@pytest.mark.parametrize(
    ("data", "tail"),
    [
        *itertools.product([JPEG, RESTARTS, CMYK, PROGRESSIVE], [b"", b"\xff", b"\xff" * 99]),
        (JPEG, bytes(99)),
        (JPEG, b"left \xff\xc4 in the \xff\x02 buffer\xff\xd9"),
        (JPEG, b"a phone's trailer, with a film \xff\xcf\0\x09 that holds \xff\xd9 by chance"),
    ],
    ids=itertools.count(),
)
def test_a_complete_jpeg_needs_no_end_marker(data, tail):
    for ops in ([], [CenterCrop(20)]):
        assert np.array_equal(draw(data[:-2] + tail, *ops), draw(data, *ops))


@pytest.mark.parametrize("data", [JPEG, RESTARTS, CMYK, PROGRESSIVE], ids=range(4))
@pytest.mark.parametrize("fill", [b"\0", b"\xff", b" "])
def test_a_download_that_stopped_in_a_file_of_full_size_is_refused(data, fill):
    for missing in range(12, 1200, 29):
        with pytest.raises(SampleError, match="truncated"):
            draw(data[:-missing] + fill * missing, CenterCrop(4))


@pytest.mark.parametrize(
    "oddity",
    [b"\xff\xd8", b"junk", b"\xff\xe2\0\x0eICC_PROFILE\0", b"\xff\xe2\0\x0aMPF\0junk"],
    ids=["second start", "stray bytes", "empty profile", "broken list of pictures"],
)
def test_an_odd_header_does_not_hide_the_orientation(oddity):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for metadata in ({"exif": exif}, {"xmp": b'<x tiff:Orientation="6"/>'}):
        data = before(encode(PICTURE, "JPEG", **metadata), b"\xff\xdb", oddity)
        assert np.array_equal(draw(data, exif=True), np.rot90(by_pillow(JPEG), -1))


def test_photographs_that_lose_step_are_refused(photographs):
    strays = 0
    for path in photographs[:100]:
        data = path.read_bytes()
        end = data.rindex(b"\xff\xd9")
        # At the very end, zeros in place of data look like padding.
        for start in (end // 2, end - 4096) if end > 20_000 else ():
            damaged = overwrite(data, start, bytes(4096))
            try:
                simplejpeg.decode_jpeg(damaged)
            except ValueError as warning:
                strays += "extraneous" in str(warning)
                with pytest.raises(SampleError):
                    draw(damaged)
    assert strays >= 10


def test_lost_restart_markers_are_refused_with_any_crop_that_needs_them():
    data = encode(noise(320, 16, 3), "JPEG", restart_marker_rows=1)
    markers = [found.start() for found in re.finditer(rb"\xff[\xd0-\xd7]", data)]
    for first in (1, 9):
        for lost in range(1, 10):
            start, stop = markers[first], markers[first + lost]
            source = open_jpeg(overwrite(data, start, b"U" * (stop - start)))
            for rows in range(16 * (first + 1) + 8, 320, 16):
                with pytest.raises(SampleError, match="damaged"):
                    source.read(Box(0, 0, rows, 16))


def test_a_few_stray_bytes_hide_no_missing_rows():
    with pytest.raises(SampleError, match="damaged"):
        draw(RESTARTS[: RESTARTS.index(b"\xff\xd2")] + b"leftover\xff\xd9")


def test_a_scan_that_lost_its_marker_is_not_taken_for_stray_bytes():
    data = overwrite(PROGRESSIVE, PROGRESSIVE.rindex(b"\xff\xda"), b"\0\0")
    with pytest.raises(SampleError, match="damaged"):
        draw(before(data, b"\xff\xc2", b"junk"))


@pytest.mark.parametrize(
    "data",
    [JPEG, RESTARTS, PROGRESSIVE, CMYK, encode(PICTURE, "JPEG", comment=JPEG)],
    ids=["plain", "restarts", "progressive", "CMYK", "with a thumbnail"],
)
def test_a_truncated_jpeg_is_refused_whatever_the_crop(data, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # Many programs set this.
    for length in range(3, len(data) - 2):
        with pytest.raises(SampleError, match="truncated"):
            draw(data[:length], RandomCrop(4), key=length)


def png_that_claims(side):
    header = b"IHDR" + side.to_bytes(4) * 2 + PNG[24:29]
    return overwrite(PNG, 12, header + zlib.crc32(header).to_bytes(4))


def tiff_of_bands(bands, bits, sample_format=1):
    """One pixel, as a satellite's scenes are stored."""
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 1, 257: 1, 258: (bits,) * bands, 259: 1, 262: 1, 273: 0, 277: bands, 278: 1})
    tags.update({279: bands * bits // 8, 338: (0,) * (bands - 1), 339: (sample_format,) * bands})
    tags.save(file := io.BytesIO())
    return file.getvalue() + bytes(tags[279][0])


BAD = {
    "empty": (b"", "0 bytes"),
    "text": (b"<html>404</html>", "<html>.*is a web page"),
    "unknown bytes": (b"a cat on a mat", "a cat on a mat.*none of the formats"),
    "HEIC": (b"\0\0\0\x18ftypheic" + bytes(20), "a HEIC photograph.*Convert it"),
    "video": (b"\0\0\0\x18ftypisom" + bytes(20), "a video.*decode_video"),
    "13-band TIFF": (tiff_of_bands(13, 16), "The TIFF has 13 bands of 16-bit integers.*tifffile"),
    "TIFF of float colours": (tiff_of_bands(3, 32, 3), "The TIFF has 3 bands of 32-bit floats"),
    "cut TIFF": (tiff_of_bands(13, 16)[:12], "TIFF file's header is damaged"),
    "13-band array": (noise(8, 8, 13), "Pick some of its channels"),
    "EPS": (encode(PICTURE, "EPS"), "PostScript file"),
    "cut PNG": (PNG[:2000], "truncated"),
    "cut WebP": (encode(PICTURE, "WEBP")[:500], "cannot be decoded"),
    "corrupt TIFF": (
        overwrite(encode(PICTURE, "TIFF", compression="tiff_lzw"), 100, b"\xff" * 500),
        "cannot be decoded",
    ),
    "JPEG with a hole": (JPEG[:1000] + JPEG[-300:], "damaged"),
    "JPEG with no frame": (JPEG.replace(b"\xff\xc0", b"\xff\xfe"), "JPEG file's header"),
    "huge JPEG": (overwrite(JPEG, JPEG.index(b"\xff\xc0") + 5, b"\xf0\0\xf0\0"), "_PIXELS"),
    "huge PNG": (png_that_claims(60_000), "FEEDLINE_MAX_PIXELS"),
    "None": (None, "type NoneType"),
    "str": ("cat.jpg", "read the file"),
    "path": (Path("cat.jpg"), "read the file"),
    "floats": (np.zeros((4, 4, 3), np.float32), "float32"),
    "float TIFF": (encode(FLOATS, "TIFF"), "mode F.*uint8"),
    "float PPM": (encode(FLOATS, "PPM"), "mode F.*uint8"),
    "float image": (Image.fromarray(FLOATS), "mode F.*uint8"),
    "int32 TIFF": (encode(INTEGERS, "TIFF"), "mode I.*uint8"),
    "int32 image": (Image.fromarray(INTEGERS), "mode I.*uint8"),
    "channels first": (noise(3, 8, 8), r"\(3, 8, 8\).*moveaxis"),
    "flat array": (noise(12), r"\(12,\)"),
    "empty array": (noise(0, 4, 3), r"\(0, 4, 3\)"),
    "empty image": (Image.new("RGB", (0, 0)), "pixels"),
}


@pytest.mark.parametrize(("value", "cause"), BAD.values(), ids=BAD)
def test_a_bad_sample_is_refused_with_cause_and_fix(value, cause):
    with pytest.raises(SampleError, match=cause) as caught:
        draw(value)
    assert re.fullmatch(r"[A-Z].+\. [A-Z].+\.", str(caught.value))


def test_what_pillow_logs_is_not_printed():
    """In a process of its own, since pytest handles all logging."""
    samples_per_pixel = b"\x15\x01\x03\0\x01\0\0\0"
    data = encode(PICTURE, "TIFF").replace(samples_per_pixel + b"\x03", samples_per_pixel + b"\xff")
    code = """if True:
        import sys, feedline.core.errors
        from feedline.image.render import Options, render
        try:
            render(sys.stdin.buffer.read(), (), 0, Options())
        except feedline.core.errors.SampleError:
            print("refused")"""
    result = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True)
    assert (result.stdout, result.stderr) == (b"refused\n", b"")


def test_a_sliver_is_resized_only_where_it_is_kept():
    sliver = np.full((1, 60_000), 9, np.uint8)
    assert (draw(sliver, Resize(256), CenterCrop(224)) == 9).all()
    for ops in ([Resize(256)], [Resize(20_000), CenterCrop(224)]):
        with pytest.raises(SampleError, match="too large"):
            draw(sliver, *ops)


@pytest.mark.parametrize(
    "data", [JPEG, RESTARTS, PROGRESSIVE, CMYK, PNG, RESTARTS[:-2], PROGRESSIVE[:-2]], ids=range(7)
)
def test_random_damage_gives_repeatable_pixels_or_a_sample_error(data):
    def outcome(damaged, key):
        try:
            return draw(damaged, RandomResizedCrop(16), key=key).tobytes()
        except SampleError as error:
            return str(error)

    rng = random.Random(0)
    for key in range(300):
        damaged = overwrite(data, rng.randrange(rng.choice([700, len(data)])), rng.randbytes(1))
        first = outcome(damaged, key)
        draw(encode(noise(75, 53, 3, seed=key), "JPEG"))  # Leaves other pixels in freed memory.
        assert outcome(damaged, key) == first
