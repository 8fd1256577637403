"""Files as people save them, and the guards on where they may come from."""

import asyncio
import io
import itertools
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image, ImageOps

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.media import fetch, files
from dist_engine.media.decode import decode
from dist_engine.media.files import BadImage
from dist_engine.media.preparing import ImagePreparer
from tests.support.images import KINDS, data_url, file_of, picture

RED, BLUE, WHITE = (200, 30, 30), (30, 30, 200), (255, 255, 255)


def red_left_of_blue(mode="RGB"):
    image = Image.new("RGB", (64, 32), RED)
    image.paste(BLUE, (32, 0, 64, 32))
    return image.convert(mode, palette=Image.Palette.ADAPTIVE)


def on_its_side():
    """As a phone saves a picture that was taken upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(red_left_of_blue().rotate(90, expand=True), "JPEG", exif=exif)


def with_a_mistyped_tag():
    """As some cameras write it: the resolution, which should be a fraction, is text. Pillow cannot save that again."""
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution + bytes(4)
    return file_of(red_left_of_blue().rotate(90, expand=True), "JPEG", exif=exif)


def without_blue(mode):
    image = red_left_of_blue(mode)
    if mode == "P":
        return file_of(image, transparency=image.getpixel((60, 10)))
    image.paste((0, 0, 0, 0), (32, 0, 64, 32))
    return file_of(image)


def in_16_bits():
    return file_of(Image.fromarray(np.tile(np.repeat(np.array([64 * 257, 192 * 257], dtype=np.uint16), 32), (32, 1))))


FILES = {
    "EXIF rotation": (on_its_side, RED, BLUE),
    "EXIF with a mistyped tag": (with_a_mistyped_tag, RED, BLUE),
    "CMYK": (lambda: file_of(red_left_of_blue("CMYK"), "JPEG"), RED, BLUE),
    "alpha": (lambda: without_blue("RGBA"), RED, WHITE),
    "a transparent entry of a palette": (lambda: without_blue("P"), RED, WHITE),
    "16 bits": (in_16_bits, (64,) * 3, (192,) * 3),
    "WebP": (lambda: file_of(red_left_of_blue(), "WEBP"), RED, BLUE),
    "GIF": (lambda: file_of(red_left_of_blue(), "GIF", save_all=True, append_images=[picture(64, 32)]), RED, BLUE),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_as_a_viewer_shows_it(name):
    make, left, right = FILES[name]
    image = decode(files.read_data_url(data_url(make(), "image/tiff")))
    assert (image.mode, image.size) == ("RGB", (64, 32))
    assert image.getpixel((8, 16)) == pytest.approx(left, abs=6)
    assert image.getpixel((56, 16)) == pytest.approx(right, abs=6)


@pytest.mark.parametrize("family", sorted(KINDS.keys() - {"qwen3_5", "qwen3_5_moe"}))
def test_every_family_takes_tiny_and_very_long_images(vision, family):
    spec = resolve(Settings(model=str(vision(family).path)), "cpu").vision
    preparer = ImagePreparer(spec)
    for size in [(1, 1), (3, 3), (1, 3), (3, 40), (5000, 1), (2, 60_000), (300, 300)]:
        prepared = preparer.prepare(file_of(picture(*size)), {}, b"")
        assert not isinstance(prepared, str), (size, prepared)
        assert prepared.image.shape[1] == 3
        assert prepared.text.count(spec.image_token) == prepared.image.num_tokens


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = file_of(picture(5, 3), exif=exif)
    assert np.array_equal(decode(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


def test_a_requests_options_leave_no_trace_in_the_next(vision):
    preparer = ImagePreparer(resolve(Settings(model=str(vision().path)), "cpu").vision)
    assert preparer.prepare(picture(64, 64), {"max_pixels": 1024}, b"").image.grid == (4, 4)
    assert preparer.prepare(picture(64, 64), {"min_pixels": 64}, b"").image.grid == (8, 8)


@pytest.mark.parametrize("family", KINDS)
def test_any_value_of_an_option_gives_an_image_or_a_cause(vision, family):
    spec = resolve(Settings(model=str(vision(family).path)), "cpu").vision
    preparer = ImagePreparer(spec)
    sizes = [{"longest_edge": 0}, {"longest_edge": "a"}, {"shortest_edge": 9}, {"height": 9, "width": 9}, {"a": 1}]
    for option, value in itertools.product(spec.options, [0, -1, 1, 2.5, True, "a", [], [1], [9, 9], {}, *sizes]):
        options = {"do_pan_and_scan": True} if family == "gemma3" else {}
        prepared = preparer.prepare(picture(600, 300), options | {option: value}, b"")
        assert isinstance(prepared, str) or prepared.text.count(spec.image_token) == prepared.image.num_tokens


def test_base64_may_lack_its_padding_and_have_line_breaks():
    content = file_of(picture(5, 4))
    url = data_url(content)
    assert files.read_data_url(url.rstrip("=")) == files.read_data_url(f"{url[:60]}\n{url[60:]}") == content


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: b"%PDF-1.7", "is no JPEG, PNG"),
        (lambda: file_of(picture(64, 64), "JPEG")[:900], "is damaged or cut off"),
        (lambda: file_of(Image.new("1", (12_000, 11_000))), "has more than 120,000,000 pixels"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(make, said):
    with pytest.raises(BadImage, match=said):
        decode(make())


def test_only_files_within_the_allowed_folder_are_read(tmp_path):
    folder = tmp_path / "allowed"
    folder.mkdir()
    (folder / "a b.png").write_bytes(b"inside")
    (tmp_path / "secret").write_bytes(b"outside")
    (folder / "link").symlink_to(tmp_path / "secret")
    assert files.read_file_url((folder / "a b.png").as_uri(), str(folder)) == b"inside"
    for name in ("link", "../secret", "%2e%2e/secret", "../absent"):
        with pytest.raises(BadImage, match="outside --allowed-local-media-path"):
            files.read_file_url(f"file://{folder}/{name}", str(folder))
    with pytest.raises(BadImage, match="no --allowed-local-media-path"):
        files.read_file_url((folder / "a b.png").as_uri(), None)


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, kind, target = [*self.path.split("/", 2), ""][:3]
        self.send_response({"moved": 302, "loop": 302, "absent": 404}.get(kind, 200))
        self.send_header("Location", target if kind == "moved" else self.path)
        self.end_headers()
        try:
            self.wfile.write(bytes(2000) if kind == "large" else b"file")
            while kind == "slow":
                time.sleep(0.05)
                self.wfile.write(b".")
        except OSError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.paths = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def get(url, *allowed):
    return asyncio.run(fetch.fetch(url, allowed))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "allowed.example@127.0.0.1"])
def test_an_address_that_is_not_public_is_never_connected_to(site, host):
    with pytest.raises(BadImage, match="not public.*--allowed-media-domains"):
        get(f"http://{host}:{site.server_port}/image")
    assert site.paths == []


def test_only_public_addresses_count_as_such():
    private = ["10.1.2.3", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "::1", "fd00::1", "fe80::1"]
    private += ["::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"]
    assert not any(map(fetch.is_public, private))
    assert all(map(fetch.is_public, ["93.184.215.14", "2606:2800::1", "64:ff9b::5db8:d70e"]))


def test_a_named_host_is_fetched_from_and_each_redirect_is_checked(site):
    assert get(f"{site.url}/moved/{site.url}/image", "127.0.0.1") == b"file"
    with pytest.raises(BadImage, match="'localhost', which --allowed-media-domains does not name"):
        get(f"{site.url}/moved/http://localhost:{site.server_port}/hidden", "127.0.0.1")
    with pytest.raises(BadImage, match="is no http"):
        get(f"{site.url}/moved/file:///absent", "127.0.0.1")
    assert "/hidden" not in site.paths


@pytest.mark.parametrize(
    ("path", "said"),
    [("slow", "did not arrive within"), ("large", "is larger than"), ("loop", "redirects more"), ("absent", "404")],
)
def test_a_fetch_has_limits(site, monkeypatch, path, said):
    monkeypatch.setattr(fetch, "FETCH_SECONDS", 0.3 if path == "slow" else 60)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    with pytest.raises(BadImage, match=said):
        get(f"{site.url}/{path}", "127.0.0.1")
