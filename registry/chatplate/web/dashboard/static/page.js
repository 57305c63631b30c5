// What every page has: copy buttons, editors, and regions that keep themselves up to date.
import { announce, copy } from "./feedback.js";
import { editorOf } from "./editor.js";

document.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-copy]");
  if (button) copy(button, JSON.parse(button.dataset.copy));
});

for (const frame of document.querySelectorAll(".editor")) {
  const editor = editorOf(frame.querySelector("textarea"));
  if (frame.dataset.errorLine) editor.showFault(Number(frame.dataset.errorLine), { jump: true });
}

// A region with data-live="SECONDS" is fetched again for as long as its newest form has that attribute.
async function keepFresh(region) {
  let html = region.outerHTML;
  while (region.dataset.live) {
    await new Promise((wake) => setTimeout(wake, region.dataset.live * 1000));
    if (document.hidden) continue;
    const response = await fetch(location.href).catch(() => null);
    if (!response || response.status >= 500) continue;
    if (response.redirected) return location.replace(response.url);
    const text = await response.text().catch(() => null);
    if (text === null) continue;
    const fresh = new DOMParser().parseFromString(text, "text/html").getElementById(region.id);
    if (!fresh) return location.reload();
    if (fresh.outerHTML === html) continue;
    html = fresh.outerHTML;
    replaceKeepingFocus(region, fresh);
    region = fresh;
    announce(region.querySelector("[data-announce]")?.textContent);
  }
}

// Only the same link or button gets the focus back, never whichever has taken its place.
function replaceKeepingFocus(region, fresh) {
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  region.replaceWith(fresh);
  if (focused) [...fresh.querySelectorAll("a, button, summary")].find((one) => one.isEqualNode(focused))?.focus();
}

document.querySelectorAll("[data-live]").forEach(keepFresh);
