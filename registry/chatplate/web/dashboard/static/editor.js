// Gives a text box line numbers, and marks the line of an error. Tab still leaves the box.
const editors = new WeakMap();

export function editorOf(box) {
  if (!editors.has(box)) editors.set(box, new Editor(box));
  return editors.get(box);
}

class Editor {
  constructor(box) {
    this.box = box;
    this.lines = Object.assign(document.createElement("div"), { className: "lines", ariaHidden: "true" });
    box.before(this.lines);
    box.addEventListener("input", () => this.draw());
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

  clearFault() {
    this.box.ariaInvalid = null;
    this.lines.querySelector(".faulty")?.classList.remove("faulty");
  }

  // The line is 0 for a fault that has none.
  showFault(line, { jump = false } = {}) {
    this.box.ariaInvalid = "true";
    const row = this.lines.children[line - 1];
    row?.classList.add("faulty");
    if (!jump) return;
    this.box.focus({ preventScroll: true });
    const start = this.box.value.split("\n", Math.max(line - 1, 0)).reduce((sum, text) => sum + text.length + 1, 0);
    this.box.setSelectionRange(start, start);
    (row ?? this.box).scrollIntoView({ block: "center" });
  }
}
