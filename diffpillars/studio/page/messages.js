// The status line, and the refusal that covers it. Users' text only ever becomes `textContent`.

import { Refusal } from "./store.js";

const STOPPED = "The studio does not answer. Is `diffpillars studio` still running?";
const ESTIMATED = " The camera was estimated.";
const ADVICE = " For exact boxes, open the image's camera file. Your edits stay.";

const [status, refusal, reason, force, dismiss] = [
  "status",
  "refusal",
  "reason",
  "force",
  "dismiss",
].map((id) => document.getElementById(id));

const sentence = (words) => words[0].toUpperCase() + words.slice(1).replace(/(?<![.?])$/, ".");

export function showStatus({ name, objects, estimated, photo }, isConnected) {
  const count = `${objects.length} object${objects.length === 1 ? "" : "s"}`;
  const note = estimated ? ESTIMATED + (photo ? ADVICE : "") : "";
  const text = isConnected ? `${name}: ${count}.${note}` : STOPPED;
  if (status.textContent !== text) status.textContent = text; // or a screen reader would repeat it
}

/** Shows why something failed, after the words in `lead`. "Open anyway" calls `retry`. */
export function showRefusal(error, lead = "", retry = null) {
  reason.textContent = lead + (error instanceof Refusal ? sentence(error.message) : STOPPED);
  force.hidden = !error.canForce;
  force.onclick = retry;
  refusal.hidden = false;
}

export function clearRefusal() {
  refusal.hidden = true;
}

dismiss.addEventListener("click", clearRefusal);
