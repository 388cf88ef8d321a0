"""The studio in headless Chromium. STUDIO_SCREENSHOTS names a folder in which to keep pictures."""

import io
import json
import os
import shutil
import socket
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from scipy.ndimage import binary_erosion
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from diffpillars import Camera, InputError, Scene, load_image
from diffpillars.rendering import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.studio.editor import Editor
from diffpillars.studio.page import Page
from diffpillars.studio.server import LocalServer

READ_IMAGE = """async label => {
    const caption = [...document.querySelectorAll("p")].find(p => p.textContent === label);
    const image = caption?.parentElement.querySelector("img");
    if (!image?.complete || image.naturalWidth < 100) return null;
    const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight);
    canvas.getContext("2d").drawImage(image, 0, 0);
    return new Uint8Array(await (await canvas.convertToBlob()).arrayBuffer());
}"""


@pytest.fixture
def editor(bundled):
    return Editor(bundled, {}, DEMO_IMAGE, Camera.load(DEMO_CAMERA))


@pytest.fixture
def studio(editor):
    with closing(Page(LocalServer("127.0.0.1", 0), editor)) as page:
        yield page


@pytest.fixture
def tab(studio):
    """The studio's page, which may ask nothing of any other address."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as driver:
        flags = ["--enable-unsafe-swiftshader", "--disable-background-networking"]
        tab = driver.chromium.launch(executable_path=chromium, args=flags).new_page()
        tab.set_viewport_size({"width": 1400, "height": 800})
        tab.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        asked = []
        tab.context.on("request", lambda request: asked.append(request.url))
        tab.on("websocket", lambda connection: asked.append(connection.url))
        tab.goto(studio.server.url)
        yield tab
    hosts = {urlsplit(url).netloc for url in asked if not url.startswith(("data:", "blob:"))}
    assert hosts == {urlsplit(studio.server.url).netloc}


def until(tab, condition):
    for _ in range(450):
        if condition():
            return
        tab.wait_for_timeout(200)
    pytest.fail("the page never got there")


def shows(tab, editor):
    """Waits until the browser's render is that of the editor's scene."""
    want = editor.render(editor.draft).movedim(0, -1).numpy() * 255

    def is_shown():
        content = tab.evaluate(READ_IMAGE, "Render")
        got = content and np.array(Image.open(io.BytesIO(bytes(content))).convert("RGB"))
        return bool(content) and got.shape == want.shape and np.abs(got - want).max() < 2

    until(tab, is_shown)
    return want


def upload(tab, name, content):
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    tab.locator("input[type=file]").set_input_files(file)


def screenshot(tab, name):
    if folder := os.environ.get("STUDIO_SCREENSHOTS"):
        tab.screenshot(path=f"{folder}/{name}.png")


def test_open_move_undo_and_save_in_a_browser(tab, editor, tmp_path):
    def press(name):
        before = editor.draft
        tab.get_by_role("button", name=name, exact=True).click()
        until(tab, lambda: editor.draft is not before)

    upload(tab, "<b>mon image.PNG", DEMO_IMAGE.read_bytes())
    expect(tab.get_by_role("status").filter(has_text="<b>mon image")).to_contain_text("assumed")
    upload(tab, "camera.json", DEMO_CAMERA.read_bytes())
    until(tab, lambda: not editor.draft.scene.camera.nominal)
    opened, first = editor.draft.scene, shows(tab, editor)
    screenshot(tab, "opened")

    tab.get_by_label("x", exact=True).fill("-2.5")
    until(tab, lambda: editor.draft.scene.objects[0].box[0] == -2.5)
    assert (np.abs(shows(tab, editor) - first).max(axis=2) > 30).sum() > 1000
    assert editor.draft.scene.objects[1:] == opened.objects[1:]
    screenshot(tab, "moved")

    moved = editor.draft
    upload(tab, "<i>broken.png", DEMO_IMAGE.read_bytes()[:2000])
    expect(tab.get_by_role("alert").filter(has_text="cannot read")).to_contain_text("<i>broken.png")
    assert editor.draft is moved
    screenshot(tab, "refused")

    press("Copy")
    assert editor.draft.scene.labels == [*opened.labels, opened.labels[0]]
    press("Delete")
    for name in ("Scene", "Picture"):
        with tab.expect_download() as download:
            tab.get_by_role("button", name=name, exact=True).click()
        download.value.save_as(tmp_path / name)
    assert Scene.load(tmp_path / "Scene") == moved.scene
    torch.testing.assert_close(
        load_image(tmp_path / "Picture"), editor.render(moved), atol=0.003, rtol=0
    )
    for _ in range(3):
        press("Undo")
    assert editor.draft.scene == opened and (shows(tab, editor) == first).all()


def test_dragging_the_handle_is_one_step(tab, studio, editor):
    editor.change(editor.draft.placed(0.0, 0.0, 0.0))
    studio._select(0)
    shows(tab, editor)
    tab.get_by_role("button", name="Top", exact=True).click()
    tab.wait_for_timeout(3000)
    middle = {"x": 600, "y": 300, "width": 140, "height": 160}
    view = np.array(Image.open(io.BytesIO(tab.screenshot(clip=middle))).convert("RGB"))
    square = binary_erosion(np.abs(view - np.array([34, 139, 230])).max(axis=2) < 30, iterations=4)
    (y, x), steps = np.argwhere(square).mean(axis=0) + np.array([300, 600]), len(editor.past)
    tab.mouse.move(x, y, steps=2)
    tab.mouse.down()
    tab.mouse.move(x + 160, y + 90, steps=4)
    tab.mouse.up()
    screenshot(tab, "dragged")
    until(tab, lambda: np.hypot(*editor.draft.scene.objects[0].box[:2]) > 1.5)
    assert len(editor.past) == steps + 1


def test_history(editor):
    start = editor.draft
    for x in (1.0, 2.0):
        editor.change(editor.draft.placed(x, 0.0, 0.5), gesture="drag")
    editor.change(replace(editor.draft, orbit=30))
    last = editor.draft
    editor.upload(*editor.saved(".json"))
    assert editor.draft.scene == replace(last.scene, camera=start.scene.camera.orbit(30))
    for _ in range(4):
        editor.undo()
    assert editor.draft is start and len(editor.future) == 3
    editor.redo(), editor.redo()
    assert editor.draft is last
    while editor.draft.scene.objects:
        editor.change(editor.draft.deleted())
    with pytest.raises(InputError, match="no object 0"):
        editor.draft.copied()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.jpg", b"", "cannot read image empty.jpg"),
        ("notes.json", b"hello", "notes.json: it is not valid JSON"),
        ("other.JSON", b"{}", "other.JSON: it has no format_version"),
        (
            "camera.json",
            json.dumps(json.loads(DEMO_CAMERA.read_text()) | {"width": 9}).encode(),
            "its camera is 9 x",
        ),
    ],
)
def test_a_bad_upload_changes_nothing(name, content, message, editor):
    before = editor.draft
    with pytest.raises(InputError, match=message):
        editor.upload(name, content)
    assert editor.draft is before and not editor.past


def test_it_keeps_to_itself(studio, tmp_path):
    server, own = studio.server, tmp_path / "own.txt"
    own.write_text("private")
    assert server.get_host() == "127.0.0.1" and server.request_share_url() is None
    for path, status in (("/", 200), (f"/{own}", 404), (f"{'/..' * 20}{own}", 404)):
        with closing(HTTPConnection("127.0.0.1", server.get_port())) as connection:
            connection.request("GET", path)
            assert connection.getresponse().status == status

    address = server.url.replace("http", "ws")
    with connect(address, origin=server.url, proxy=None):
        pass
    with (
        pytest.raises(InvalidStatus, match="403"),
        connect(address, origin="http://localhost.example", proxy=None),
    ):
        pass


def test_a_port_in_use_is_an_error(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in cli(f"studio --port {taken.getsockname()[1]}", fails=True)
