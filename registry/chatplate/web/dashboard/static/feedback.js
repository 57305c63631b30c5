// Telling people, and their screen readers, what just happened.
const CONFIRMATION_MS = 1500;

export function announce(text) {
  const region = document.getElementById("announcements");
  if (text && region.textContent !== text) region.textContent = text;
}

export function tell(notice, text) {
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = !text;
}

export async function copy(button, text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A page that is served over plain HTTP has no clipboard.
    const box = Object.assign(document.createElement("textarea"), { value: text, className: "unshown" });
    button.after(box);
    box.select();
    const copied = document.execCommand("copy");
    box.remove();
    button.focus();
    if (!copied) return confirmOn(button, "Could not copy");
  }
  confirmOn(button, "Copied");
}

function confirmOn(button, word) {
  const label = button.firstChild;
  button.dataset.label ??= label.data;
  label.data = word;
  announce(word);
  setTimeout(() => (label.data = button.dataset.label), CONFIRMATION_MS);
}
