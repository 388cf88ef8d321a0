"""The studio's web application: the page's files, and the requests that the page makes."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, request
from torch import Tensor
from werkzeug.exceptions import RequestEntityTooLarge

from diffpillars.errors import InputError, UnexplainedImage
from diffpillars.images import resize, save_image
from diffpillars.structures import Scene
from diffpillars.studio.actions import apply_action
from diffpillars.studio.content import file_content
from diffpillars.studio.draft_file import draft_content
from diffpillars.studio.editor import Editor
from diffpillars.studio.files import open_upload
from diffpillars.studio.state import render_id
from diffpillars.studio.worker import Worker

MAX_UPLOAD = 2**28  # bytes
PREVIEW_SIDE = 960  # the longest side of a picture on the page, in pixels
CACHED_RENDERS = 32


def create_app(worker: Worker, editor: Editor, out: Path) -> Flask:
    """All tabs share `editor`. A request that is refused changes nothing."""
    app = Flask(__name__, static_folder="page")
    app.config["MAX_CONTENT_LENGTH"] = MAX_UPLOAD

    @lru_cache(CACHED_RENDERS)
    def preview(scene: Scene) -> bytes:
        height, width = _preview_size(scene.camera.size)
        return _png(worker.render(scene, scene.camera.resized(width, height)))

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/api/state")
    def state() -> dict[str, Any]:
        return editor.state()

    @app.post("/api/edit")
    def edit() -> dict[str, Any]:
        apply_action(worker, editor, request.get_data())
        return editor.state()

    @app.post("/api/open")
    def upload() -> dict[str, Any]:
        name = request.args["name"]
        scene = request.args["scene"]
        open_upload(worker, editor, out, name, request.get_data(), scene, "force" in request.args)
        return editor.state()

    @app.get("/api/render")
    def render() -> Response:
        scene = editor.draft.shown
        return _picture(preview(scene), render_id(scene))

    @app.get("/api/photo")
    def photo() -> Response:
        opened = editor.draft.photo or abort(404)
        return _picture(
            _png(resize(opened.pixels, _preview_size(opened.found.camera.size))), opened.id
        )

    @app.get("/api/saved.json")
    def saved_scene() -> Response:
        return Response(draft_content(editor.draft), mimetype="application/json")

    @app.get("/api/saved.png")
    def saved_picture() -> Response:
        scene = editor.draft.shown
        return _picture(_png(worker.render(scene, scene.camera)), render_id(scene))

    app.register_error_handler(InputError, _refusal)
    app.register_error_handler(RequestEntityTooLarge, _too_large)
    return app


def _refusal(error: InputError) -> tuple[dict[str, Any], int]:
    if isinstance(error, UnexplainedImage):
        return {"reason": error.reason, "canForce": True}, 422
    return {"reason": str(error)}, 422


def _too_large(error: RequestEntityTooLarge) -> tuple[dict[str, Any], int]:
    return {"reason": f"it is over the limit of {MAX_UPLOAD // 2**20} MiB"}, 413


def _preview_size(size: tuple[int, int]) -> tuple[int, int]:
    scale = min(PREVIEW_SIDE / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _png(image: Tensor) -> bytes:
    return file_content(partial(save_image, image), ".png")


def _picture(content: bytes, name: str) -> Response:
    """The header says which picture this is, since the draft may have changed meanwhile."""
    return Response(content, mimetype="image/png", headers={"Picture-Id": name})
