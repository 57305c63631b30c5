// A part of the playground that the server renders again as the form changes.
import { announce, tell } from "./feedback.js";

const RETRY_MS = 3000;
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
const pageOf = (html) => new DOMParser().parseFromString(html, "text/html");

// Returns { response, body }, or else { cause, retryMs } with no retryMs when asking again would not help.
export async function ask(address, options) {
  try {
    const response = await fetch(address, options);
    if (response.ok) return { response, body: await response.blob() };
    const page = pageOf(await response.text());
    const cause = page.querySelector("#refusal")?.textContent ?? page.querySelector(".lead")?.textContent;
    const mayPass = response.status === 429 || response.status > 500;
    const waitMs = Number(response.headers.get("Retry-After")) * 1000 || RETRY_MS;
    return { status: response.status, cause: cause ?? `The server answered ${response.status}.`, retryMs: mayPass && waitMs };
  } catch {
    return { cause: "The server does not answer.", retryMs: RETRY_MS };
  }
}

// A sign-in that starts or ends in another tab outdates the form's token, so a refusal fetches a new one.
export async function send(form, address, extra = {}) {
  const post = () => {
    const body = new FormData(form);
    Object.entries(extra).forEach(([name, value]) => body.set(name, value));
    return ask(address, { method: "POST", body });
  };
  const answer = await post();
  const fresh = answer.status === 403 && (await ask(form.dataset.signIn)).body;
  if (!fresh) return answer;
  form.elements.csrf.value = pageOf(await fresh.text()).querySelector("[name=csrf]").value;
  return post();
}

// One request is out at a time, and its answer shows only if nothing was typed meanwhile.
export class Panel {
  constructor(form, id, options) {
    Object.assign(this, options, { form, edits: 0, isBusy: false });
    this.region = document.getElementById(id);
    this.trouble = document.getElementById(`${id}-trouble`);
  }

  async refresh() {
    this.edits += 1;
    this.region.ariaBusy = "true";
    if (this.isBusy) return;
    this.isBusy = true;
    for (let shown = 0; shown !== this.edits; ) {
      const before = this.edits;
      await sleep(this.typingMs);
      const sent = this.edits;
      if (this.waitsForPause && sent !== before) continue;
      const pause = sleep(Number(this.form.dataset.pause)); // keeps within the server's rate limit
      const answer = await send(this.form, this.region.dataset.address);
      const html = await answer.body?.text();
      if (answer.retryMs) {
        this.warn(`${answer.cause} Trying again…`);
        await sleep(answer.retryMs);
      } else if (sent === this.edits) {
        this.show(html, answer.cause);
        shown = sent;
      }
      await pause;
    }
    this.isBusy = false;
  }

  warn(cause) {
    tell(this.trouble, cause ? `${this.outdated} ${cause}` : "");
    this.region.classList.toggle("stale", Boolean(cause));
  }

  show(html, cause) {
    this.warn(cause);
    if (html !== undefined) this.region.innerHTML = html; // the server has escaped all of its text
    this.region.ariaBusy = null;
    announce(this.region.querySelector("[data-announce]")?.textContent);
    this.onShown();
  }
}
