"""The studio in headless Chromium. STUDIO_SCREENSHOTS names a folder in which to keep pictures."""

import json
import math
import re
import shutil
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from diffpillars import Scene
from diffpillars.api.demo import DEMO_CAMERA, DEMO_IMAGE
from diffpillars.images import to_bytes
from diffpillars.studio import open_studio
from tests.model.studio_model import QuickModel
from tests.model.studio_user import Client, User, look, pixels_of, png

PATIENCE = 60_000  # milliseconds
PHOTO = pixels_of(DEMO_IMAGE.read_bytes())
TOPMOST = "([x, y]) => document.elementsFromPoint(x, y).map(e => e.closest('[data-part]')?.dataset)"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-background-networking"]
        yield driver.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="module")
def window(browser):
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.set_default_timeout(PATIENCE)
    return context


@pytest.fixture
def model(request):
    """The real one only where a test asks for `bundled` too."""
    return request.getfixturevalue("bundled") if "bundled" in request.fixturenames else QuickModel()


@pytest.fixture
def running():
    """Closing it stops the test's studio."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def studio(running, model, tmp_path):
    return running.enter_context(open_studio(model, port=0, out=tmp_path / "<b>kept"))


@contextmanager
def visit(window, url):
    """A new tab. The page may throw no error, and may ask nothing of any other address."""
    asked = []
    errors = []
    with window.new_page() as tab:
        tab.on("request", lambda request: asked.append(request.url))
        tab.on("pageerror", lambda error: errors.append(error))
        # A tab's first route takes effect late, so `held` would let an early request slip past.
        tab.route("**/never", lambda route: route.abort())
        tab.goto(url)
        user = User(tab, Client(url))
        user.wait()
        yield user
    assert not errors
    assert {urlsplit(x.removeprefix("blob:")).netloc for x in asked} == {urlsplit(url).netloc}


@pytest.fixture
def user(window, studio):
    """At the demo."""
    with visit(window, studio.url) as user:
        yield user


@contextmanager
def held(user, path):
    """Keeps the page's requests for this path from the server until the block ends."""
    routes, is_held = [], True
    user.tab.route(f"**/api/{path}*", lambda x: routes.append(x) if is_held else x.continue_())
    user.is_hurried = True
    yield routes
    user.is_hurried = False
    is_held = False
    for route in routes:
        route.continue_()


@contextmanager
def slow(user, model, start):
    """The work that `start` asks of the model has begun, and goes on until the block ends."""
    with model.slow() as wait_for_work:
        with user.tab.expect_request(lambda request: request.method == "POST"):
            start()
        wait_for_work()
        user.is_hurried = True
        yield
        user.is_hurried = False


def edit_arrives(user):
    """A block that ends once the server has answered an edit."""
    return user.tab.expect_response("**/api/edit")


def copy_three_times(user):
    for _ in range(3):
        user.button("Copy").click()
    assert len(user.boxes) == 10


def test_a_negative_number_can_be_typed_key_by_key(user):
    before = user.boxes
    user.type("x", "-0.5")
    user.type("y", "-0,5")
    user.tab.keyboard.press("Enter")
    assert [user.field(name).input_value() for name in "xy"] == ["-0.5", "-0.5"]
    assert user.boxes == [[-0.5, -0.5, *before[0][2:]], *before[1:]]
    user.tab.keyboard.press("Control+z")
    assert user.boxes[0][:2] == [-0.5, before[0][1]]
    assert float(user.field("y").input_value()) == pytest.approx(before[0][1], abs=1e-3)


def test_a_heading_can_be_typed_with_decimals(user):
    user.press("1: cube")
    user.type("Heading", "22.5")
    user.tab.keyboard.press("Tab")
    assert user.field("Heading").input_value() == "22.5"
    assert user.boxes[1][6] == pytest.approx(math.radians(22.5))
    user.type("Heading", "north")
    expect(user.field("Heading")).to_have_attribute("aria-invalid", "true")
    user.tab.keyboard.press("Enter")
    assert user.field("Heading").input_value() == "22.5"


