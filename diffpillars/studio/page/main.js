// Connects the page's controls to the store, and shows each new state.

import { NumberField } from "./fields.js";
import { ObjectList } from "./list.js";
import { clearRefusal, showRefusal, showStatus } from "./messages.js";
import { Picture } from "./picture.js";
import { Store } from "./store.js";
import { PhotoView, PlanView, RenderView, StageView } from "./views.js";

const DEGREE = Math.PI / 180;
const MAX_TYPED = 1e6;

const byId = (id) => document.getElementById(id);
const onClick = (id, action) => byId(id).addEventListener("click", action);

const store = new Store({ onChange: show, onError: showRefusal, onAction: clearRefusal });
const list = new ObjectList(byId("objects"), store);
const [render, photo] = ["render", "photo"].map(
  (id) => new Picture(byId(id).querySelector("img"), id, store),
);
const stage = new StageView(byId("stage"), store);
const views = [
  new RenderView(byId("render"), store),
  new PhotoView(byId("photo"), store),
  new PlanView(byId("plan"), store),
  stage,
];

const place =
  (name, unit = 1) =>
  (value, gesture) =>
    store.edit({ type: "Place", values: { [name]: value * unit }, gesture, typed: true });
const swing = (name) => (value, gesture) =>
  store.edit({ type: "Swing", values: { [name]: value }, gesture });
const wrapped = (degrees) =>
  degrees - 360 * Math.sign(degrees) * Math.ceil(Math.abs(degrees) / 360 - 0.5);
const fields = {
  x: new NumberField("x", { step: 0.1, limit: MAX_TYPED, apply: place("x") }),
  y: new NumberField("y", { step: 0.1, limit: MAX_TYPED, apply: place("y") }),
  heading: new NumberField("heading", { step: 1, limit: MAX_TYPED, apply: place("yaw", DEGREE) }),
  orbit: new NumberField("orbit", {
    step: 1,
    limit: MAX_TYPED,
    apply: (value, gesture) => swing("orbit")(wrapped(value), gesture),
  }),
  elevation: new NumberField("elevation", { step: 1, apply: swing("elevation") }),
};

function show() {
  const { state } = store;
  if (!state) return;
  const object = state.objects[state.selected];
  const [x, y, , , , , yaw] = object?.box ?? Array(7).fill(0);
  const heading = Math.atan2(Math.sin(yaw), Math.cos(yaw)) / DEGREE;
  const values = { x, y, heading, orbit: state.orbit, elevation: state.elevation };
  for (const [name, field] of Object.entries(fields)) field.show(values[name]);

  byId("selection").textContent = object
    ? `Object ${state.selected}: ${object.label}`
    : "No object";
  byId("place").disabled = !object;
  byId("photo").hidden = !state.photo;
  // These two stay clickable, as an edit that is still on its way may give them something to do.
  byId("undo").ariaDisabled = !state.canUndo;
  byId("redo").ariaDisabled = !state.canRedo;
  showStatus(state, store.isConnected);

  render.follow(state);
  photo.follow(state);
  byId("work").textContent =
    store.work ?? (render.isLoading || photo.isLoading ? "Rendering…" : "");
  list.show(state, { render, photo });
  for (const view of views) view.draw(state);
}

/** Gestures end first, or they would go on with whichever object the command selects. */
function command(name) {
  for (const control of [...Object.values(fields), ...views]) control.finish();
  store.edit({ type: "Command", name });
}

function open(file, force = false) {
  if (!file) return;
  const refuse = (error) =>
    showRefusal(error, `${file.name} was not opened. `, () => open(file, true));
  store.open(file, force).catch(refuse);
}

function download(file) {
  const link = Object.assign(document.createElement("a"), { download: file.name });
  link.href = URL.createObjectURL(file);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** The command of a key, if it has one. In a text field, Delete belongs to the text. */
function shortcut({ key, ctrlKey, metaKey, shiftKey, repeat, target }) {
  if (ctrlKey || metaKey) return { z: shiftKey ? "redo" : "undo", y: "redo" }[key.toLowerCase()];
  const isDelete = key === "Delete" || key === "Backspace";
  return isDelete && !repeat && target.type !== "text" ? "delete" : undefined;
}

for (const name of ["undo", "redo", "copy", "delete", "sample", "fill"]) {
  onClick(name, () => command(name));
}
onClick("open", () => byId("file").click());
onClick("save-scene", () => store.save(".json").then(download, showRefusal));
onClick("save-picture", () => store.save(".png").then(download, showRefusal));
onClick("oblique", () => stage.look(false));
onClick("top", () => stage.look(true));

byId("file").addEventListener("change", ({ target }) => {
  open(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
});
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  open(event.dataTransfer.files[0]);
});
addEventListener("keydown", (event) => {
  const name = shortcut(event);
  if (!name) return;
  event.preventDefault();
  command(name);
});

store.refresh();
