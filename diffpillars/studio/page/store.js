// The page's copy of the server's state, this tab's selection, and the work that is on its way.
//
// Edits are sent one at a time, in order. Slow work, such as Fill in, waits for all that came before
// it, but no edit waits for slow work.

import { Outage, request } from "./server.js";

const POLL_MS = 1000; // how soon a tab shows another tab's edits
const PATIENCE_MS = 20_000; // a server that takes longer to give its state counts as gone
const UNSENT = "unsent edits"; // in the tab's storage, across a reload
const COLUMNS = { x: 0, y: 1, yaw: 6 }; // of a box
const SELECTING = ["Copy", "Undo", "Redo"]; // the edits after which the server chooses an object

/** Applies an edit to a state as the server will, so that the page need not wait for it. */
function foresee(state, { type, scene, object, values }) {
  if (scene !== state.id) return;
  if (type === "Swing") Object.assign(state, values);
  const box = type === "Place" && state.objects.find(({ id }) => id === object)?.box;
  if (box) for (const [name, value] of Object.entries(values)) box[COLUMNS[name]] = value;
}

export class Store {
  outage = null; // the words for why the server cannot be used, or null
  #confirmed = "null"; // the server's last state, as JSON
  #jobs = []; // the unfinished ones, oldest first
  #selected = null; // an object's id
  #actions = 0; // counts what the user has asked for
  #unanswered = new Set(); // the edits that the outage has cost, with a whole gesture as one
  #isPolling = false;

  /**
   * `onChange()` is called when there is something new to show, `onError(error)` when an edit
   * fails, `onAction()` when the user asks for anything, and `onDropped(count)` after an outage
   * during which edits were made.
   */
  constructor({ onChange, onError, onAction, onDropped }) {
    Object.assign(this, { onChange, onError, onAction, onDropped });
  }

