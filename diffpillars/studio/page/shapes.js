// The SVG shapes of the views: boxes, the bodies in them, their numbers, and the handle of the selected one.
// A shape that can be dragged has `data-index`, its object, and `data-part`, what the drag does.

import {
  corners,
  FACES,
  hull,
  isFacing,
  project,
  projectAll,
  section,
  step,
  topOf,
} from "./geometry.js";

const COLORS = [
  "#ff6b6b",
  "#4dabf7",
  "#ffd43b",
  "#69db7c",
  "#da77f2",
  "#ff922b",
  "#3bdbd0",
  "#faa2c1",
  "#c0eb3f",
  "#a99bff",
  "#d2a679",
  "#9aa7b8",
];
const SHADES = ["0%", "14%", "26%", "14%", "26%"]; // of each of FACES
const LATITUDES = [-5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5].map((i) => (i * Math.PI) / 11);
const RING_PIXELS = 22; // the least radius of the ring
const ARROW_PIXELS = 20; // how far the arrows reach past the ring

export const colorOf = (object) => COLORS[object.color % COLORS.length];

export function element(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) made.style.setProperty(name, value);
    else made.setAttribute(name, value);
  }
  made.append(...children.filter(Boolean));
  return made;
}

const points = (pixels) => pixels.map(([u, v]) => `${u},${v}`).join(" ");

/** A line through world points, or null if one is behind the camera. */
export function line(projection, through, kind) {
  const pixels = projectAll(projection, through);
  return pixels && element("polyline", { class: kind, points: points(pixels) });
}

export const text = ([x, y], words, kind = "") =>
  element("text", { x, y, class: kind }, `${words}`);

/**
 * The objects from far to near. Bodies lie over all boxes, so that a box's empty corner never takes
 * a click from the object that is seen through it. The selected one's `handles` lie over the rest.
 */
export function objectShapes(projection, objects, selected, handles) {
  const seen = objects
    .map((object, index) => ({ ...object, index, isSelected: index === selected }))
    .filter(({ box }) => box && projectAll(projection, corners(box)))
    .map((object) => ({ ...object, depth: project(projection, object.box.slice(0, 3))[2] }))
    .sort((a, b) => b.depth - a.depth || b.box[3] - a.box[3]);
  const chosen = seen.filter((object) => object.isSelected);
  const others = seen.filter((object) => !object.isSelected);
  return [
    ...seen.map((object) => boxShape(projection, object)),
    ...seen.map((object) => bodyShape(projection, object)),
    ...others.map((object) => numberShape(projection, object)),
    ...chosen.flatMap((object) => handleShapes(projection, object, handles)),
    ...chosen.map((object) => numberShape(projection, object)),
  ];
}

function objectGroup(kind, object, ...children) {
  const attributes = {
    class: object.isSelected ? `${kind} selected` : kind,
    "data-index": object.index,
    "data-part": kind,
    "--color": colorOf(object),
  };
  const title = element("title", {}, `${object.index}: ${object.label}`);
  return element("g", attributes, title, ...children);
}

const polygon = (pixels, shade) => element("polygon", { points: points(pixels), "--shade": shade });

function boxFaces(projection, box) {
  const pixels = projectAll(projection, corners(box));
  return FACES.map((face, i) => {
    const outline = face.map((corner) => pixels[corner]);
    return isFacing(outline) && polygon(outline, SHADES[i]);
  });
}

/** A tick on the top, which points along the heading. */
const front = (projection, box) =>
  line(projection, [topOf(box), step(topOf(box), box[3] / 2, box[6])], "front");

function boxShape(projection, object) {
  const { box } = object;
  return objectGroup("box", object, ...boxFaces(projection, box), front(projection, box));
}

/** The object itself. Any but a sphere or a cylinder is taken to fill its box. */
function bodyShape(projection, object) {
  const { box, label } = object;
  const outline = (sections) => hull(projectAll(projection, sections.flat()));
  if (label === "sphere") {
    const sections = LATITUDES.map((angle) => section(box, Math.sin(angle), Math.cos(angle)));
    return objectGroup("body", object, polygon(outline(sections), SHADES[0]));
  }
  if (label === "cylinder") {
    const top = section(box, 1);
    const side = polygon(outline([section(box, -1), top]), SHADES[1]);
    return objectGroup("body", object, side, polygon(outline([top]), SHADES[0]));
  }
  return objectGroup("body", object, ...boxFaces(projection, box), front(projection, box));
}

/** A disc, or for the selected object the square in the middle of its handle. */
function numberShape(projection, object) {
  const [u, v] = project(projection, topOf(object.box));
  const [width, height] = [Math.max(17, 9 * `${object.index}`.length + 2), 17];
  const frame = { x: u - width / 2, y: v - height / 2, width, height };
  const plate = element("rect", { ...frame, rx: object.isSelected ? 2 : height / 2 });
  return objectGroup("number", object, plate, text([u, v], object.index));
}

/** The `parts` of a handle: "yaw" is a ring that turns the object, and "x" and "y" are arrows. */
function handleShapes(projection, { box, index }, parts) {
  const center = topOf(box);
  const pixels = projectAll(projection, [
    center,
    step(center, 0.01, 0),
    step(center, 0.01, Math.PI / 2),
  ]);
  if (!pixels) return [];
  const pixel = 0.01 / Math.hypot(pixels[1][0] - pixels[0][0], pixels[2][0] - pixels[0][0]);
  const radius = Math.max(Math.hypot(box[3], box[4]) / 2, RING_PIXELS * pixel);

  const handle = (part, kind, through, ...more) => {
    const strokes = ["reach", "halo", "line"].map((style) => line(projection, through, style));
    const attributes = { class: `handle ${kind}`, "data-index": index, "data-part": part };
    return element("g", attributes, ...strokes, ...more);
  };
  const arrow = (axis) => {
    const tip = step(center, radius + ARROW_PIXELS * pixel, axis === "x" ? 0 : Math.PI / 2);
    const end = project(projection, tip);
    const knob = end ? [element("circle", { cx: end[0], cy: end[1], r: 8 }), text(end, axis)] : [];
    return handle(axis, `along-${axis}`, [center, tip], ...knob);
  };
  const ring = Array.from({ length: 49 }, (_, i) => step(center, radius, (i * Math.PI) / 24));
  return parts.map((part) => (part === "yaw" ? handle(part, "ring", ring) : arrow(part)));
}
