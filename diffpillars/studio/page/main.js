// Connects the page's controls to the store, and shows each new state.

import { NumberField } from "./fields.js";
import { Gesture } from "./gesture.js";
import { ObjectList } from "./list.js";
import {
  clearAlert,
  focusAlert,
  isAlertFocused,
  showAlert,
  showDropped,
  showOutage,
  showRefusal,
  showStatus,
} from "./messages.js";
import { Picture } from "./picture.js";
import { Store } from "./store.js";
import { PhotoView, PlanView, RenderView, StageView } from "./views.js";

const DEGREE = Math.PI / 180;
const MAX_TYPED = 1e6;
const ORPHANED = "What you were editing is no longer here, so the rest of your edit was not made.";

const byId = (id) => document.getElementById(id);
const onClick = (id, action) => byId(id).addEventListener("click", action);

const store = new Store({
  onChange: show,
  onError: showRefusal,
  onAction: clearAlert,
  onDropped: showDropped,
});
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

/** The options of a field for the box's coordinate in this column, which it shows in `unit`s. */
const place = (name, column, unit = 1) => ({
  limit: MAX_TYPED,
  values: (value) => ({ [name]: value * unit }),
  begin() {
    const { objects, selected } = store.state;
    const before = { [name]: objects[selected].box[column] };
    return new Gesture(store, { type: "Place", typed: true }, before);
  },
});
const swing = (name, convert = (value) => value) => ({
  step: 1,
  values: (value) => ({ [name]: convert(value) }),
  begin: () => new Gesture(store, { type: "Swing" }, { [name]: store.state[name] }),
});
const wrapped = (degrees) =>
  degrees - 360 * Math.sign(degrees) * Math.ceil(Math.abs(degrees) / 360 - 0.5);
const fields = {
  x: new NumberField("x", { step: 0.1, ...place("x", 0) }),
  y: new NumberField("y", { step: 0.1, ...place("y", 1) }),
  heading: new NumberField("heading", { step: 1, ...place("yaw", 6, DEGREE) }),
  orbit: new NumberField("orbit", { limit: MAX_TYPED, ...swing("orbit", wrapped) }),
  elevation: new NumberField("elevation", swing("elevation")),
};
const controls = [...Object.values(fields), ...views];

function show() {
  const { state } = store;
  showOutage(store.outage);
  if (!state) {
    if (store.outage) byId("work").textContent = "";
    return;
  }
  for (const control of controls.filter(({ isOrphaned }) => isOrphaned)) {
    if (control.isTyping || control.isDragging) showAlert(ORPHANED);
    if (control.isTyping) focusAlert(); // or its next keys would edit or delete an object
    control.finish();
  }
  const object = state.objects[state.selected];
  const [x, y, , , , , yaw] = object?.box ?? [];
  const heading = object && Math.atan2(Math.sin(yaw), Math.cos(yaw)) / DEGREE;
  const values = { x, y, heading, orbit: state.orbit, elevation: state.elevation };
  for (const [name, field] of Object.entries(fields)) field.show(values[name]);

  byId("selection").textContent = object
    ? `Object ${state.selected}: ${object.label}`
    : "No object is selected";
  byId("place").disabled = !object;
  byId("angles").disabled = false;
  byId("photo").hidden = !state.photo;
  // These two stay clickable, as an edit that is still on its way may give them something to do.
  byId("undo").ariaDisabled = !state.canUndo;
  byId("redo").ariaDisabled = !state.canRedo;
  showStatus(state);

  render.follow(state);
  photo.follow(state);
  byId("work").textContent =
    store.work ?? (render.isLoading || photo.isLoading ? "Rendering…" : "");
  list.show(state, { render, photo });
  for (const view of views) view.draw(state);
}

/** Gestures end first, so that none goes on with an object that the command has taken away. */
function command(type) {
  for (const control of controls) control.finish();
  const { subject } = store;
  if (!subject.scene || (type === "Delete" && !subject.object)) return;
  store.edit({ type, ...subject });
  // No other object takes its place, which a double click or a second key would delete too.
  if (type === "Delete") store.select(null);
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

/** The command of a key, if it has one. A field, a slider or an alert keeps Delete to itself. */
function shortcut({ key, ctrlKey, metaKey, shiftKey, target }) {
  if (ctrlKey || metaKey) return { z: shiftKey ? "Redo" : "Undo", y: "Redo" }[key.toLowerCase()];
  const isDelete = key === "Delete" || key === "Backspace";
  const isTaken = target instanceof HTMLInputElement || isAlertFocused();
  return isDelete && !isTaken ? "Delete" : undefined;
}

for (const type of ["Undo", "Redo", "Copy", "Delete"]) {
  onClick(type.toLowerCase(), () => command(type));
}
onClick("sample", () => store.sample().catch(showRefusal));
onClick("fill", () => store.fill().catch(showRefusal));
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
  if (event.key === "Escape") for (const control of controls) control.cancel();
  const name = shortcut(event);
  if (!name) return;
  event.preventDefault();
  command(name);
});

store.start();
