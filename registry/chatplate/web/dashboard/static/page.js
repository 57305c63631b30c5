// What every page has: copy buttons, editors, drafts, and regions that keep themselves up to date.
import * as drafts from "./drafts.js";
import { editorOf } from "./editor.js";
import { copy } from "./feedback.js";
import { fill, textOf } from "./fields.js";
import { keepFresh } from "./live.js";

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.copy) copy(button, JSON.parse(button.dataset.copy));
  // The second click of a double click could also land on another button, of the next page.
  if (button?.type === "submit" && event.detail > 1) event.preventDefault();
});

for (const form of document.querySelectorAll("form[data-draft]:not(#playground)")) {
  drafts.keep(form);
  if (document.body.dataset.answers === "POST" && form.querySelector("[role=alert]")) drafts.save(form);
  else drafts.restore(form);
}

for (const frame of document.querySelectorAll(".editor")) {
  const editor = editorOf(frame.querySelector("textarea"));
  if (!frame.dataset.errorLine) continue;
  editor.mark(Number(frame.dataset.errorLine), "faulty", editor.notice.textContent);
  editor.jumpTo(Number(frame.dataset.errorLine));
}

// A chosen file goes into the editor, where it can be read, changed and kept.
document.getElementById("file")?.addEventListener("change", async ({ target }) => {
  const source = await textOf(target.files[0]);
  if (source === null) return; // the server says why
  fill(target.form, { source });
  target.value = "";
  drafts.save(target.form);
});

document.querySelectorAll("[data-live]").forEach(keepFresh);
