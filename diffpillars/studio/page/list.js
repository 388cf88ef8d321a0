// The list of objects, each with its colour, a thumbnail, its number and its label.

import { corners, projectAll } from "./geometry.js";
import { colorOf } from "./shapes.js";

const THUMBNAIL_PIXELS = 56;

export class ObjectList {
  #selected = null;

  constructor(container, store) {
    Object.assign(this, { container, store });
  }

  /** Buttons are reused, since replacing one would lose its focus or a click in progress. */
  show(state, pictures) {
    const buttons = this.container.children;
    while (buttons.length > state.objects.length) this.container.lastChild.remove();
    while (buttons.length < state.objects.length) this.container.append(this.#button());
    state.objects.forEach((object, index) => {
      const [canvas, name] = buttons[index].children;
      name.textContent = `${index}: ${object.label}`;
      buttons[index].value = object.id;
      buttons[index].ariaPressed = index === state.selected;
      buttons[index].style.setProperty("--color", colorOf(object));
      const source = object.found ? "photo" : "render"; // in the photo, no edit hides an object
      const isCurrent = pictures[source].shownId === state[source].id && !this.store.work;
      const box = object.found ?? object.box;
      if (isCurrent) drawThumbnail(canvas, pictures[source].image, state[source], box);
    });
    if (state.selected !== this.#selected) this.#reveal(buttons[state.selected]);
    this.#selected = state.selected;
  }

  #button() {
    const [button, canvas, name] = ["button", "canvas", "span"].map((x) =>
      document.createElement(x),
    );
    canvas.width = canvas.height = THUMBNAIL_PIXELS;
    button.append(canvas, name);
    button.addEventListener("click", () => this.store.select(button.value));
    return button;
  }

  /** Scrolls the list alone, where `scrollIntoView` could also scroll the page under a drag. */
  #reveal(button) {
    if (!button) return;
    const [own, list] = [button, this.container].map((x) => x.getBoundingClientRect());
    this.container.scrollTop +=
      Math.min(own.top - list.top, 0) + Math.max(own.bottom - list.bottom, 0);
  }
}

function drawThumbnail(canvas, image, camera, box) {
  const [context, pixels] = [canvas.getContext("2d"), projectAll(camera.projection, corners(box))];
  context.clearRect(0, 0, THUMBNAIL_PIXELS, THUMBNAIL_PIXELS);
  if (!pixels) return;
  const scale = image.naturalWidth / camera.width;
  const [[left, right], [top, bottom]] = [0, 1].map((axis) => {
    const values = pixels.map((pixel) => scale * pixel[axis]);
    return [Math.min(...values), Math.max(...values)];
  });
  const side = 0.85 * Math.max(right - left, bottom - top);
  const corner = [(left + right - side) / 2, (top + bottom - side) / 2];
  context.drawImage(image, ...corner, side, side, 0, 0, THUMBNAIL_PIXELS, THUMBNAIL_PIXELS);
}