def test_a_field_can_be_used_again_and_again(user):
    rounds = ("x", "-0.5", "-0.5"), ("x", "1.5", "1.5"), ("x", "5x", "1.5"), ("Orbit", "270", "-90")
    for name, typed, shown in rounds:
        user.field(name).click()
        user.tab.keyboard.type(typed)
        user.tab.keyboard.press("Enter")
        expect(user.field(name)).to_have_value(shown)
    assert user.boxes[0][0] == 1.5


@pytest.mark.parametrize("view", ["render", "stage"])
def test_a_handle_over_a_taller_box_moves_its_object(view, user):
    small, tall = 5, 0
    user.press("5: cylinder")
    before, tip = user.boxes, user.middle(f'#{view} .handle[data-part="x"] circle')
    handle, *under = filter(None, user.tab.evaluate(TOPMOST, tip.tolist()))
    assert handle["part"] == "x" and f"{tall}" in [shape["index"] for shape in under]
    assert before[tall][5] > 1.5 * before[small][5]

    landmark = user.number(view, 6)
    user.drag(tip, tip + 0.7 * (tip - user.number(view, small)))
    after = user.boxes
    user.screenshot(f"handle-{view}")
    assert after[small][0] > before[small][0] + 0.2 and after[small][1:] == before[small][1:]
    assert after[:small] == before[:small] and (user.number(view, 6) == landmark).all()
    user.press("Undo")
    assert user.boxes == before and not user.state["canUndo"]


def test_objects_follow_the_mouse_and_the_ring_turns_them(user):
    before, start = user.boxes, user.number("render", 1)
    user.drag(start, end := start + np.array([-150, 20]))
    assert user.number("render", 1) == pytest.approx(end, abs=1)
    left, top, width, height = user.rectangle("#plan .ring .line")
    user.drag((left, top + height / 2), (left + width / 2, top + height))
    moved = user.boxes
    assert (moved[1][6] - before[1][6]) % math.tau == pytest.approx(math.pi / 2, abs=0.1)
    user.tab.mouse.click(*user.middle('#photo .box[data-index="6"]'))
    assert user.selected == 6 and user.boxes == moved


def test_a_drag_from_a_low_camera_stays_in_hand(user):
    user.type("Elevation", "-20")
    before, start = user.boxes[1], user.number("render", 1)
    user.drag(start, start + np.array([60, -10]))
    assert 0.5 < math.dist(user.boxes[1][:2], before[:2]) < 2
    assert user.number("render", 1)[0] == pytest.approx(start[0] + 60, abs=5)


def test_the_plan_has_the_axes_of_the_fields(user):
    user.type("x", "0")
    user.type("y", "0")
    origin = user.number("plan", 0)
    user.type("x", "2")
    right, down = user.number("plan", 0) - origin
    assert right > 30 and down == pytest.approx(0, abs=0.01)
    user.drag(user.number("plan", 0), origin + np.array([-right / 2, -right]))
    assert user.boxes[0][:2] == pytest.approx([-1, 2], abs=0.05)


def test_dragging_the_3d_view_moves_only_that_view(user):
    state, start = user.state, user.number("stage", 6)
    corner = user.rectangle("#stage svg")[:2] + 10
    user.drag(corner, corner + np.array([80, 10]))
    assert np.hypot(*(user.number("stage", 6) - start)) > 10 and user.state == state
    user.press("Top")
    assert user.number("stage", 1)[0] > user.number("stage", 6)[0] > user.number("stage", 3)[0]
    user.screenshot("top")
    user.press("Oblique")
    assert (user.number("stage", 6) == start).all()


