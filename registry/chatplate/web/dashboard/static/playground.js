// Renders as you type. One request is out at a time, and its answer shows only if nothing was typed meanwhile.
import { editorOf } from "./editor.js";
import { announce, copy } from "./feedback.js";
import { pack, unpack } from "./share.js";

const TYPING_MS = 120;
const RETRY_MS = 3000;
const FRAGMENT = "#state=";

const form = document.getElementById("playground");
const result = document.getElementById("result");
const trouble = document.getElementById("trouble");
const boxes = [...form.querySelectorAll("textarea")];
const switches = [...form.querySelectorAll("[role=switch]")];
let edits = 0;
let isRendering = false;

const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

function state() {
  return Object.fromEntries([...boxes.map((one) => [one.name, one.value]), ...switches.map((one) => [one.name, one.checked])]);
}

function fill(values) {
  for (const box of boxes.filter((one) => typeof values[one.name] === "string")) {
    box.value = values[box.name];
    editorOf(box).draw();
  }
  for (const one of switches.filter(({ name }) => name in values)) one.checked = Boolean(values[one.name]);
  render();
}

function tell(text) {
  trouble.textContent = text;
  trouble.hidden = !text;
  result.classList.toggle("stale", Boolean(text));
}

async function render() {
  edits += 1;
  result.ariaBusy = "true";
  if (isRendering) return;
  isRendering = true;
  for (let shown = 0; shown !== edits; ) {
    await sleep(TYPING_MS);
    const sent = edits;
    const pause = sleep(Number(form.dataset.pause)); // keeps within the server's rate limit
    const answer = await ask();
    if (answer.retryMs) {
      tell(answer.trouble);
      await sleep(answer.retryMs);
    } else if (sent === edits) {
      show(answer);
      shown = sent;
    }
    await pause;
  }
  isRendering = false;
}

async function ask() {
  try {
    const response = await fetch(form.dataset.result, { method: "POST", body: new FormData(form) });
    const html = await response.text();
    if (response.ok) return { html };
    const page = new DOMParser().parseFromString(html, "text/html");
    const cause = page.querySelector(".lead")?.textContent ?? `The server answered ${response.status}.`;
    const mayPass = response.status === 429 || response.status > 500;
    const waitMs = Number(response.headers.get("Retry-After")) * 1000 || RETRY_MS;
    return { trouble: `The prompt is out of date. ${cause}`, retryMs: mayPass && waitMs };
  } catch {
    return { trouble: "The prompt is out of date: the server does not answer. Trying again…", retryMs: RETRY_MS };
  }
}

function show(answer) {
  tell(answer.trouble ?? "");
  if (answer.html !== undefined) result.innerHTML = answer.html; // the server has escaped all of its text
  result.ariaBusy = null;
  markFaults();
  announce(result.querySelector("[data-announce]")?.textContent ?? "The prompt is up to date.");
  remember();
}

function markFaults() {
  boxes.forEach((box) => editorOf(box).clearFault());
  for (const { dataset } of result.querySelectorAll("[data-field]")) {
    editorOf(form.elements[dataset.field]).showFault(Number(dataset.line));
  }
}

// The address holds the state, so a reload loses nothing.
async function remember() {
  const link = `${location.origin}${location.pathname}${FRAGMENT}${await pack(state())}`;
  history.replaceState(null, "", link);
  return link;
}

async function restore() {
  if (!location.hash.startsWith(FRAGMENT)) return;
  try {
    fill(await unpack(location.hash.slice(FRAGMENT.length)));
  } catch {
    tell("This link is damaged or cut short, so the playground did not open it. Ask for the link again.");
  }
}

async function load(select) {
  const chosen = select.value;
  if (!select.dataset.fills) return fill(JSON.parse(chosen));
  const text = await fetch(chosen).then((response) => (response.ok ? response.text() : null)).catch(() => null);
  if (select.value !== chosen) return; // another was chosen meanwhile, or its box was edited
  if (text !== null) return fill({ [select.dataset.fills]: text });
  select.value = "";
  tell("That could not be loaded. Choose it again.");
}

form.addEventListener("input", ({ target }) => {
  if (target.matches("select")) return target.value && load(target);
  const loader = target.matches("textarea") && target.closest("section").querySelector("select");
  if (loader) loader.value = "";
  const { generation_prompt: generation, prefill, compare, source, other } = form.elements;
  // A prompt cannot both open a new reply and continue the last one.
  if (target === generation && generation.checked) prefill.checked = false;
  if (target === prefill && prefill.checked) generation.checked = false;
  if (target === compare && !other.value) return fill({ other: source.value });
  render();
});

result.addEventListener("click", (event) => {
  const fault = event.target.closest("a")?.closest("[data-field]");
  if (!fault) return;
  event.preventDefault();
  editorOf(form.elements[fault.dataset.field]).showFault(Number(fault.dataset.line), { jump: true });
});

const share = document.getElementById("share");
share.addEventListener("click", async () => copy(share, await remember()));
addEventListener("hashchange", restore);
markFaults();
restore();
