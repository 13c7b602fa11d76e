// One answer, with its settings and verdicts. A record is { request, text, outcome, note }.

import { copyOnClick, element, fromTemplate } from "./dom.js";
import { curl, python } from "./snippets.js";

const MODES = { search: "Search", "single-pass": "Single pass", plain: "Plain" };

// Four digits, or as many more as it takes for a value to read as being on its own side of a band's end.
function measured(value, ends) {
  const isFaithful = (near) => ends.every((end) => end === null || Math.sign(near - end) === Math.sign(value - end));
  const nears = [4, 6, 9].map((digits) => Number(value.toPrecision(digits)));
  return String(Number.isInteger(value) ? value : (nears.find(isFaithful) ?? nears.at(-1)));
}

function inWords(target) {
  const [lower, upper] = Array.isArray(target) ? target : [target, target];
  if (lower === upper) return String(lower);
  return lower === null ? `at most ${upper}` : upper === null ? `at least ${lower}` : `${lower} to ${upper}`;
}

function dialRow(name, target, outcome) {
  const row = element("tr");
  const value = outcome?.achieved[name];
  const band = outcome && Object.hasOwn(outcome.accepted, name) ? outcome.accepted[name] : null;
  const heading = row.appendChild(element("th", { scope: "row" }));
  // On a narrow screen, a name breaks after an underscore.
  heading.append(...name.split(/(?<=_)/).flatMap((part) => [part, element("wbr")]));
  row.insertCell().textContent = target === undefined ? "off" : inWords(target);
  row.insertCell().textContent = !outcome ? "" : value === null ? "not measured" : measured(value, band ?? []);
  const cell = row.insertCell();
  if (band) {
    const verdict = outcome.missed.includes(name) ? "missed" : "met";
    const accepts = `accepts ${band[0] === band[1] ? "only " : ""}${inWords(band)}`;
    cell.append(element("strong", { textContent: verdict, className: verdict }), element("small", { textContent: accepts }));
  }
  return row;
}

export class Card {
  constructor(record, needsKey, { reuse, remove }) {
    this.record = record;
    this.root = fromTemplate("answer");
    const prompt = record.request.messages[0].content;
    Object.assign(this.#part(".prompt"), { textContent: prompt, title: prompt });
    this.#part(".text").textContent = record.text;
    copyOnClick(this.#part(".copy"), this.#part(".text"));
    this.#part(".reuse").onclick = () => reuse(record.request);
    this.#part(".remove").onclick = () => remove(this);
    for (const [name, write] of Object.entries({ curl, python })) {
      this.#part(`.${name} pre`).textContent = write(record.request, needsKey);
      copyOnClick(this.#part(`.${name} button`), this.#part(`.${name} pre`));
    }
    this.#show();
  }

  append(piece) {
    this.record.text += piece;
    this.#part(".text").append(piece);
  }

  finish(note, outcome) {
    Object.assign(this.record, { note, outcome });
    this.#show();
  }

  #show() {
    const { request, outcome, note } = this.record;
    const targets = new Map(Object.entries(request.controls));
    const names = Object.keys(outcome?.achieved ?? request.controls);
    this.#part("tbody").replaceChildren(...names.map((name) => dialRow(name, targets.get(name), outcome)));
    this.#part("table").hidden = !names.length;
    this.#part(".text").setAttribute("aria-busy", !note);
    this.#part(".tools").hidden = !note;
    const status = this.#part("[role=status]");
    status.textContent = `${MODES[request.decoding]} mode. ${note ?? "Writing."}`;
    if (outcome?.complete === true) status.append(" It ended properly.");
    if (outcome?.complete === false) status.append(" ", element("strong", { textContent: "It didn't end properly.", className: "missed" }));
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }
}
