// The status line, the alerts that cover it, and the line that says where the work is kept.
// Users' text only ever becomes `textContent`.

import { Outage } from "./server.js";

const ESTIMATED = " The camera was estimated.";
const ADVICE = " For exact boxes, open the image's camera file. Your edits stay.";
const FORCED = " This picture was opened anyway, so its objects may be invented or misplaced.";
const RESUMED = " This is where you left off.";

const [status, outage, refusal, reason, force, dismiss, kept] = [
  "status",
  "outage",
  "refusal",
  "reason",
  "force",
  "dismiss",
  "kept",
].map((id) => document.getElementById(id));

const sentence = (words) => words[0].toUpperCase() + words.slice(1).replace(/(?<![.?])$/, ".");

/** Unchanged words stay, or a screen reader would repeat them and a selection of them would go. */
function write(element, words) {
  if (element.textContent !== words) element.textContent = words;
}

export function showStatus(state) {
  const { name, objects, estimated, photo, isForced, isResumed, keptIn, keepFailure } = state;
  let words = `${name}: ${objects.length} object${objects.length === 1 ? "" : "s"}.`;
  if (isResumed) words += RESUMED;
  if (isForced) words += FORCED;
  else if (estimated) words += photo ? ESTIMATED + ADVICE : ESTIMATED;
  write(status, words);
  status.classList.toggle("warning", isForced);

  const failure = `Your edits are not being kept, so press Save scene: ${keepFailure}`;
  write(kept, keepFailure ? failure : `Every edit is kept in ${keptIn}`);
  kept.classList.toggle("error", Boolean(keepFailure));
}

/** Says why the server cannot be used, for as long as there are such `words`. */
export function showOutage(words) {
  write(outage, words ?? "");
  outage.hidden = !words;
}

export function showAlert(words) {
  reason.textContent = words;
  force.hidden = true;
  refusal.classList.remove("warning");
  refusal.hidden = false;
}

/** Gives the keys to the alert, until it is cleared or the user clicks elsewhere. */
export function focusAlert() {
  reason.focus();
}

export function isAlertFocused() {
  return !refusal.hidden && document.activeElement === reason;
}

/** An edit that got no answer may still have arrived, just before the server went. */
export function showDropped(count) {
  const edits = count === 1 ? "edit was" : `${count} edits were`;
  showAlert(
    `The studio is back. Your last ${edits} dropped without an answer, so check the scene.`,
  );
  refusal.classList.add("warning");
}

/** Shows why something failed, after the words in `lead`. "Open anyway" calls `retry`. */
export function showRefusal(error, lead = "", retry = null) {
  if (error instanceof Outage) return; // which has a line of its own, until it is over
  showAlert(lead + sentence(error.message));
  force.hidden = !error.canForce;
  force.onclick = retry;
}

export function clearAlert() {
  refusal.hidden = true;
}

dismiss.addEventListener("click", clearAlert);
