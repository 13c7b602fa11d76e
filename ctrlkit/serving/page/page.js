// The form, the list of answers, and what this tab remembers of both.

import { ask, describe, Locked } from "./api.js";
import { Card } from "./card.js";
import { Dial } from "./dial.js";
import { byId } from "./dom.js";

const MOST_ANSWERS = 100;

const form = byId("ask");
const key = () => byId("key").value.trim();
let [model, dials, cards, underWay] = [null, [], [], null];

function readForm() {
  const set = dials.filter((dial) => dial.target !== undefined);
  return {
    messages: [{ role: "user", content: byId("prompt").value }],
    controls: Object.fromEntries(set.map((dial) => [dial.name, dial.target])),
    decoding: form.elements.decoding.value,
  };
}

function fillForm({ messages, controls, decoding }) {
  byId("prompt").value = messages[0].content;
  for (const dial of dials) dial.target = Object.hasOwn(controls, dial.name) ? controls[dial.name] : undefined;
  form.elements.decoding.value = decoding;
}

// In the tab's own storage, so that prompts don't outlive it on a shared machine.
function save() {
  if (!model) return;
  const records = cards.map(({ record }) => ({ ...record, note: record.note ?? "Stopped." }));
  try {
    sessionStorage.setItem(`ctrlkit ${model}`, JSON.stringify({ request: readForm(), records }));
  } catch {
    showError(new Error("The browser won't store these answers, so a reload will lose them."));
  }
}

function saved() {
  try {
    return JSON.parse(sessionStorage.getItem(`ctrlkit ${model}`));
  } catch {
    return null;
  }
}

function reuse(request) {
  fillForm(request);
  save();
  byId("prompt").focus();
}

function remove(card) {
  cards = cards.filter((other) => other !== card);
  card.root.remove();
  save();
}

function addCard(record) {
  const card = new Card(record, Boolean(key()), { reuse, remove });
  cards.push(card);
  byId("answers").prepend(card.root);
  if (cards.length > MOST_ANSWERS) remove(cards[0]);
  return card;
}

function showForm(shown, field) {
  for (const id of ["unlock", "ask"]) byId(id).hidden = id !== shown;
  byId(field).focus();
}

function showError(error) {
  byId("problem").hidden = !error;
  // fetch reports a network failure as a TypeError.
  byId("error").textContent = error instanceof TypeError ? "Can't reach the server. Is it running?" : error?.message;
  if (error instanceof Locked) showForm("unlock", "key");
}

function setBusy(busy) {
  // A button that is disabled while it has the focus would leave the keyboard nowhere.
  if (!busy && document.activeElement === byId("stop")) byId("generate").focus({ preventScroll: true });
  byId("stop").disabled = !busy;
}

async function load() {
  const { id, controls } = await describe(key());
  model = byId("model").textContent = id;
  dials = Object.entries(controls).map(([name, control]) => new Dial(name, control));
  byId("dials").replaceChildren(...dials.map((dial) => dial.root));
  const { request, records = [] } = saved() ?? {};
  if (request) fillForm(request);
  cards = [];
  byId("answers").replaceChildren();
  byId("answers").hidden = false;
  records.forEach(addCard);
  showForm("ask", "prompt");
}

async function write(card, chunks) {
  const started = performance.now();
  for await (const { choices, achieved, missed, accepted, complete } of chunks) {
    const [{ delta, finish_reason: reason }] = choices;
    card.append(delta.content ?? "");
    if (!reason) continue;
    const seconds = ((performance.now() - started) / 1000).toFixed(1);
    const note = `${reason === "length" ? "Cut short by the token limit" : "Done"} in ${seconds} s.`;
    card.finish(note, { achieved, missed, accepted, complete });
  }
}

async function generate() {
  for (const dial of dials) dial.settle();
  if (!form.reportValidity()) return;
  underWay?.abort();
  const mine = (underWay = new AbortController());
  const request = readForm();
  let card;
  setBusy(true);
  try {
    const chunks = await ask(request, key(), mine.signal);
    card = addCard({ request, text: "" });
    card.root.scrollIntoView({ block: "nearest" });
    await write(card, chunks);
  } catch (error) {
    card?.finish(mine.signal.aborted ? "Stopped." : "Failed before the end.");
    if (card && !card.record.text) remove(card);
    if (!mine.signal.aborted) throw error;
  } finally {
    save();
    if (underWay === mine) setBusy(false);
  }
}

function attempt(action) {
  showError(null);
  action().catch(showError);
}

// It is checked in `generate`, once a typed range has been read.
form.noValidate = true;
form.oninput = form.onchange = save;
for (const [id, action] of [["unlock", load], ["ask", generate]]) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    attempt(action);
  };
}
byId("stop").onclick = () => underWay?.abort();
byId("dismiss").onclick = () => showError(null);
document.onkeydown = (event) => {
  if (event.key === "Escape") underWay?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !form.hidden) {
    event.preventDefault();
    attempt(generate);
  }
};
attempt(load);
