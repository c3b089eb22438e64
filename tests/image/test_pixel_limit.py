"""A few forged bytes must not cost gigabytes, and a real giant must be possible."""

import pytest
from PIL import Image

import feedline as fl
from image.pictures import draw, encode, noise
from support import capped, run

FORMATS = ["JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP"]


def test_a_forged_size_or_a_vast_resize_is_refused_at_once():
    output = capped(
        """
        import io, struct, zlib
        from PIL import Image
        import feedline as fl

        def saved(format):
            Image.new("RGB", (300, 200)).save(file := io.BytesIO(), format)
            return file.getvalue()

        header = b"IHDR" + struct.pack(">II", 16_000, 16_000) + saved("PNG")[24:29]
        forged = [
            saved("PNG")[:12] + header + zlib.crc32(header).to_bytes(4) + saved("PNG")[33:],
            saved("JPEG").replace(struct.pack(">HH", 200, 300), b"\\xf0\\0\\xf0\\0"),
            saved("GIF").replace(struct.pack("<HH", 300, 200), b"\\0\\xf0\\0\\xf0"),
            saved("BMP").replace(struct.pack("<II", 300, 200), struct.pack("<II", 10**6, 10**6)),
        ]
        cases = [fl.source([{"image": data}]).decode_image("image") for data in forged]
        cases.append(
            fl.source([{"image": saved("PNG")}]).decode_image("image", fl.image.Resize(50_000))
        )
        for data in cases:
            try:
                next(iter(fl.Loader(data, workers=0)))
            except fl.FeedlineError as error:
                print(error)
        """,
        memory=600 << 20,
    )
    assert output.count("raise FEEDLINE_MAX_PIXELS") == 5, output


@pytest.mark.parametrize("format", FORMATS)
def test_the_setting_decides_and_pillows_own_does_not(format, monkeypatch):
    data = encode(noise(30, 40, 3), format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setenv("FEEDLINE_MAX_PIXELS", "1200")
    assert draw(data).shape == (30, 40, 3)
    for limit in ("1199", "100"):
        monkeypatch.setenv("FEEDLINE_MAX_PIXELS", limit)
        with pytest.raises(fl.FeedlineError, match="raise FEEDLINE_MAX_PIXELS"):
            draw(data)
    assert Image.MAX_IMAGE_PIXELS == 10


def test_the_trainers_limit_holds_wherever_the_work_is_done(anywhere, monkeypatch):
    monkeypatch.setenv("FEEDLINE_MAX_PIXELS", "1199")
    samples = [{"image": encode(noise(30, width, 3), "PNG")} for width in (39, 40)]
    data = fl.source(samples).decode_image("image", fl.image.Resize((8, 8))).batch(2)
    (batch,) = run(data, on_error="mask", **anywhere)
    assert batch["__valid__"].tolist() == [True, False]