def test_edits_stay_when_the_camera_is_opened(user, bundled):
    exact = user.boxes
    user.open("<b>mon image.PNG", DEMO_IMAGE.read_bytes())
    expect(user.status).to_contain_text("<b>mon image: 7 objects. The camera was estimated.")
    x, y, _, size = np.array(user.boxes)[:, :4].T
    nearest, leftmost, rightmost = (x - y).argmax(), (x + y).argmin(), (x + y).argmax()
    assert size[nearest] > 1 > max(size[leftmost], size[rightmost])

    start = user.number("render", rightmost)
    user.drag(start, end := start + np.array([10, 120]))
    user.tab.mouse.click(*user.number("render", nearest))
    user.type("x", "1.5")
    user.type("Heading", "30")
    user.tab.mouse.click(*user.number("render", leftmost))
    user.tab.keyboard.press("Delete")
    edited = user.state
    user.screenshot("estimated")

    user.open("camera.json", DEMO_CAMERA.read_bytes())
    expect(user.status).to_have_text("<b>mon image: 6 objects.")
    user.screenshot("camera-opened")
    boxes, (typed, dragged) = user.boxes, (i - (i > leftmost) for i in (nearest, rightmost))
    assert boxes[typed] == pytest.approx([1.5, *exact[1][1:6], math.radians(30)])
    assert user.number("render", dragged) == pytest.approx(end, abs=25)
    assert sum(box in exact for box in boxes) == 4
    user.press("Undo")
    assert look(user.state) == look(edited)


def test_each_drag_of_a_slider_is_one_step(user):
    left, top, width, height = user.rectangle("#orbit-slider")
    thumb = 16  # pixels

    def at(degrees):
        return left + thumb / 2 + (degrees + 180) / 360 * (width - thumb), top + height / 2

    for start, end in ((0, 31), (31, 104)):
        user.drag(at(start), at(end))
        assert user.state["orbit"] == end
    user.screenshot("orbit")
    user.press("Undo")
    assert user.state["orbit"] == 31 and user.field("Orbit").input_value() == "31"
    assert user.field("Orbit slider").input_value() == "31"


def test_undo_stays_under_the_mouse_after_a_refusal(user):
    copy_three_times(user)
    layout = user.layout()
    user.open("notes " * 40 + ".txt", b"hello")
    expect(user.alert).to_be_visible()
    assert user.layout() == layout
    user.tab.mouse.move(*user.middle("#undo"))
    for count in (9, 8):
        user.tab.mouse.down()
        user.tab.mouse.up()
        assert len(user.boxes) == count and user.layout() == layout


def test_three_quick_clicks_undo_three_steps(user):
    before = user.boxes
    copy_three_times(user)
    undo = user.middle("#undo")
    with held(user, "edit"):
        user.tab.mouse.click(*undo, click_count=3)
    assert user.boxes == before


def test_a_text_file_gets_one_plain_refusal(user):
    before = user.state
    user.open("<i>notes.txt", b"hello")
    expect(user.alert).to_have_text(
        "<i>notes.txt was not opened. It is not an image, a scene file or a camera file."
    )
    user.screenshot("text-file")
    expect(user.button("Open anyway")).to_be_hidden()
    assert user.state == before and "success" not in user.tab.inner_text("body")
    user.press("Dismiss")
    expect(user.alert).to_be_hidden()


def test_a_portrait_picture_leaves_the_controls_in_view(user):
    layout = user.layout()
    user.open("portrait.png", png(PHOTO[:, 165:355]))
    assert user.render().shape == (320, 190, 3)
    user.screenshot("portrait")
    assert user.layout() == layout
    assert all(x["bottom"] <= 800 and x["right"] <= 1280 for x in layout)
    assert (user.rectangle("html")[2:] == [1280, 800]).all()


