// A region with data-live="SECONDS" is fetched again for as long as its newest form has that attribute.
import { announce, tell } from "./feedback.js";

const TIMEOUT_MS = 10_000;
const outage = document.getElementById("outage");

// A form's token differs with every request.
const contentOf = (region) => region.outerHTML.replaceAll(/name="csrf" value="[^"]*"/g, "");

async function fetchPage(address) {
  try {
    const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.status >= 500 || response.status === 429) return null;
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return { page, movedTo: response.redirected && response.url };
  } catch {
    return null;
  }
}

export async function keepFresh(region) {
  const { address = location.href, subject } = region.dataset;
  let content = contentOf(region);
  while (region.dataset.live) {
    await new Promise((wake) => setTimeout(wake, region.dataset.live * 1000));
    if (document.hidden) continue;
    const answer = await fetchPage(address);
    tell(outage, answer ? "" : "The server does not answer, so this page may be out of date. Trying again…");
    if (!answer) continue;
    const fresh = answer.page.getElementById(region.id);
    if (answer.movedTo || !fresh) return location.replace(answer.movedTo || address.split("#")[0]);
    if (contentOf(fresh) === content) continue;
    content = contentOf(fresh);
    // What a button acts on has changed under the reader, who must say that they have seen it.
    if (fresh.dataset.subject !== subject) {
      fresh.querySelectorAll("[data-if-changed]").forEach((one) => (one.hidden = one.disabled = false));
    }
    replace(region, fresh);
    region = fresh;
    announce(region.querySelector("[data-announce]")?.textContent);
  }
}

// Only the same link or button gets the focus back, never whichever has taken its place.
function replace(region, fresh) {
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  const opened = [...region.querySelectorAll("details[open] > summary")].map((one) => one.textContent);
  for (const summary of fresh.querySelectorAll("summary")) summary.parentNode.open = opened.includes(summary.textContent);
  region.replaceWith(fresh);
  if (focused) [...fresh.querySelectorAll("a, button, summary")].find((one) => one.isEqualNode(focused))?.focus();
}
