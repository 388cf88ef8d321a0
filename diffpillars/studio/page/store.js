// The page's link to the server. Requests run one at a time, in the order in which they were made.

const POLL_MS = 1000; // how soon a tab shows another tab's edits

/** The server's "no". `canForce` says that the file can be opened anyway. */
export class Refusal extends Error {
  constructor({ reason, canForce = false }) {
    super(reason);
    this.canForce = canForce;
  }
}

/** The response to a GET, or to a POST of `body`. Throws a `Refusal` if the server says no. */
export async function request(path, body) {
  const method = body === undefined ? "GET" : "POST";
  const response = await fetch(`api/${path}`, { method, body, headers: { "X-Studio": "1" } });
  if (response.ok) return response;
  const unexpected = { reason: "the studio failed, and its terminal says why" };
  throw new Refusal(await response.json().catch(() => unexpected));
}

/** A name for one drag or one typed number, whose edits are undone together. */
export const newGesture = () => Math.random().toString(36);

const COLUMNS = { x: 0, y: 1, yaw: 6 }; // of a box

/** Applies an edit to a state as the server will, so that the page need not wait for it. */
function foresee(state, { type, index, values }) {
  if (type === "Select") state.selected = index;
  if (type === "Swing") Object.assign(state, values);
  const box = type === "Place" && state.objects[state.selected]?.box;
  if (box) for (const [name, value] of Object.entries(values)) box[COLUMNS[name]] = value;
}

export class Store {
  isConnected = true;
  #confirmed = "null"; // the server's last state, as JSON
  #jobs = []; // the first is running

  /**
   * `onChange()` is called when there is something new to show, `onError(error)` when an edit
   * fails, and `onAction()` when the user asks for anything.
   */
  constructor({ onChange, onError, onAction }) {
    Object.assign(this, { onChange, onError, onAction });
    setInterval(() => document.hidden || this.#jobs.length || this.refresh(), POLL_MS);
  }

  /** The server's state with the edits that are on their way, or null before the first answer. */
  get state() {
    const state = JSON.parse(this.#confirmed);
    if (state) for (const { action } of this.#jobs) if (action) foresee(state, action);
    return state;
  }

  /** Words for what the server has still to do, or undefined. */
  get work() {
    return this.#jobs.find((job) => job.label)?.label;
  }

  /** Fetches the state, and notes whether the server still answers. */
  refresh() {
    const run = async () => {
      const isConnected = await this.#receive("state").then(
        () => true,
        () => false,
      );
      if (isConnected === this.isConnected) return;
      this.isConnected = isConnected;
      this.onChange();
    };
    return this.#enqueue({ run });
  }

  /** Sends an edit. It replaces a waiting edit of the same gesture, which it makes out of date. */
  edit(action) {
    const last = this.#jobs.length > 1 && this.#jobs.at(-1);
    if (action.gesture && last?.action?.gesture === action.gesture) {
      last.action = action;
      this.onChange();
      return;
    }
    const run = (job) => this.#receive("edit", JSON.stringify(job.action));
    this.#enqueue({ action, label: "Editing…", run }).catch(this.onError);
  }

  open(file, force) {
    const query = new URLSearchParams({ name: file.name, ...(force && { force }) });
    const run = () => this.#receive(`open?${query}`, file);
    return this.#enqueue({ label: `Opening ${file.name}…`, run });
  }

  /** The scene (".json") or its picture (".png") as a File, with every edit made so far. */
  save(suffix) {
    const run = async () => {
      const content = await (await request(`saved${suffix}`)).blob();
      return new File([content], `${this.state.name}-edited${suffix}`);
    };
    return this.#enqueue({ label: "Saving…", run });
  }

  async #receive(path, body) {
    const text = await (await request(path, body)).text();
    if (text === this.#confirmed) return;
    this.#confirmed = text;
    this.onChange();
  }

  #enqueue(job) {
    const finish = () => {
      this.#jobs.shift();
      if (job.label) this.onChange();
    };
    const earlier = Promise.allSettled([this.#jobs.at(-1)?.done]);
    job.done = earlier.then(() => job.run(job)).finally(finish);
    this.#jobs.push(job);
    if (job.label) {
      this.onAction();
      this.onChange();
    }
    return job.done;
  }
}
