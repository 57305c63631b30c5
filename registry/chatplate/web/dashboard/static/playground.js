// Renders and checks as you type. The address holds the state, and each load is a step that Back undoes.
import * as drafts from "./drafts.js";
import { editorOf } from "./editor.js";
import { copy, tell } from "./feedback.js";
import { fill, textOf, valuesOf } from "./fields.js";
import { ask, Panel, send } from "./panel.js";
import { pack, unpack } from "./share.js";

const FRAGMENT = "#state=";
const element = (id) => document.getElementById(id);
const form = element("playground");
const fields = form.elements;
const prompt = new Panel(form, "result", { typingMs: 120, outdated: "The prompt is out of date.", onShown });
const findings = new Panel(form, "findings", { typingMs: 300, waitsForPause: true, outdated: "These are out of date.", onShown: markLines });
let checked = null; // the template and tokenizer that the findings are about
let isTokenizerTyped = false; // then it stays when another template is loaded
let lastLoad = null;

function update() {
  drafts.save(form);
  prompt.refresh();
  check();
}

function check() {
  const subject = JSON.stringify([fields.source.value, fields.source_exact.value, fields.tokenizer.value]);
  if (subject !== checked) findings.refresh();
  checked = subject;
}

function onShown() {
  markLines();
  remember();
}

function markLines() {
  form.querySelectorAll("textarea").forEach((box) => editorOf(box).clearMarks());
  for (const { dataset } of form.querySelectorAll("[data-mark]:not([data-field=tokenizer])")) {
    const editor = editorOf(fields[dataset.field]);
    editor.mark(Number(dataset.line), dataset.mark, dataset.message);
    if (dataset.mark === "faulty") tell(editor.notice, dataset.message);
  }
}

async function remember() {
  const [step, fragment] = [history.state, FRAGMENT + (await pack(valuesOf(form)))];
  if (step === history.state) history.replaceState(step, "", fragment);
  drafts.save(form);
  return fragment;
}

async function openLink() {
  element("undo").hidden = !history.state;
  if (!location.hash.startsWith(FRAGMENT)) return;
  try {
    fill(form, { tokenizer: "", ...(await unpack(location.hash.slice(FRAGMENT.length))) });
    update();
  } catch {
    tell(prompt.trouble, "This link is damaged or cut short, so the playground did not open it. Ask for the link again.");
  }
}

// What it replaces stays in the tab's history, whose state counts the loads.
async function load(values) {
  await remember();
  history.pushState((history.state ?? 0) + 1, "");
  element("undo").hidden = false;
  const isDefault = form.dataset.toolTemplate && fields.source.value === fields.source.defaultValue;
  fill(form, values.needsTools && isDefault ? { ...values, source: form.dataset.toolTemplate } : values);
  update();
}

async function loadNamed(parameter, name) {
  const ticket = (lastLoad = {});
  tell(element("load-trouble"), "");
  element("model").ariaBusy = String(parameter === "model");
  const { body, cause } = await ask(`${form.dataset.fields}?${new URLSearchParams({ [parameter]: name })}`);
  const values = body && JSON.parse(await body.text());
  if (ticket !== lastLoad) return; // another was chosen meanwhile
  element("model").ariaBusy = null;
  if (!values) return tell(element("load-trouble"), cause);
  if (parameter === "model") isTokenizerTyped = false;
  if (isTokenizerTyped) delete values.tokenizer;
  load({ ...values, needsTools: parameter === "tools" });
}

async function convert(kind) {
  const answer = await send(form, form.action, { download: kind });
  tell(element("download-trouble"), answer.cause ?? "");
  tell(element("download-notes"), decodeURIComponent(answer.response?.headers.get("Chatplate-Notes") ?? ""));
  return answer;
}

async function download(kind) {
  const { response, body } = await convert(kind);
  if (!body) return;
  const name = response.headers.get("Content-Disposition").split("filename=")[1];
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(body), download: name }).click();
}

form.addEventListener("input", async ({ target }) => {
  if (target.matches("select")) {
    if (target.value && target.dataset.loads) loadNamed(target.dataset.loads, target.value);
    else if (target.value) load({ ...JSON.parse(target.value), needsTools: JSON.parse(target.value).tools });
    return;
  }
  if (target === element("open")) {
    const source = await textOf(target.files[0]);
    tell(element("load-trouble"), source === null ? "The file is not UTF-8 text. Save it as UTF-8, and choose it again." : "");
    target.value = "";
    return source === null || load({ source });
  }
  if (target === fields.model || target === fields.tokenizer) return drafts.save(form); // half an id is no model
  const loader = target.matches("textarea") && target.closest("section").querySelector("select");
  if (loader) loader.value = "";
  // A prompt cannot both open a new reply and continue the last one.
  if (target === fields.generation_prompt && target.checked) fields.prefill.checked = false;
  if (target === fields.prefill && target.checked) fields.generation_prompt.checked = false;
  if (target === fields.compare && !fields.other.value) fill(form, { other: fields.source.value });
  update();
});

fields.tokenizer.addEventListener("change", () => {
  isTokenizerTyped = Boolean(fields.tokenizer.value);
  update();
});

// Enter in a field would press the form's first button, which is a download.
form.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !event.target.matches("input:not([type=file])")) return;
  event.preventDefault();
  if (event.target === fields.model) fields.load.click();
  else event.target.dispatchEvent(new Event("change"));
});

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.submitter.name === "download") download(event.submitter.value);
  else if (fields.model.value.trim()) loadNamed("model", fields.model.value);
  else fields.model.focus();
});

form.addEventListener("click", async (event) => {
  const { fill: values, converts } = event.target.dataset;
  const link = event.target.closest("a[href^='#']");
  if (link) {
    event.preventDefault(); // the fragment is taken
    const [field, mark] = [element(link.hash.slice(1)), link.closest("[data-mark]")?.dataset];
    if (!field.matches("textarea")) return field.focus();
    tell(editorOf(field).notice, mark.message);
    editorOf(field).jumpTo(Number(mark.line));
  } else if (values) {
    await load(JSON.parse(values));
    prompt.region.focus(); // the button may go, and on a phone the prompt is out of view
  } else if (converts) {
    const { body } = await convert(converts);
    if (body) load({ source: await body.text() });
  }
});

element("undo").addEventListener("click", () => history.back());
element("share").addEventListener("click", async () => copy(element("share"), form.action + (await remember())));
addEventListener("popstate", openLink);
markLines();
if (drafts.restore(form, location.hash.startsWith(FRAGMENT) && location.hash)) {
  element("undo").hidden = !history.state;
  update();
} else {
  openLink().then(check);
}
