// The four views: the render, the opened image, the plan, and the 3D view.

import { clamp, dot, lookAtOrigin, project, projectAll, scaled, step } from "./geometry.js";
import { line, text } from "./shapes.js";
import { View } from "./view.js";

const PLAN_MARGIN = 26; // pixels, for the axes' numbers
const AXIS_NAME_PIXELS = 12; // from an axis's end to its name
const LEAST_REACH = 4; // the ground shows at least this far from the origin

/** The projection of a picture that fills a frame, as `object-fit: contain` places it. */
function contained({ projection, width, height }, frameWidth, frameHeight) {
  const scale = Math.min(frameWidth / width, frameHeight / height);
  const [left, top] = [frameWidth - scale * (width - 1), frameHeight - scale * (height - 1)];
  return scaled(projection, scale, left / 2, top / 2);
}

export class RenderView extends View {
  projection(state, width, height) {
    return contained(state.render, width, height);
  }
}

export class PhotoView extends View {
  handles = [];

  projection(state, width, height) {
    return state.photo && contained(state.photo, width, height);
  }

  objects(state) {
    return state.objects.map((object) => ({ ...object, box: object.isCopy ? null : object.found }));
  }
}

/** A view with a square of ground, which holds every object and keeps its size during a drag. */
class GroundView extends View {
  reach = LEAST_REACH;
  spacing = 1;

  draw(state = this.store.state) {
    if (state && !this.isDragging) {
      const reaches = state.objects.map(
        ({ box }) => Math.max(...box.slice(0, 2).map(Math.abs)) + box[3] / 2,
      );
      const reach = Math.max(LEAST_REACH, ...reaches);
      const power = 10 ** Math.floor(Math.log10(reach / 2));
      this.spacing = [1, 2, 5].map((x) => x * power).find((x) => reach <= 5 * x);
      this.reach = Math.ceil(reach / this.spacing) * this.spacing;
    }
    super.draw(state);
  }

  get ticks() {
    const count = Math.round(this.reach / this.spacing);
    return Array.from({ length: 2 * count + 1 }, (_, i) => (i - count) * this.spacing);
  }

  backdrop(projection) {
    const { reach } = this;
    const kind = (tick, axis) => (tick ? "grid" : `axis along-${axis}`);
    const name = (axis, end) => {
      const pixels = projectAll(projection, [[0, 0, 0], end]);
      if (!pixels) return null;
      const [[u, v], tip] = pixels;
      const pixel = step(tip, AXIS_NAME_PIXELS, Math.atan2(tip[1] - v, tip[0] - u));
      return text(pixel, axis, `axis along-${axis}`);
    };
    return [
      ...this.ticks.map((y) =>
        line(
          projection,
          [
            [-reach, y, 0],
            [reach, y, 0],
          ],
          kind(y, "x"),
        ),
      ),
      ...this.ticks.map((x) =>
        line(
          projection,
          [
            [x, -reach, 0],
            [x, reach, 0],
          ],
          kind(x, "y"),
        ),
      ),
      name("x", [reach, 0, 0]),
      name("y", [0, reach, 0]),
    ];
  }
}

/** From above, with x to the right and y up the page. */
export class PlanView extends GroundView {
  handles = ["yaw"]; // at this scale, arrows would hide the neighbours

  projection(_state, width, height) {
    const scale = Math.max(Math.min(width, height) / 2 - PLAN_MARGIN, 1) / this.reach;
    return [
      [scale, 0, 0, width / 2],
      [0, -scale, 0, height / 2],
      [0, 0, 0, 1],
    ];
  }

  backdrop(projection, state) {
    const [left, bottom] = project(projection, [-this.reach, -this.reach, 0]);
    const numbers = this.ticks.flatMap((tick) => {
      const [u, v] = project(projection, [tick, tick, 0]);
      return [text([u, bottom + 11], tick), text([left - 13, v], tick)];
    });
    return [...super.backdrop(projection), ...numbers, ...this.#camera(projection, state.render)];
  }

  /** A line from the origin towards the camera, which usually stands outside the plan. */
  #camera(projection, { position: [x, y] }) {
    const share = Math.min(1, (0.9 * this.reach) / Math.max(Math.abs(x), Math.abs(y)));
    const end = [share * x, share * y, 0];
    return [line(projection, [[0, 0, 0], end], "camera"), text(project(projection, end), "camera")];
  }
}

/** From a viewpoint of its own, which a drag swings and the wheel brings closer. */
export class StageView extends GroundView {
  #eye = null; // until the view is moved, it looks over the shoulder of the render's camera
  #zoom = 1;

  constructor(section, store) {
    super(section, store);
    const zoom = (event) => {
      event.preventDefault();
      this.#zoom = clamp(this.#zoom * Math.exp(-event.deltaY / 600), 0.2, 5);
      this.draw();
    };
    this.svg.addEventListener("wheel", zoom, { passive: false });
  }

  look(fromAbove) {
    this.#eye = fromAbove ? { azimuth: -Math.PI / 2, elevation: Math.PI / 2 } : null;
    this.#zoom = fromAbove ? 0.7 : 1;
    this.draw();
  }

  #viewpoint({
    render: {
      position: [x, y],
    },
  }) {
    return this.#eye ?? { azimuth: Math.atan2(y, x) + 0.2, elevation: 0.62 };
  }

  projection(state, width, height) {
    const { azimuth, elevation } = this.#viewpoint(state);
    const focal = 2.5 * this.#zoom * Math.min(height, width / 1.5);
    return scaled(lookAtOrigin(azimuth, elevation, 4.5 * this.reach), focal, width / 2, height / 2);
  }

  dragBackdrop([u, v]) {
    const { azimuth, elevation } = this.#viewpoint(this.store.state);
    return ([x, y]) => {
      const raised = clamp(elevation + (y - v) / 100, 0.1, Math.PI / 2);
      this.#eye = { azimuth: azimuth - (x - u) / 100, elevation: raised };
      this.draw();
    };
  }

  /** The render's camera is a pyramid, whose base is its picture at a depth of 1. */
  backdrop(projection, { render: { position, rotation, focal, principal, width, height } }) {
    const base = [
      [0, 0],
      [width, 0],
      [width, height],
      [0, height],
    ].map((pixel) => {
      const ray = [...pixel.map((value, i) => (value - principal[i]) / focal[i]), 1];
      return position.map(
        (value, i) =>
          value +
          dot(
            ray,
            rotation.map((axis) => axis[i]),
          ),
      );
    });
    const edges = base.map((corner, i) =>
      line(projection, [position, corner, base.at(i - 1)], "camera"),
    );
    return [...super.backdrop(projection), ...edges];
  }
}
