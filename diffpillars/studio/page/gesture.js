// One drag, one typed number or one run of arrow keys, which is one step of Undo.

/** It goes on with the scene and the object with which it began, whatever is selected meanwhile. */
export class Gesture {
  #store;
  #edit;
  #before;
  #isApplied = false;

  /** `edit` has the edits' `type`. `before` has the present values of all that they may change. */
  constructor(store, edit, before) {
    this.#store = store;
    this.#edit = { ...edit, ...store.subject, gesture: Math.random().toString(36) };
    this.#before = before;
  }

  /** Whether its scene has been closed, or its object deleted. */
  get isOrphaned() {
    const { id, objects } = this.#store.state;
    const { type, scene, object } = this.#edit;
    return id !== scene || (type === "Place" && !objects.some(({ id }) => id === object));
  }

  set(values) {
    this.#isApplied = true;
    this.#store.edit({ ...this.#edit, values });
  }

  /** Takes back what it has done, and leaves Undo and Redo as they were before it. */
  cancel() {
    if (!this.#isApplied) return;
    this.#isApplied = false;
    this.#store.edit({ ...this.#edit, values: this.#before, cancels: true });
  }
}
