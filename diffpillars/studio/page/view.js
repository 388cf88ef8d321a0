// What the views share: they draw the objects through a projection, and let the mouse edit them.

import { project, topOf, unproject } from "./geometry.js";
import { Gesture } from "./gesture.js";
import { objectShapes } from "./shapes.js";

const CLICK_PIXELS = 3; // a press that moves less than this only selects
const MAX_RECESSION = 2.5; // near the horizon, a drag stops at this many times the object's depth

/** A subclass gives `projection(state, width, height)`, to the SVG's pixels. */
export class View {
  handles = ["yaw", "x", "y"]; // a view without any only selects
  #drag = null; // while a button is held, a function of the pointer's pixel
  #gesture = null; // that of the dragged object
  #projection = null;

  constructor(section, store) {
    this.store = store;
    this.svg = section.querySelector("svg");
    new ResizeObserver(() => this.draw()).observe(this.svg.parentElement);
    this.svg.addEventListener("pointerdown", (event) => this.#press(event));
    this.svg.addEventListener("pointermove", (event) => this.#drag?.(this.#pixel(event)));
    this.svg.addEventListener("lostpointercapture", () => this.finish());
  }

  /** Ends a drag, even if the button is still held. */
  finish() {
    if (!this.isDragging) return;
    this.#drag = null;
    this.#gesture = null;
    this.draw();
  }

  /** Ends a drag, and puts its object back. */
  cancel() {
    this.#gesture?.cancel();
    this.finish();
  }

  /** Whether the dragged object has gone. */
  get isOrphaned() {
    return this.#gesture?.isOrphaned ?? false;
  }

  get isDragging() {
    return this.#drag !== null;
  }

  /** The shapes under the objects. */
  backdrop(_projection, _state) {
    return [];
  }

  objects(state) {
    return state.objects;
  }

  /** What a drag that starts beside the objects does with each pixel, or null. */
  dragBackdrop(_start) {
    return null;
  }

  draw(state = this.store.state) {
    const { width, height } = this.svg.getBoundingClientRect();
    const projection = state && width && this.projection(state, width, height);
    this.#projection = projection;
    if (!projection) return;
    const objects = objectShapes(projection, this.objects(state), state.selected, this.handles);
    this.svg.replaceChildren(...this.backdrop(projection, state).filter(Boolean), ...objects);
  }

  #pixel({ clientX, clientY }) {
    const { left, top } = this.svg.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  #press(event) {
    if (event.button !== 0 || !this.#projection) return;
    const start = this.#pixel(event);
    const grabbed = event.target.closest("[data-part]")?.dataset;
    this.svg.setPointerCapture(event.pointerId);
    if (!grabbed) {
      this.#drag = this.dragBackdrop(start);
      return;
    }
    const { id, box } = this.store.state.objects[Number(grabbed.index)];
    this.store.select(id);
    this.#drag = this.handles.length ? this.#dragObject(box, grabbed.part, start) : null;
  }

  #dragObject(box, part, start) {
    this.#gesture = new Gesture(
      this.store,
      { type: "Place" },
      { x: box[0], y: box[1], yaw: box[6] },
    );
    const pointAt = dragPlane(this.#projection, box, part);
    const from = pointAt(start);
    let hasMoved = false;
    return (pixel) => {
      hasMoved ||= Math.hypot(pixel[0] - start[0], pixel[1] - start[1]) >= CLICK_PIXELS;
      const to = hasMoved && from && pointAt(pixel);
      if (to) this.#gesture.set(dragged(box, part, from, to));
    };
  }
}

/**
 * A function from the pointer's pixel to a point in a level plane, or to null near the horizon.
 * The plane is that of the grabbed part, or the box's base if the former is seen almost edge-on.
 */
function dragPlane(projection, box, part) {
  const grabbed = part === "box" || part === "body" ? box.slice(0, 3) : topOf(box);
  const base = [box[0], box[1], box[2] - box[5] / 2];
  const [[u, v, depth], [baseU, baseV]] = [grabbed, base].map((x) => project(projection, x));
  const nearPoint = (pixel, z) => {
    const point = unproject(projection, pixel, z);
    return point && project(projection, point)[2] < MAX_RECESSION * depth ? point : null;
  };
  // From about its own height, a ray through the grabbed part meets the base far away or never.
  if (nearPoint([u, v], base[2])) return (pixel) => nearPoint(pixel, grabbed[2]);
  return ([x, y]) => nearPoint([x + baseU - u, y + baseV - v], base[2]);
}

/** The coordinates that change when this part of a box is dragged between two world points. */
function dragged(box, part, from, to) {
  const bearing = ([x, y]) => Math.atan2(y - box[1], x - box[0]);
  if (part === "yaw") return { yaw: box[6] + bearing(to) - bearing(from) };
  const place = { x: box[0] + to[0] - from[0], y: box[1] + to[1] - from[1] };
  return part in place ? { [part]: place[part] } : place;
}
