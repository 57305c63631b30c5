// Keeps what is typed into a form in the tab's own storage, so that Back, a reload or a sign-in loses none of it.
import { fill, valuesOf } from "./fields.js";

const [navigation] = performance.getEntriesByType("navigation");
const keyOf = (form) => `draft ${location.pathname}${location.search} ${form.dataset.draft}`;

function read(key) {
  try {
    return JSON.parse(sessionStorage.getItem(key));
  } catch {
    return null; // the browser forbids storage
  }
}

function write(key, value) {
  try {
    if (value) sessionStorage.setItem(key, JSON.stringify(value));
    else sessionStorage.removeItem(key);
  } catch {
    // Storage is full or forbidden, and the form works without it.
  }
}

export function save(form) {
  write(keyOf(form), { values: valuesOf(form), fragment: location.hash });
}

// Returns whether it has put a draft back. With `fragment`, only one that was typed at that fragment counts.
export function restore(form, fragment) {
  const [draft, served] = [read(keyOf(form)), valuesOf(form)];
  if (!draft || (fragment && fragment !== draft.fragment)) return false;
  if (draft.isAccepted && navigation.type !== "back_forward") return false;
  if (JSON.stringify(draft.values) === JSON.stringify(served)) return false;
  fill(form, draft.values);
  const notice = Object.assign(document.createElement("p"), { className: "notice quiet", role: "status" });
  notice.innerHTML = 'This is what you typed here before. <button type="button" class="small">Discard it</button>';
  notice.querySelector("button").addEventListener("click", () => {
    fill(form, served);
    notice.remove();
    form.dispatchEvent(new Event("input"));
  });
  form.before(notice);
  form.closest("details")?.setAttribute("open", "");
  return true;
}

export function keep(form) {
  form.addEventListener("input", () => save(form));
  form.addEventListener("submit", () => write("sent", keyOf(form)));
}

// An accepted form is answered with a redirect. From then on, only Back brings its draft up again.
const sent = read("sent");
if (sent && navigation.redirectCount && read(sent)) write(sent, { ...read(sent), isAccepted: true });
write("sent", null);
