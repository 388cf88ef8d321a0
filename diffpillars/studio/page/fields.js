// A number that can be typed, or set with a slider.

import { clamp } from "./geometry.js";
import { newGesture } from "./store.js";

/** The number in a text, which may have a decimal comma, or NaN. */
function parse(text) {
  const plain = text.trim().replace(",", ".").replace("−", "-");
  return /^[-+]?(\d+\.?\d*|\.\d+)$/.test(plain) ? Number(plain) : NaN;
}

/** Every keystroke that leaves a number applies it, and the text is never changed meanwhile. */
export class NumberField {
  #value = 0;
  #before = 0; // the value when the typing began
  #gesture = null; // from the first keystroke or movement until Enter, a release or another control

  /**
   * The inputs are those with the ids `id` and, if there is one, `${id}-slider`. The arrow keys
   * add `step`. `apply(value, gesture)` makes the edit, with a value from `-limit` to `limit`, or
   * without a `limit` in the slider's range.
   */
  constructor(id, { step, limit, apply }) {
    this.text = document.getElementById(id);
    this.slider = document.getElementById(`${id}-slider`);
    this.range = limit ? [-limit, limit] : [Number(this.slider.min), Number(this.slider.max)];
    this.apply = apply;

    this.text.addEventListener("focus", () => this.text.select());
    this.text.addEventListener("input", () => this.#type());
    this.text.addEventListener("blur", () => this.finish());
    this.text.addEventListener("keydown", (event) => {
      const sign = { ArrowUp: 1, ArrowDown: -1 }[event.key];
      if (sign) {
        event.preventDefault();
        this.#set(this.#value + sign * step);
      }
      if (sign) this.finish();
      if (event.key === "Enter" || event.key === "Escape") this.text.blur();
    });
    this.slider?.addEventListener("input", () => this.#set(Number(this.slider.value)));
    for (const name of ["change", "pointerup", "blur"]) {
      this.slider?.addEventListener(name, () => this.finish());
    }
  }

  show(value) {
    this.#value = value;
    if (this.slider) this.slider.value = value;
    const [isFocused, text] = [document.activeElement === this.text, `${Number(value.toFixed(3))}`];
    if ((isFocused && this.#gesture) || text === this.text.value) return;
    this.text.value = text;
    if (isFocused) this.text.select();
  }

  /** Ends the gesture, so that the next change is another step, and shows the scene's value. */
  finish() {
    this.#gesture = null;
    this.text.ariaInvalid = false;
    this.show(this.#value);
  }

  #type() {
    const value = parse(this.text.value);
    if (!this.#gesture) this.#before = this.#value;
    this.#gesture ??= newGesture();
    const isInvalid = Number.isNaN(parse(`${this.text.value.trim()}0`));
    this.text.ariaInvalid = isInvalid;
    // A text such as "5x" is no number, so the 5 that it applied on its way is taken back.
    if (isInvalid || !Number.isNaN(value)) this.#set(isInvalid ? this.#before : value);
  }

  #set(value) {
    this.#gesture ??= newGesture();
    this.apply(clamp(value, ...this.range), this.#gesture);
  }
}
