// A number that can be typed, stepped with the arrow keys, or set with a slider.

import { clamp } from "./geometry.js";

/** The number in a text, which may have a decimal comma, or NaN. */
function parse(text) {
  const plain = text.trim().replace(",", ".").replace("−", "-");
  return /^[-+]?(\d+\.?\d*|\.\d+)$/.test(plain) ? Number(plain) : NaN;
}

/** Every keystroke that leaves a number applies it, and the text is never changed meanwhile. */
export class NumberField {
  #value = 0;
  #gesture = null; // from the first keystroke or movement until Enter, a release or another control
  #isTyping = false;
  #isDone = false; // after Enter or Escape, a click focuses the field anew, and selects its text

  /**
   * The inputs are those with the ids `id` and, if there is one, `${id}-slider`. The arrow keys
   * add `step`. `begin()` gives a new `Gesture`, and `values(number)` what it is to set. The number
   * is from `-limit` to `limit`, or without a `limit` in the slider's range.
   */
  constructor(id, { step, limit, begin, values }) {
    Object.assign(this, { step, begin, values });
    this.text = document.getElementById(id);
    this.slider = document.getElementById(`${id}-slider`);
    this.range = limit ? [-limit, limit] : [Number(this.slider.min), Number(this.slider.max)];

    this.text.addEventListener("focus", () => this.text.select());
    this.text.addEventListener("mousedown", () => {
      if (this.#isDone) this.text.blur();
    });
    this.text.addEventListener("input", () => this.#type());
    this.text.addEventListener("blur", () => this.finish());
    this.text.addEventListener("keydown", (event) => this.#press(event));
    this.slider?.addEventListener("input", () => this.#set(Number(this.slider.value)));
    for (const name of ["pointerdown", "pointerup", "blur"]) {
      this.slider?.addEventListener(name, () => this.finish());
    }
  }

  /** Whether the scene or the object with which its gesture began has gone. */
  get isOrphaned() {
    return this.#gesture?.isOrphaned ?? false;
  }

  get isTyping() {
    return this.#isTyping;
  }

  show(value) {
    this.#value = value;
    if (this.slider) this.slider.value = value ?? 0;
    const text = value === undefined ? "" : `${Number(value.toFixed(3))}`;
    if (this.#isTyping || text === this.text.value) return;
    this.text.value = text;
    if (document.activeElement === this.text) this.text.select();
  }

  /** Ends the gesture, so that the next change is another step, and shows the scene's value. */
  finish() {
    this.#gesture = null;
    this.#isTyping = false;
    this.#isDone = false;
    this.text.ariaInvalid = false;
    this.show(this.#value);
  }

  cancel() {
    this.#gesture?.cancel();
    this.finish();
  }

  /** The field keeps the focus, or a Backspace that was meant for it would delete the object. */
  #press(event) {
    const sign = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    if (sign) {
      event.preventDefault();
      if (this.#isTyping) this.finish();
      this.#set(this.#value + sign * this.step);
    }
    if (event.key === "Escape") this.cancel();
    if (event.key === "Enter") this.finish();
    this.#isDone = event.key === "Enter" || event.key === "Escape";
    if (this.#isDone) this.text.select();
  }

  /** A text such as "5x" is no number, so the 5 that it applied on its way is taken back. */
  #type() {
    if (!this.#isTyping) this.#gesture = this.begin();
    this.#isTyping = true;
    const value = parse(this.text.value);
    this.text.ariaInvalid = Number.isNaN(parse(`${this.text.value.trim()}0`));
    if (Number.isNaN(value)) this.#gesture.cancel();
    else this.#set(value);
  }

  #set(value) {
    this.#gesture ??= this.begin();
    this.#gesture.set(this.values(clamp(value, ...this.range)));
  }
}
