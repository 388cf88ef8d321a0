"""`detect` on folders and videos."""

import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import diffpillars
from diffpillars import InputError, Instances, Model, Scene, save_image
from diffpillars.io.videos import Video

av = pytest.importorskip("av")  # `make gpu` also runs where it is missing

TIMES = [0, 40, 80, 200, 240]  # in milliseconds, with a gap


class Photometer(Model):
    """It finds one box ahead, whose score is the image's brightness."""

    classes = ("box",)

    def __init__(self):
        super().__init__()
        self.box = torch.nn.Parameter(torch.tensor([6.0, 0, 0, 1, 2, 1, 0]))

    def predict(self, images, projections):
        labels = torch.zeros(len(images), 1, dtype=torch.int64)
        return Instances(
            self.box.expand(len(images), 1, 7), labels, images.mean((1, 2, 3))[:, None]
        )


def write_video(path, frames, codec="ffv1", rotation=0, pixel_aspect=None):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 25)
        stream.codec_context.height, stream.codec_context.width, _ = frames[0].shape
        stream.codec_context.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        if rotation:
            stream.set_display_rotation(rotation)
        for time, pixels in zip(TIMES, frames, strict=False):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = time
            frame.time_base = Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


@pytest.fixture
def clip(tmp_path):
    frames = [np.full((65, 97, 3), 40 * (i + 1), np.uint8) for i in range(5)]
    return write_video(tmp_path / "my clip.MKV", frames)


def test_each_frame_gets_a_scene_and_the_video_gets_the_boxes(clip, tmp_path):
    out = tmp_path / "out"
    assert len(diffpillars.detect(Photometer(), clip, out=out, focal=90, limit=2).scenes) == 2
    summary = diffpillars.detect(Photometer(), clip, out=out, focal=90, video=True, resume=True)
    assert [path.name for path in summary.scenes] == [f"my clip_00000{i}.json" for i in range(5)]
    scenes = [Scene.load(path) for path in summary.scenes]
    assert [round(255 * scene.objects[0].score) for scene in scenes] == [40, 80, 120, 160, 200]
    assert (scenes[0].camera.focal, scenes[0].camera.size) == ((90, 90), (65, 97))

    with av.open(str(out / "videos/my clip.mp4")) as file:
        frames = list(file.decode(video=0))
    assert [round(1000 * frame.time) for frame in frames] == TIMES
    for i, frame in enumerate(frames):
        red, green, _ = frame.to_ndarray(format="rgb24").astype(int).transpose(2, 0, 1)
        assert red.shape == (66, 98) and abs(red[60, 5] - 40 * (i + 1)) < 4
        assert (red - green)[32, 30:35].max() > 30  # the front's left edge, at 48.5 - 90 / 5.5
    with pytest.raises(InputError, match="already exists"):
        diffpillars.detect(Photometer(), clip, out=out, focal=90, video=True)


def test_a_phones_video_is_read_upright_and_in_any_order(tmp_path):
    frames = [np.zeros((32, 64, 3), np.uint8) for _ in range(3)]
    frames[0][:, :16] = 255
    video = Video(write_video(tmp_path / "a.mp4", frames, "libx264", rotation=-90))
    assert video.count == 3 and video.frame(2).max() < 10
    first = video.frame(0)  # a quarter turn clockwise takes the left side to the top
    assert first.shape == (64, 32, 3) and first[:12].min() > 200 and first[20:].max() < 50


def test_a_folder_gives_its_pictures_in_order(clip, tmp_path):
    for name in ("b.JPG", "a.png", ".hidden.png", "inner/c.png"):
        save_image(torch.rand(3, 20, 30), tmp_path / "in" / name)
    (tmp_path / "in/notes.txt").write_text("no picture")
    summary = diffpillars.detect(
        Photometer(), [tmp_path / "in", clip], out=tmp_path, fov=60, limit=3
    )
    assert [path.stem for path in summary.scenes] == ["a", "b", "my clip_000000"]


def test_the_command_takes_a_video_without_a_camera_and_a_limit(cli, generated):
    write_video("clip.mp4", [np.array(Image.open("a.png").convert("RGB"))] * 2, "libx264")
    assert "1 scene file(s) with 7 objects" in cli("detect clip.mp4 --limit 1 --out out")
    assert "out/videos" in cli("detect clip.mp4 --limit 1 --out out --video --resume")
    assert "2 scene file(s)" in cli("detect --limit 2 --out two --data", generated)


def test_mistakes(cli, clip):
    Path("text.mp4").write_text("no video")
    shutil.copy(clip, "cut.mkv")
    Path("cut.mkv").write_bytes(Path("cut.mkv").read_bytes()[:200])
    Path("empty").mkdir()
    for options, says in {
        "text.mp4": "cannot read video text.mp4",
        "cut.mkv": "cannot read video cut.mkv",
        "absent.mp4": "no such file",
        "empty": "holds no images",
        "a.png --video": "no input is one",
        "a.png --focal 0": "--focal must be a positive",
        "a.png --focal 9 --fov 9": "only one of --focal and --fov",
        "a.png --limit 0": "--limit must be at least 1",
        "a.png --min-score 30": "--min-score must be between 0 and 1",
    }.items():
        assert says in cli(f"detect {options} --out out", fails=True)
    assert not Path("out").exists()


def test_an_earlier_video_never_stays_beside_new_results(clip, tmp_path):
    out = tmp_path / "out"
    drawn = out / "videos/my clip.mp4"
    other = shutil.copy(clip, tmp_path / "other.mkv")
    diffpillars.detect(Photometer(), [clip, other], out=out, focal=90, video=True)
    first = drawn.read_bytes()
    diffpillars.detect(Photometer(), clip, out=out, focal=70, video=True, overwrite=True)
    second = drawn.read_bytes()
    assert second != first and not [*out.glob("replaced*")]
    diffpillars.detect(Photometer(), clip, out=out, focal=90, overwrite=True)
    assert [path.name for path in drawn.parent.iterdir()] == ["other.mp4"]
    assert (out / "replaced-results-1/videos/my clip.mp4").read_bytes() == second
    diffpillars.detect(Photometer(), clip, out=out, focal=90, min_score=0.5, overwrite=True)
    assert not [*drawn.parent.iterdir()]  # those results were of other options


def test_a_video_of_ones_own_stays_where_it_is(tmp_path):
    (tmp_path / "videos").mkdir()
    own = write_video(tmp_path / "videos/a.mp4", [np.zeros((32, 64, 3), np.uint8)], "libx264")
    before = own.read_bytes()
    for _ in range(2):
        diffpillars.detect(Photometer(), own, out=tmp_path, fov=60, overwrite=True)
    copy = shutil.copy(own, tmp_path)
    with pytest.raises(InputError, match="is not this run's"):
        diffpillars.detect(Photometer(), copy, out=tmp_path, fov=60, video=True, resume=True)
    assert own.read_bytes() == before


def test_wide_pixels_are_made_square_before_the_turn(tmp_path):
    frames = [np.zeros((36, 48, 3), np.uint8)]
    path = write_video(tmp_path / "a.mp4", frames, "libx264", 90, pixel_aspect=Fraction(4, 3))
    assert Video(path).frame(0).shape == (64, 36, 3)
