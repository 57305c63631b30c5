// Gives a text box line numbers, and marks lines. Tab still leaves the box.
import { tell } from "./feedback.js";

const editors = new WeakMap();

export function editorOf(box) {
  if (!editors.has(box)) editors.set(box, new Editor(box));
  return editors.get(box);
}

class Editor {
  constructor(box) {
    this.box = box;
    this.notice = document.getElementById(`${box.id}-notice`);
    this.lines = Object.assign(document.createElement("div"), { className: "lines", ariaHidden: "true" });
    box.before(this.lines);
    box.addEventListener("input", () => this.draw());
    box.addEventListener("mousemove", ({ clientX, clientY }) => {
      box.title = document.elementsFromPoint(clientX, clientY).find((one) => one.parentNode === this.lines)?.title ?? "";
    });
    this.draw();
  }

  draw() {
    const texts = this.box.value.split("\n");
    const rows = [...this.lines.children];
    rows.slice(texts.length).forEach((row) => row.remove());
    texts.forEach((text, index) => {
      const row = rows[index] ?? this.lines.appendChild(document.createElement("div"));
      const span = row.firstChild ?? row.appendChild(document.createElement("span"));
      if (span.textContent !== text) span.textContent = text;
    });
  }

  clearMarks() {
    this.box.ariaInvalid = null;
    tell(this.notice, "");
    for (const row of this.lines.querySelectorAll("[title]")) ["class", "title"].forEach((name) => row.removeAttribute(name));
  }

  // The style is `faulty`, or a finding's severity. The line is 0 for a fault that has none.
  mark(line, style, message) {
    if (style === "faulty") this.box.ariaInvalid = "true";
    const row = this.lines.children[line - 1];
    if (!row) return;
    row.classList.add(style);
    row.title = `${row.title}\n${message}`.trim();
  }

  // The line goes right under the notice, so that both show above a phone's keyboard.
  jumpTo(line) {
    const start = this.box.value.split("\n", Math.max(line - 1, 0)).reduce((sum, text) => sum + text.length + 1, 0);
    this.box.setSelectionRange(start, start);
    this.box.focus({ preventScroll: true });
    const [frame, row] = [this.box.parentNode, this.lines.children[line - 1]];
    if (row) frame.scrollTop = row.offsetTop - this.lines.offsetTop - 2 * parseFloat(getComputedStyle(row).lineHeight);
    (row ?? frame).scrollIntoView({ block: "nearest" });
    frame.parentNode.scrollIntoView({ block: "nearest" });
  }
}