@pytest.mark.parametrize("picture", ["street", "blank"])
def test_a_picture_that_the_model_cannot_explain_is_refused(picture, user, bundled, request):
    content = png(np.full_like(PHOTO, 255))
    if picture == "street":
        content = min(request.getfixturevalue("kitti").glob("training/image_2/*")).read_bytes()
    user.type("x", "1")
    before, render = user.state, user.render()
    user.open(f"{picture}.png", content)
    expect(user.alert).to_contain_text(f"{picture}.png was not opened.")
    user.screenshot(picture)
    assert "force" not in user.alert.inner_text()
    assert user.state == before and (user.render() == render).all()

    user.press("Open anyway")
    expect(user.alert).to_be_hidden()
    expect(user.status).to_contain_text(f"{picture}:")
    expect(user.status).to_contain_text("its objects may be invented")
    user.screenshot(f"{picture}-forced")
    user.press("Undo")
    assert look(user.state) == look(before)
    expect(user.status).to_have_text("demo: 7 objects.")


def test_the_keys_delete_undo_and_redo(user):
    before, keys = user.boxes, user.tab.keyboard
    user.field("x").click()
    keys.press("Delete")
    assert user.boxes == before and user.field("x").input_value() == ""
    user.tab.mouse.click(*user.number("render", 3))
    for key, has_it in (
        ("Delete", False),
        ("Control+z", True),
        ("Control+Shift+Z", False),
        ("Meta+z", True),
        ("Control+y", False),
    ):
        keys.press(key)
        assert user.boxes == (before if has_it else before[:3] + before[4:])
    for _ in range(6):
        user.tab.locator("#objects button").first.click()
        keys.press("Backspace")
        user.wait()
    expect(user.status).to_have_text("demo: 0 objects.")
    expect(user.button("Copy")).to_be_disabled()


def test_deleting_an_object_ends_its_drag(user):
    before, mouse = user.boxes, user.tab.mouse
    mouse.move(*(start := user.number("render", 6)))
    mouse.down()
    mouse.move(*start + 20)
    user.tab.keyboard.press("Delete")
    mouse.move(*start + 60)
    mouse.up()
    assert user.boxes == before[:6]


def test_the_render_is_largest_and_objects_can_be_told_apart(user):
    user.press("1: cube")
    user.screenshot("demo")
    frames = [user.rectangle(f"#{x} .frame")[2:] for x in ("render", "photo", "plan", "stage")]
    height = min(frames[0][1], frames[0][0] / 1.5)
    assert 1.5 * height**2 > 4 * max(width * height for width, height in frames[1:])

    def colors(selector):
        script = "all => all.map(x => [x.textContent[0], x.style.getPropertyValue('--color')])"
        return dict(user.tab.locator(selector).evaluate_all(script))

    listed = colors("#objects button")
    assert len({*listed.values()}) == 7
    for view in ("render", "photo", "plan", "stage"):
        assert colors(f"#{view} .body") == colors(f"#{view} .number") == listed
        expect(user.tab.locator(f"#{view} .body.selected")).to_have_attribute("data-index", "1")
    unnamed = "all => all.filter(x => !(x.labels[0]?.innerText || x.ariaLabel || x.textContent))"
    assert user.tab.locator("input, button").evaluate_all(unnamed) == []

    user.press("Delete")
    assert colors("#objects button")["1"] == listed["2"]
    assert not {"weights", "prior"} & {*re.findall(r"\w+", user.tab.content())}


def test_the_buttons_fill_in_and_draw_a_scene(user):
    kept = user.boxes
    user.press("Fill in")
    assert user.boxes[:7] == kept and len(user.boxes) == 8
    user.screenshot("filled")
    user.press("New scene")
    assert user.boxes[0] != kept[0] and user.state["photo"] is None
    user.press("Undo"), user.press("Undo")
    assert user.boxes == kept


def test_running_work_is_shown(user):
    with held(user, "render"):
        with held(user, "open"):
            user.choose("a.png", DEMO_IMAGE.read_bytes())
            expect(user.work).to_have_text("Opening a.png…")
        expect(user.work).to_have_text("Rendering…")
        expect(user.work).to_be_visible()
        user.screenshot("working")
    expect(user.work).to_be_hidden()


