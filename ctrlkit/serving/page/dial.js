// One dial's controls. A target is a number, or [lower, upper] with null for an open end.

import { fromTemplate } from "./dom.js";

const NUMBER = String.raw`[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?`;
const ONE = new RegExp(`^${NUMBER}$`);
const RANGE = new RegExp(`^(${NUMBER})?:(${NUMBER})?$`);

// A count moves by its own step. Anything else gets round steps, at least 50 of them, inside its usual range.
function scale({ usual_min: min, usual_max: max, step }) {
  if (step) return { min, max, step, value: min + Math.round((max - min) / 4 / step) * step };
  if (min === max) return { min, max, step: "any", value: min };
  const unit = 10 ** Math.floor(Math.log10((max - min) / 50));
  const times = (count) => Number((count * unit).toPrecision(12));
  const [first, last] = [Math.round(min / unit), Math.round(max / unit)];
  const [low, high] = [first + (times(first) < min), last - (times(last) > max)];
  return { min: times(low), max: times(high), step: times(1), value: times(Math.round((low + high) / 2)) };
}

// A slider over the usual range, and a box for any value. A box of type "number" would drop the "<=" of "<=60".
class Track {
  constructor(control) {
    this.root = fromTemplate("track");
    [this.slider, this.box] = this.root.querySelectorAll("input");
    const range = scale(control);
    Object.assign(this.slider, range);
    for (const end of ["min", "max"]) this.root.querySelector(`.${end}`).textContent = range[end];
    this.box.title = `${control.min} to ${control.max}`;
    // A phone's keypad for numbers may have no minus sign.
    if (control.min >= 0) this.box.inputMode = "decimal";
    this.slider.oninput = () => (this.box.value = this.slider.value);
    this.box.oninput = () => (this.text = this.box.value);
  }

  set text(text) {
    if (this.box.value !== text) this.box.value = text;
    if (Number.isFinite(this.value)) this.slider.value = this.value;
  }

  // Null for an empty box, and NaN for anything but a number.
  get value() {
    const text = this.box.value.trim();
    return !text ? null : ONE.test(text) ? Number(text) : NaN;
  }

  // A cap or a range, typed as on the command line or as "<=60".
  get range() {
    const text = this.box.value.replace(/\s*(:|<=|>=|≤|≥)\s*/, "$1").trim();
    const ends = RANGE.exec(text.replace(/^(<=|≤)/, ":").replace(/^(?:>=|≥)(.*)/, "$1:"))?.slice(1);
    return ends?.some(Boolean) ? ends.map((end) => (end ? Number(end) : null)) : null;
  }

  label(name, placeholder) {
    this.slider.setAttribute("aria-label", name);
    this.box.setAttribute("aria-label", `${name} value`);
    this.box.placeholder = placeholder;
  }
}

export class Dial {
  #control;
  #lower;
  #upper;

  constructor(name, control) {
    this.name = name;
    this.#control = control;
    this.root = fromTemplate("dial");
    this.root.querySelector(".name").textContent = name;
    this.root.querySelector(".description").textContent = control.description;
    [this.#lower, this.#upper] = [new Track(control), new Track(control)];
    this.root.append(this.#lower.root, this.#upper.root);
    for (const radio of this.root.querySelectorAll("[type=radio]")) {
      radio.name = `dial ${name}`;
      radio.oninput = () => this.#choose(radio.value);
    }
    this.#upper.root.oninput = () => this.#kind === "off" && (this.#kind = "exactly");
    this.root.oninput = () => this.#complain();
    this.target = undefined;
  }

  // Undefined while the dial is off.
  get target() {
    const [lower, upper] = [this.#lower.value, this.#upper.value];
    return { exactly: upper, most: [null, upper], between: [lower, upper] }[this.#kind];
  }

  set target(target) {
    const [lower, upper] = Array.isArray(target) ? target : [undefined, target];
    this.#lower.text = String(lower ?? "");
    this.#upper.text = String(upper ?? "");
    this.#kind = upper === undefined ? "off" : lower === undefined ? "exactly" : lower === null ? "most" : "between";
  }

  // Moves a typed range to its own controls. Doing so when the box is left would shift the page under a click.
  settle() {
    const range = this.#upper.range ?? (this.#kind === "between" && this.#lower.range);
    if (range) this.target = range;
  }

  get #kind() {
    return this.root.querySelector(":checked").value;
  }

  set #kind(kind) {
    this.root.querySelector(`[value=${kind}]`).checked = true;
    this.root.dataset.kind = kind;
    const isRange = kind === "between";
    this.#lower.root.hidden = !isRange;
    this.#lower.label(`${this.name} from`, "any");
    this.#upper.label(isRange ? `${this.name} to` : this.name, isRange ? "any" : "");
    this.#complain();
  }

  #choose(kind) {
    this.settle();
    const [lower, upper] = [this.#lower, this.#upper];
    upper.text = kind === "off" ? "" : upper.box.value || upper.slider.value;
    if (kind === "between" && !(lower.box.value && lower.value < upper.value)) {
      lower.slider.value = Math.max(upper.value - (lower.slider.max - lower.slider.min) / 10, lower.slider.min);
      lower.text = lower.slider.value;
    }
    this.#kind = kind;
  }

  // The browser shows a box's complaint, and sends nothing, when the form is submitted.
  #complain() {
    const { min, max } = this.#control;
    const kind = this.#kind;
    const [lower, upper] = [kind === "between" ? this.#lower.value : null, this.#upper.value];
    const advice = `Enter a number from ${min} to ${max}.`;
    const isEmpty = lower === null && upper === null;
    const isBad = isEmpty || Number.isNaN(upper) || (kind === "exactly" && (upper < min || upper > max));
    const isReversed = lower !== null && upper !== null && lower > upper;
    this.#lower.box.setCustomValidity(Number.isNaN(lower) ? advice : isReversed ? "Put the lower end first." : "");
    this.#upper.box.setCustomValidity(kind !== "off" && isBad && !this.#upper.range ? advice : "");
  }
}
