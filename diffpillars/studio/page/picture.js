// An <img> that follows one of the server's pictures.

import { Refusal, request } from "./server.js";

export class Picture {
  shownId = null;
  isLoading = false;
  #failedId = null;

  /** `name` is both the picture's field in the state and its path on the server. */
  constructor(image, name, store) {
    Object.assign(this, { image, name, store });
  }

  /** Loads the newest picture, and skips those that came and went during the last load. */
  async follow(state) {
    const id = state[this.name]?.id;
    if (!id || this.isLoading || this.store.outage) return;
    if (id === this.shownId || id === this.#failedId) return;
    this.isLoading = true;
    this.#failedId = null;
    try {
      await this.#load();
    } catch (error) {
      if (error instanceof Refusal) {
        this.#failedId = id;
        this.store.onError(error);
      }
    }
    if (this.shownId !== id) await this.store.refresh();
    this.isLoading = false;
    this.store.onChange();
  }

  async #load() {
    const { headers, content } = await request(this.name);
    const old = this.image.src;
    this.image.src = URL.createObjectURL(content);
    this.shownId = headers.get("Picture-Id");
    await this.image.decode();
    URL.revokeObjectURL(old);
  }
}