def test_the_render_and_the_saved_files_show_the_edits(user, bundled, tmp_path):
    first = user.render()
    user.type("x", "2")
    user.type("Elevation", "9")
    name, content = user.save("Save scene")
    (path := tmp_path / name).write_bytes(content)
    scene = Scene.load(path)
    assert name == "demo-edited.json" and scene.objects[0].box[0] == 2
    assert scene.camera.position[2] > json.loads(DEMO_CAMERA.read_text())["position"][2] + 1

    want = to_bytes(bundled.render(scene)).movedim(0, -1).numpy().astype(int)
    name, picture = user.save("Save picture")
    assert name == "demo-edited.png" and np.abs(want - first).mean() > 3
    assert np.abs(want - pixels_of(picture)).max() <= 2 and np.abs(want - user.render()).max() <= 2

    scene.save(path)
    user.open("saved.json", path.read_bytes())
    expect(user.tab.get_by_alt_text("Image")).to_be_hidden()
    user.screenshot("scene-file")
    for _ in range(3):
        user.press("Undo")
    assert (user.render() == first).all()


def test_a_restart_brings_back_the_work_and_says_that_an_edit_was_dropped(user, running, studio):
    user.open("mine.png", DEMO_IMAGE.read_bytes())
    user.type("x", "2")
    user.type("Orbit", "40")
    before = user.state
    expect(user.tab.locator("footer")).to_have_text(
        f"Every edit is kept in {studio.folder / 'mine-1.json'}"
    )
    running.close()
    expect(user.alert).to_contain_text("does not answer")
    start = user.number("render", 1)
    user.drag(start, start + 40)
    user.wait()
    user.screenshot("outage")

    port = urlsplit(studio.url).port
    running.enter_context(open_studio(QuickModel(), port=port, out=studio.folder.parent))
    expect(user.status).to_contain_text("mine: 7 objects. This is where you left off.")
    expect(user.alert).to_contain_text("The studio is back. Your last edit was dropped")
    user.screenshot("back")
    assert look(user.state) == look(before)
    user.press("2: sphere")
    user.press("Delete")
    assert len(user.boxes) == 6
    expect(user.alert).to_be_hidden()


def test_the_banner_clears_by_itself_if_no_edit_was_dropped(user):
    user.tab.route("**/api/*", lambda route: route.abort())
    user.press("Save scene")
    expect(user.alert).to_contain_text("does not answer")
    user.tab.unroute("**/api/*")
    expect(user.alert).to_be_hidden()


def test_the_page_says_when_edits_are_not_being_kept(user, studio):
    shutil.rmtree(studio.folder)
    studio.folder.touch()
    user.type("x", "2")
    expect(user.tab.locator("footer")).to_contain_text("not being kept, so press Save scene")
    user.screenshot("not-kept")
    studio.folder.unlink()
    expect(user.tab.locator("footer")).to_contain_text("Every edit is kept")
    assert Scene.load(studio.folder / "demo-1.json").objects[0].box[0] == 2


def test_edits_during_fill_in_reach_their_own_object(user, model):
    before = user.boxes
    user.press("1: cube")
    with slow(user, model, user.button("Fill in").click):
        user.field("x").click()
        with edit_arrives(user):
            user.tab.keyboard.type("1")
    user.wait()
    user.tab.keyboard.type(".5")
    filled = user.boxes
    assert filled[:7] == [before[0], [1.5, *before[1][1:]], *before[2:]] and len(filled) == 8

    with slow(user, model, user.button("Fill in").click):
        user.tab.keyboard.press("Delete")
    assert user.boxes[:7] == [filled[0], *filled[2:]] and len(user.boxes) == 8


def test_edits_while_a_file_opens_never_reach_its_objects(user, model, studio):
    before = user.boxes
    with slow(user, model, lambda: user.choose("new.png", DEMO_IMAGE.read_bytes())):
        user.field("x").click()
        with edit_arrives(user):
            user.tab.keyboard.type("1")
    expect(user.alert).to_contain_text("the rest of your edit was not made")
    user.tab.keyboard.type("2")
    user.tab.keyboard.press("Backspace")
    assert user.state["name"] == "new" and user.boxes == before
    assert Scene.load(studio.folder / "demo-1.json").objects[0].box[0] == 1

    user.press("1: cube")
    with held(user, "edit"):
        user.tab.keyboard.press("Delete")
        user.client.open("newer.png", DEMO_IMAGE.read_bytes())
    expect(user.alert).to_contain_text("meant for a scene that is no longer open")
    assert user.boxes == before


