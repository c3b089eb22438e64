"""What a file is, by its first bytes, for a decoder that has failed to read it."""

import re

_TO_PNG = "which Feedline does not decode. Convert it to PNG or JPEG"
_IN_A_MAP = "which Feedline does not decode. Read it in a map, with"

# What people have been seen to hold in place of an image, a sound or a video.
_OTHERS = {
    rb"\Z": "empty. Replace it, or leave it out",
    rb"version https://git-lfs": "a Git LFS pointer, and not the data. Run `git lfs pull`",
    rb"(?i)\s*(<\?xml[^>]*>\s*)?<(!doctype )?svg": f"an SVG drawing, {_TO_PNG}",
    rb"(?i)\s*<(!doctype html|html|\?xml)": "a web page, from a failed download. Fetch it again",
    rb"\0\x05\x16\x07": "one of the `._` files that macOS adds. Leave it out",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|PK\x03\x04": "compressed, or an archive. Unpack it first",
    rb"\x93NUMPY": "a NumPy file. Load it in a map, with np.load(io.BytesIO(data))",
    rb"#EXTM3U|ffconcat": "a playlist. Playlists are never followed, so name the media's own file",
    rb"....ftyp(hei[cxms]|hev[cx]|mif1)": f"a HEIC photograph, {_TO_PNG}",
    rb"\xff\x0a|....JXL \r\n": f"a JPEG XL image, {_TO_PNG}",
    rb"8BPS": f"a Photoshop file, {_TO_PNG}",
    rb"%PDF|%!PS|\xc5\xd0\xd3\xc6": f"a PDF or PostScript file, {_TO_PNG}",
    rb"v/1\x01": f"an OpenEXR image, {_IN_A_MAP} OpenEXR",
    rb".{128}DICM": f"a DICOM file, {_IN_A_MAP} pydicom",
    rb"SIMPLE  =": f"a FITS file, {_IN_A_MAP} astropy",
}
_IMAGES = {
    rb"\xff\xd8\xff": "JPEG",
    rb"\x89PNG": "PNG",
    rb"RIFF....WEBP": "WebP",
    rb"....ftypavi[fs]": "AVIF",
    rb"GIF8[79]a": "GIF",
    rb"BM....\0\0\0\0": "BMP",
    rb"II[*+]\0|MM\0[*+]": "TIFF",
    rb"P[1-7]\s": "PPM",
    rb"\xff\x4f\xff\x51|....jP  \r\n": "JPEG 2000",
    rb"qoif": "QOI",
}
_MEDIA = {
    rb"RIFF....WAVE|fLaC|OggS|ID3|....ftypM4A": "a sound file. Decode it with decode_audio",
    rb"RIFF....AVI |\x1a\x45\xdf\xa3|....ftyp": "a video. Decode it with decode_video",
}
HEAD_BYTES = 512


def image_format(head: bytes) -> str | None:
    """The name of a format that `decode_image` reads."""
    return _first(_IMAGES, head)


def in_place_of_an_image(head: bytes) -> str | None:
    """What the file is, and what to do about it."""
    return _first(_OTHERS | _MEDIA, head)


def in_place_of_media(head: bytes) -> str | None:
    """The same, for a file that was to hold sound or video."""
    if name := image_format(head):
        return f"an image in the format {name}. Decode it with decode_image"
    return _first(_OTHERS, head)


def _first(table: dict[bytes, str], head: bytes) -> str | None:
    return next((what for sign, what in table.items() if re.match(sign, head, re.DOTALL)), None)