  /** Follows the server from now on, and sends the edits that a reload has interrupted. */
  async start() {
    setInterval(() => document.hidden || this.#poll(), POLL_MS);
    addEventListener("pagehide", () => this.#putAside());
    await this.#poll();
    for (const action of JSON.parse(sessionStorage.getItem(UNSENT)) ?? []) this.edit(action);
    sessionStorage.removeItem(UNSENT);
  }

  /**
   * The server's state with the edits that are on their way, or null before the first answer.
   * `selected` is the number of this tab's object, or -1.
   */
  get state() {
    const state = JSON.parse(this.#confirmed);
    if (!state) return null;
    for (const { action } of this.#jobs) if (action) foresee(state, action);
    state.selected = state.objects.findIndex(({ id }) => id === this.#selected);
    return state;
  }

  /** The ids of the shown scene and of the selected object, as an edit names them. */
  get subject() {
    return { scene: this.state?.id, object: this.#selected };
  }

  /** Words for what the server has still to do, or undefined. */
  get work() {
    return this.#jobs[0]?.label;
  }

  /** Selects the object with this id, or none for null. */
  select(id) {
    this.#selected = id;
    this.#noteAction();
  }

  /** Fetches the state, and notes whether the server still answers. */
  async refresh() {
    try {
      await this.#receive("state", { signal: AbortSignal.timeout(PATIENCE_MS) });
    } catch (error) {
      this.#setOutage(error.message);
    }
  }

  /** Sends an edit. It replaces a waiting edit of the same gesture, which it makes out of date. */
  edit(action) {
    const last = this.#jobs.at(-1);
    const canReplace = last?.action && !last.isSent && !last.action.cancels;
    if (canReplace && action.gesture && last.action.gesture === action.gesture) {
      last.action = action;
      this.#noteAction();
      return;
    }
    const run = (job) => {
      const body = JSON.stringify({ ...job.action, revision: this.state?.revision });
      return this.#receive("edit", { body });
    };
    const selects = SELECTING.includes(action.type);
    this.#enqueue({ action, label: "Editing…", run, selects }).catch(this.onError);
  }

  fill() {
    const body = JSON.stringify({ type: "Fill", scene: this.subject.scene });
    const run = () => this.#receive("edit", { body });
    return this.#enqueue({ label: "Filling in…", run, isSlow: true });
  }

  sample() {
    const run = () => this.#receive("edit", { body: JSON.stringify({ type: "Sample" }) });
    return this.#enqueue({ label: "Making a scene…", run, isSlow: true, selects: true });
  }

  /** A camera file goes with the scene that is shown once the files before it are open. */
  open(file, force) {
    const run = () => {
      const fields = { name: file.name, scene: this.subject.scene, ...(force && { force }) };
      return this.#receive(`open?${new URLSearchParams(fields)}`, { body: file });
    };
    return this.#enqueue({ label: `Opening ${file.name}…`, run, isSlow: true, selects: true });
  }

  /** The scene (".json") or its picture (".png") as a File, with every edit made so far. */
  save(suffix) {
    const run = async () => {
      const { content } = await request(`saved${suffix}`);
      const stem = this.state.name.replace(/(-edited( ?\(\d+\))?)+$/, ""); // browsers add the (1)
      return new File([content], `${stem}-edited${suffix}`);
    };
    return this.#enqueue({ label: "Saving…", run, isSlow: true, isReading: true });
  }

  async #poll() {
    if (this.#isPolling) return;
    this.#isPolling = true;
    await this.refresh();
    this.#isPolling = false;
  }

  /** Takes the state in an answer, unless a later one has overtaken it. Returns that state. */
  async #receive(path, options) {
    const text = await (await request(path, options)).content.text();
    const state = JSON.parse(text);
    const known = JSON.parse(this.#confirmed);
    const isOvertaken = state.run === known?.run && state.revision < known.revision;
    if (!isOvertaken && text !== this.#confirmed) {
      this.#confirmed = text;
      if (!known) this.#follow(state);
      this.onChange();
    }
    this.#setOutage(null);
    return state;
  }

  #follow({ objects, selected }) {
    this.#selected = objects[selected]?.id ?? null;
  }

  #setOutage(outage) {
    if (outage === this.outage) return;
    this.outage = outage;
    if (!outage && this.#unanswered.size) {
      this.onDropped(this.#unanswered.size);
      this.#unanswered.clear();
    }
    this.onChange();
  }

  #noteAction() {
    this.#actions += 1;
    this.onAction();
    this.onChange();
  }

  #enqueue(job) {
    const earlier = this.#jobs.filter(({ isSlow }) => job.isSlow || !isSlow);
    const action = this.#actions + 1;
    job.done = Promise.allSettled(earlier.map(({ done }) => done)).then(() =>
      this.#run(job, action),
    );
    this.#jobs.push(job);
    this.#noteAction();
    return job.done;
  }

  /** The selection moves only if objects changed, and the user has done nothing since `action`. */
  async #run(job, action) {
    job.isSent = true;
    try {
      if (job.isPutAside) return undefined; // a page that is leaving still runs for a moment
      const before = JSON.stringify(this.state?.objects);
      const result = await job.run(job);
      const maySelect = job.selects && action === this.#actions;
      if (maySelect && JSON.stringify(result.objects) !== before) this.#follow(result);
      return result;
    } catch (error) {
      if (error instanceof Outage) {
        if (!job.isReading) this.#unanswered.add(job.action?.gesture ?? job);
        this.#setOutage(error.message);
      }
      throw error;
    } finally {
      this.#jobs.splice(this.#jobs.indexOf(job), 1);
      this.onChange();
    }
  }

  /** A gesture's edit may be sent twice, since it gives a place and not a step. */
  #putAside() {
    const jobs = this.#jobs.filter(({ action, isSent }) => action && (action.gesture || !isSent));
    for (const job of jobs) job.isPutAside = true;
    sessionStorage.setItem(UNSENT, JSON.stringify(jobs.map(({ action }) => action)));
  }
}