@pytest.mark.parametrize("field", ["x", "Orbit"])
def test_backspace_in_a_number_that_a_camera_interrupts_deletes_no_object(field, user, model):
    with slow(user, model, lambda: user.choose("camera.json", DEMO_CAMERA.read_bytes())):
        user.field(field).click()
        with edit_arrives(user):
            user.tab.keyboard.type("1")
    expect(user.alert).to_contain_text("the rest of your edit was not made")
    before = user.boxes
    for key in ("2", "Backspace", "Enter", "Delete"):
        user.tab.keyboard.press(key)
    assert user.boxes == before

    user.tab.mouse.click(*user.number("render", 0))
    user.tab.keyboard.press("Backspace")
    assert user.boxes == before[1:]


def test_two_tabs_never_edit_or_undo_what_they_have_not_seen(user, window, studio):
    before = user.boxes
    with visit(window, studio.url) as other:
        user.press("3: cube")
        other.press("1: cube")
        with held(user, "edit"):
            user.button("Delete").click()
            other.press("Delete")
        assert user.boxes == [before[0], before[2], *before[4:]]

        expect(other.status).to_have_text("demo: 5 objects.")
        user.press("0: sphere")
        other.press("0: sphere")
        with held(user, "edit"):
            user.button("Delete").click()
            other.press("Delete")
        expect(user.alert).to_contain_text("That object is no longer in the scene")

        with held(user, "edit"):
            with user.tab.expect_request("**/api/edit"):
                user.button("Undo").click()
            other.press("0: sphere")
            other.press("Delete")
        expect(user.alert).to_contain_text("Undo did nothing")
        assert user.boxes == before[4:]


def test_a_drag_during_fill_in_outlasts_a_reload(user, model):
    start = user.number("plan", 1)
    end = start - np.array([0, 40])
    with slow(user, model, user.button("Fill in").click):
        user.drag(start, end)
        user.tab.reload()
    expect(user.status).to_have_text("demo: 8 objects.")
    assert user.number("plan", 1) == pytest.approx(end, abs=1)


def test_edits_that_wait_for_a_slow_server_outlast_a_reload(user):
    start = user.number("plan", 1)
    end = start - np.array([0, 40])
    with held(user, "edit") as routes:
        with user.tab.expect_request("**/api/edit"):
            user.drag(start, end)
        user.button("Copy").click()
        user.tab.reload()
        del routes[0]  # the request that was under way never arrives
    expect(user.status).to_have_text("demo: 8 objects.")
    assert user.number("plan", 1) == pytest.approx(end, abs=1)


@pytest.mark.parametrize("boxes", ["hidden", "shown"])
def test_a_drag_moves_the_object_that_is_seen_under_the_mouse(boxes, user):
    sphere, cube = 0, 3
    before = user.boxes
    left, top, width, height = user.rectangle(f'#render .body[data-index="{cube}"]')
    # The cube is seen there through the sphere's box, and under the sphere's `y` knob.
    point = np.array([left + 0.2 * width, top + 0.58 * height])
    if boxes == "hidden":
        point = user.middle('#render .handle[data-part="y"] circle')
    under = user.tab.evaluate(TOPMOST, point.tolist())
    assert {"index": f"{sphere}", "part": "y" if boxes == "hidden" else "box"} in under
    user.field("Show boxes").set_checked(boxes == "shown")
    user.drag(point, point + 30)
    assert [i for i, box in enumerate(user.boxes) if box != before[i]] == [cube]


