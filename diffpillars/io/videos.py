"""Reads and writes videos, with PyAV."""

from collections.abc import Callable
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from diffpillars.errors import InputError
from diffpillars.files import atomic, reading
from diffpillars.runtime.console import progress_bar

VIDEO_SUFFIXES = ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".ts"
MARK = "Boxes drawn by diffpillars"  # the comment in a video that `save_redrawn` wrote

Pixels = NDArray[np.uint8]  # [H, W, 3]


class Video:
    """A video's frames, upright and with square pixels, and at most `limit` of them."""

    def __init__(self, path: Path, limit: int | None = None) -> None:
        self.path = path
        # Many files state no count, or a wrong one.
        with closing(self._decode()) as frames:
            counted = progress_bar(islice(frames, limit), "count", "frame", leave=False)
            self.count = sum(1 for _ in counted)
        if not self.count:
            raise InputError(f"cannot read video {path}: it has no frames")
        self._frames = self._decode()
        self._position = 0

    def frame(self, index: int) -> Pixels:
        """A frame's pixels. Going back to an earlier one starts the decoding again."""
        if index < self._position:
            self._frames = self._decode()
            self._position = 0
        frame = next(islice(self._frames, index - self._position, None), None)
        if frame is None:
            raise InputError(f"cannot read video {self.path}: it no longer has a frame {index}")
        self._position = index + 1
        if self._position == self.count:
            self._frames.close()
        return self._as_played(frame)

    def save_redrawn(self, path: Path, redraw: Callable[[int, Pixels], Pixels]) -> None:
        """Writes each frame as `redraw` changes it, at its own time, in H.264 and without sound."""
        import av

        with (
            closing(self._decode()) as frames,
            atomic(path) as partial,
            av.open(str(partial.absolute()), "w") as output,
        ):
            output.metadata["comment"] = MARK
            stream: Any = None
            last_time = -1
            for index in progress_bar(range(self.count), "draw", "frame"):
                source = next(frames)
                pixels = redraw(index, self._as_played(source))
                height, width, _ = pixels.shape
                pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
                if stream is None:
                    stream = output.add_stream("libx264", self._rate, {"crf": "18"})
                    codec = stream.codec_context
                    codec.height, codec.width, _ = pixels.shape
                    codec.time_base = self._time_base
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                even_time = round(index / self._rate / self._time_base)
                last_time = max(even_time if source.pts is None else source.pts, last_time + 1)
                frame.pts = last_time
                frame.time_base = self._time_base
                output.mux(stream.encode(frame))
            output.mux(stream.encode())

    def _decode(self) -> Any:
        """A generator of the frames. FFmpeg may follow no address that the file names."""
        import av  # slow to import

        with (
            reading(self.path, "video", av.FFmpegError),
            av.open(str(self.path.absolute()), options={"protocol_whitelist": "file"}) as file,
        ):
            if not file.streams.video:
                raise ValueError("it has no pictures")
            stream = file.streams.video[0]
            self._rate: Any = stream.guessed_rate or 25
            self._time_base: Any = stream.time_base
            self._pixel_aspect = stream.sample_aspect_ratio or 1
            yield from file.decode(stream)

    def _as_played(self, frame: Any) -> Pixels:
        pixels = frame.to_ndarray(format="rgb24", width=round(frame.width * self._pixel_aspect))
        return np.rot90(pixels, round(frame.rotation / 90))


def is_redrawn(path: Path) -> bool:
    """Whether this is a video that `Video.save_redrawn` wrote."""
    if not path.is_file():
        return False
    import av

    with suppress(av.FFmpegError, OSError), av.open(str(path.absolute()), format="mp4") as file:
        return file.metadata.get("comment") == MARK
    return False
