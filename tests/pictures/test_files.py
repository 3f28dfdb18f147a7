"""Pictures as people save them give what a person sees, and bad ones a clear refusal."""

import base64
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from simdrt import SimdrtError
from simdrt.chat import pictures
from simdrt.chat.pictures import Picture
from tests.pictures.builders import noise, saved

UPRIGHT = noise(48, 32)
GREY = UPRIGHT.convert("L")


def rotated_by_a_phone():
    (exif := Image.Exif())[0x0112] = 6  # "turn it clockwise to view it"
    return saved(UPRIGHT.rotate(90, expand=True), "JPEG", exif=exif, quality=98, subsampling=0)


def half_transparent(mode):
    image = Image.new("RGBA", UPRIGHT.size)  # black, where it cannot be seen
    image.paste(UPRIGHT.crop((0, 0, 24, 32)))
    return saved(image.quantize(method=Image.Quantize.FASTOCTREE) if mode == "P" else image)


def on_white():
    image = Image.new("RGB", UPRIGHT.size, "white")
    image.paste(UPRIGHT.crop((0, 0, 24, 32)))
    return image


def with_red_and_blue_swapped():
    """In its pixels and in its profile, so that a viewer shows it as it was."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "Mine".encode("utf-16-be"))
    return saved(Image.merge("RGB", UPRIGHT.split()[::-1]), icc_profile=profile)


FILES = {
    "a phone's JPEG": (rotated_by_a_phone, UPRIGHT),
    "transparent": (lambda: half_transparent("RGBA"), on_white()),
    "a transparent palette": (lambda: half_transparent("P"), on_white()),
    "16 bits": (lambda: saved(Image.fromarray(np.asarray(GREY) * np.uint16(257))), GREY),
    "floats": (lambda: saved(Image.fromarray(np.asarray(GREY) / np.float32(255)), "TIFF"), GREY),
    "grey": (lambda: saved(GREY), GREY),
    "CMYK": (lambda: saved(UPRIGHT.convert("CMYK"), "JPEG", quality=98), UPRIGHT),
    "WebP": (lambda: saved(UPRIGHT, "WEBP", lossless=True), UPRIGHT),
    "a film": (lambda: saved(UPRIGHT, "PNG", save_all=True, append_images=[on_white()]), UPRIGHT),
    "a profile": (with_red_and_blue_swapped, UPRIGHT),
    "a broken profile": (lambda: saved(UPRIGHT, icc_profile=b"x" * 200), UPRIGHT),
}


@pytest.mark.parametrize("kind", FILES)
def test_what_a_person_sees(kind):
    make, expected = FILES[kind]
    seen = Picture(make()).decoded()
    assert (seen.mode, seen.size) == ("RGB", UPRIGHT.size)
    error = np.abs(np.asarray(seen, int) - np.asarray(expected.convert("RGB"))).mean()
    assert error < (8 if "palette" in kind else 2)


def claiming(width, height):
    """A PNG file's header."""
    data = saved(GREY)
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "none of JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "none of JPEG"),
        (saved(UPRIGHT)[:200], "cut short"),
        (saved(UPRIGHT, "JPEG")[:-150], "cut short"),
        (claiming(9000, 9000), "64,000,000 pixels"),
        (claiming(2**20, 2**20), "64,000,000 pixels"),
    ],
    ids=range(6),
)
def test_bad_files(data, words):
    with pytest.raises(ValueError, match=words):
        Picture(data).decoded()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_any_damage_gives_a_picture_or_a_refusal(format):
    rng, whole = np.random.default_rng(0), np.frombuffer(saved(UPRIGHT, format), np.uint8)
    n_refused = 0
    for _ in range(60):
        (data := whole.copy())[rng.integers(0, 120, 3)] = rng.integers(0, 256, 3)
        try:
            assert Picture(data.tobytes()).decoded().mode == "RGB"
        except ValueError:
            n_refused += 1
    assert n_refused


def test_each_dialects_part():
    text = base64.b64encode(data := saved(UPRIGHT)).decode()
    url = f"data:image/png;base64,{text}"
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}},
        {"type": "image", "image": data},
        Picture(data).as_part(),
    ]
    assert len({Picture.of_part(part).digest for part in parts}) == 1
    for given in __file__, f"file://{__file__}", "http://a.test/a.png", 7, None:
        for part in {"image": given}, {"image_url": {"url": given}}, {"source": {"url": given}}:
            with pytest.raises(ValueError, match="no address or path"):
                Picture.of_part(part)


def test_limits_and_a_missing_extra(monkeypatch, tmp_path):
    with pytest.raises(SimdrtError, match="cannot read"):
        Picture.of_file(tmp_path / "missing.png")
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(SimdrtError, match="`pictures` extra"):
        Picture(b"a").decoded()
    monkeypatch.setattr(pictures, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="over the limit"):
        Picture.of_file(__file__)