def test_the_address_without_its_secret_shows_nothing(window, studio):
    with visit(window, studio.url[:-1]) as stranger:
        expect(stranger.alert).to_contain_text("Use the whole address")
        stranger.screenshot("stranger")
        assert stranger.tab.locator("img[src], #objects button").count() == 0
        for path in ("photo", "render", "state", "saved.json", "saved.png"):
            assert stranger.client.request(f"/api/{path}")[0] == 403


def test_a_saved_scene_opens_in_the_same_state(user):
    user.press("Delete")
    user.press("1: sphere")
    user.press("Copy")
    user.type("Orbit", "40")
    user.type("Elevation", "30")
    before = user.state
    name, content = user.save("Save scene")
    user.press("New scene")
    user.open(name, content)
    assert look(user.state) == look(before)
    assert [user.field(x).input_value() for x in ("Orbit", "Elevation")] == ["40", "30"]
    assert user.save("Save scene")[0] == name == "demo-edited.json"


def test_only_a_deliberate_delete_removes_an_object_and_only_one(user):
    keys = user.tab.keyboard
    for key in ("Enter", "Escape"):
        user.type("x", "2")
        keys.press(key)
        keys.press("Backspace")
    user.field("Heading slider").click()
    keys.press("Backspace")
    keys.press("Delete")
    before = user.boxes
    assert len(before) == 7
    user.tab.mouse.move(*user.middle("#delete"))
    for count in (1, 2):  # a double click, within which the server answers
        user.tab.mouse.down(click_count=count)
        user.tab.mouse.up(click_count=count)
        user.wait()
    assert user.boxes == before[1:]
    expect(user.alert).to_be_hidden()


def test_escape_and_an_invalid_number_leave_no_trace(user):
    keys = user.tab.keyboard
    user.press("Copy")
    user.press("Undo")
    before = user.state
    shown = user.field("x").input_value()

    def assert_unchanged():
        state = user.state
        assert look(state) == look(before) and state["canRedo"] and not state["canUndo"]
        assert user.field("x").input_value() == shown

    for name, text, key in (("x", "25", "Escape"), ("x", "5x", "Enter"), ("Orbit", "9", "Escape")):
        user.type(name, text)
        keys.press(key)
        assert_unchanged()
    start = user.number("render", 0)
    user.tab.mouse.move(*start)
    user.tab.mouse.down()
    user.tab.mouse.move(*start + 30)
    assert user.boxes[0] != before["objects"][0]["box"]
    keys.press("Escape")
    user.tab.mouse.move(*start + 60)
    user.tab.mouse.up()
    assert_unchanged()


@pytest.mark.parametrize("control", ["Orbit", "Orbit slider"])
def test_a_run_of_arrow_keys_is_one_step(control, user):
    user.field(control).focus()
    for _ in range(3):
        user.tab.keyboard.press("ArrowUp")
        user.wait()
    assert user.field("Orbit").input_value() == "3"
    user.tab.keyboard.press("Control+z")
    assert user.state["orbit"] == 0 and not user.state["canUndo"]


def test_at_900_pixels_no_label_is_covered(user):
    user.tab.set_viewport_size({"width": 900, "height": 700})
    for name in ("x", "y", "Heading", "Orbit", "Elevation"):
        user.field(name).click()
        user.tab.keyboard.type("-2.345")
    user.screenshot("narrow")
    cut = "all => all.filter(x => x.scrollWidth > x.clientWidth).map(x => x.outerHTML)"
    parts = user.tab.locator("header, fieldset, fieldset :is(label, div, input), .title")
    assert parts.evaluate_all(cut) == []


def test_spheres_and_cylinders_are_round_in_the_plan(user):
    for index, is_round in ((2, True), (4, True), (1, False)):
        left, top, width, height = user.rectangle(f'#plan .body[data-index="{index}"]')
        corner = [left + 0.1 * width, top + 0.1 * height]
        is_empty = not any(user.tab.evaluate(TOPMOST, corner))
        assert is_empty == is_round and width == pytest.approx(height, rel=0.02)
