"""A user of the studio: real keys and mouse movements in a browser, and plain HTTP beside it."""

import base64
import io
import json
import os
import uuid
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import numpy as np
from PIL import Image

PIXELS = """image => {
    const canvas = document.createElement("canvas");
    [canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
    canvas.getContext("2d").drawImage(image, 0, 0);
    return canvas.toDataURL();
}"""


def png(pixels):
    """An array ``[H, W, 3]`` of bytes, as the content of a file."""
    Image.fromarray(pixels).save(content := io.BytesIO(), "png")
    return content.getvalue()


def pixels_of(content):
    return np.array(Image.open(io.BytesIO(content)).convert("RGB"))


def look(state):
    """What a state shows of its scene, without the ids and the history that each run has anew."""
    objects = [
        {name: value for name, value in item.items() if name != "id"} for item in state["objects"]
    ]
    names = "selected", "orbit", "elevation", "estimated", "isForced", "render", "photo"
    return {"objects": objects} | {name: state[name] for name in names}


class Client:
    """Makes the requests that the page makes."""

    def __init__(self, url):
        self.url = url
        self.own_page = {"X-Studio": parse_qs(urlsplit(url).query)["token"][0]}

    def request(self, path, body=None, headers=None):
        """The response's status and content."""
        headers = self.own_page if headers is None else headers
        with closing(HTTPConnection(urlsplit(self.url).netloc)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def json(self, path, body=None):
        return json.loads(self.request(path, body)[1])

    def message(self, kind, index=None, **fields):
        """An edit of the scene as it is now, and of the object with this number."""
        state = self.state
        named = {"type": kind, "scene": state["id"], "revision": state["revision"]}
        if index is not None:
            named["object"] = state["objects"][index]["id"]
        return json.dumps(named | fields)

    def edit(self, kind, index=None, **fields):
        return self.json("/api/edit", self.message(kind, index, **fields))

    def move(self, index, **values):
        return self.edit("Place", index, values=values, gesture=uuid.uuid4().hex)

    def open(self, name, content, **options):
        query = urlencode({"name": name, "scene": self.state["id"], **options})
        return self.json(f"/api/open?{query}", content)

    @property
    def boxes(self):
        return [item["box"] for item in self.state["objects"]]

    @property
    def state(self):
        return self.json("/api/state")


class User:
    """Works a Playwright page, and reads what came of it from the server."""

    def __init__(self, tab, client):
        self.tab, self.client = tab, client
        self.status, self.alert = tab.get_by_role("status"), tab.get_by_role("alert")
        self.is_hurried = False  # then it looks at the page without waiting for running work
        self.work = tab.locator("[role=progressbar]")

    def wait(self):
        """Waits until the page shows no running work."""
        self.tab.locator("[role=progressbar]:empty").wait_for(state="attached")

    @property
    def state(self):
        self.wait()
        return self.client.state

    @property
    def boxes(self):
        self.wait()
        return self.client.boxes

    @property
    def selected(self):
        """The number of the object that this tab has selected, or None."""
        self.wait()
        pressed = self.tab.locator("#objects [aria-pressed=true]").all_inner_texts()
        return int(pressed[0].partition(":")[0]) if pressed else None

    def button(self, name):
        return self.tab.get_by_role("button", name=name, exact=True)

    def field(self, label):
        return self.tab.get_by_label(label, exact=True)

    def press(self, name):
        self.button(name).click()
        self.wait()

    def type(self, label, text):
        """Clicks a field and types, and lets the server answer after every key."""
        self.field(label).click()
        for key in text:
            self.tab.keyboard.press(key)
            self.wait()

    def choose(self, name, content):
        with self.tab.expect_file_chooser() as chooser:
            self.button("Open…").click()
        chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": content})

    def open(self, name, content):
        self.choose(name, content)
        self.wait()

    def save(self, button):
        """The name and the content of the download."""
        with self.tab.expect_download() as download:
            self.press(button)
        return download.value.suggested_filename, Path(download.value.path()).read_bytes()

    def rectangle(self, selector):
        """The left, top, width and height of the first element that matches."""
        if not self.is_hurried:
            self.wait()
        script = "x => document.querySelector(x).getBoundingClientRect().toJSON()"
        found = self.tab.evaluate(script, selector)
        return np.array([found[name] for name in ("x", "y", "width", "height")])

    def middle(self, selector):
        corner, size = self.rectangle(selector).reshape(2, 2)
        return corner + size / 2

    def number(self, view, index):
        """Where an object's number is, in "render", "photo", "plan" or "stage"."""
        return self.middle(f'#{view} .number[data-index="{index}"] rect')

    def drag(self, start, end):
        self.tab.mouse.move(*start)
        self.tab.mouse.down()
        self.tab.mouse.move(*end, steps=3)
        self.tab.mouse.up()

    def layout(self):
        """Where every control is, but for the objects' and a refusal's."""
        self.wait()
        controls = self.tab.locator("header button, fieldset :is(button, input), .title button")
        return controls.evaluate_all("all => all.map(x => x.getBoundingClientRect().toJSON())")

    def render(self):
        """The pixels of the render on the page."""
        self.wait()
        address = self.tab.get_by_alt_text("Render", exact=True).evaluate(PIXELS)
        return pixels_of(base64.b64decode(address.partition(",")[2]))

    def screenshot(self, name):
        if folder := os.environ.get("STUDIO_SCREENSHOTS"):
            self.tab.screenshot(path=f"{folder}/{name}.png")
