// Loads a panel into each slot (a placeholder element with a data-source URL). The server streams
// NDJSON: zero or more progress messages, and then one message with the HTML and the commit that it
// was computed from. A slot is stale if a later commit is known.

import { preserveFocus, query, queryAll } from "./dom.js";

const abortControllers = new Map(); // by slot, while it is loading
const loadPromises = new WeakMap(); // by slot; each resolves to whether the load succeeded
let latestCommit = 0;

// Lazy loading: a panel is computed only when its slot is visible and near the viewport.
const observer = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && loadSlotOnce(entry.target)),
  { rootMargin: "200px" },
);

export function observeSlots(root) {
  for (const slot of queryAll(".slot:not([data-on-demand])", root)) observer.observe(slot);
  markStaleSlots();
}

export function setLatestCommit(commit) {
  latestCommit = Math.max(latestCommit, commit);
  markStaleSlots();
}

// Call after this page's own edit, which changes only the panels that read labels or sets.
export function advanceSlots(commit) {
  for (const element of queryAll(`[data-commit="${commit - 1}"]`)) {
    if (!/labels|sets/i.test(element.dataset.source ?? "")) element.dataset.commit = commit;
  }
  setLatestCommit(commit);
}

export const isPageStale = () => query("#app").dataset.commit < latestCommit || Boolean(query("[data-stale]"));

function markStaleSlots() {
  for (const slot of queryAll(".slot[id]")) slot.toggleAttribute("data-stale", slot.dataset.commit < latestCommit);
  query("#update-button").hidden = !isPageStale();
}

// Returns the slot's source, with its table's state, which the page's URL has as ID.sort and ID.page.
// A slot in a table's footer requests another output of the enclosing slot's panel.
function getPanelUrl(slot) {
  const { source, tableOutput, extraParams = "" } = slot.dataset;
  if (tableOutput) return `${slot.parentNode.closest(".slot").dataset.requestedUrl}&table_output=${tableOutput}`;
  const [path, search] = source.split("?");
  const params = new URLSearchParams(`${search ?? ""}&${extraParams}`);
  for (const name of ["sort", "page"]) {
    const value = new URLSearchParams(location.search).get(`${slot.id}.${name}`);
    if (value) params.set(`table_${name}`, value);
  }
  return `${path}?${params}`;
}

// Returns whether the slot's latest request, if any, is for the current state.
export const isCurrent = (slot) => (slot.dataset.requestedUrl ?? getPanelUrl(slot)) === getPanelUrl(slot);

// Empties a slot whose source is obsolete, until the next layout replaces it.
export function clearSlot(slot) {
  abortControllers.get(slot)?.abort("cleared");
  observer.unobserve(slot);
  slot.replaceChildren();
  slot.dataset.source = "";
}

export function abortDetachedSlots() {
  for (const [slot, controller] of abortControllers) if (!slot.isConnected) controller.abort();
}

function loadSlotOnce(slot) {
  observer.unobserve(slot);
  return loadPromises.get(slot) ?? loadSlot(slot);
}

// `extraParams` are sent with this and every later request of the slot.
export function loadSlot(slot, extraParams) {
  if (slot.dataset.source === "") return;
  if (extraParams) slot.dataset.extraParams = new URLSearchParams(extraParams);
  slot.dataset.requestedUrl = getPanelUrl(slot);
  loadPromises.set(slot, fetchAndRender(slot));
  return loadPromises.get(slot);
}

async function fetchAndRender(slot) {
  abortControllers.get(slot)?.abort("superseded");
  const controller = new AbortController();
  abortControllers.set(slot, controller);
  const indicator = showLoadingIndicator(slot, controller);
  try {
    const aborted = new Promise((resolve) => (controller.signal.onabort = resolve));
    const { html, commit } = (await Promise.race([waitForDependency(slot), aborted]))
      ? await fetchPanel(slot.dataset.requestedUrl, controller.signal, indicator.setProgress)
      : { html: '<p class="empty-message" data-blocked>This waits for another panel.</p>' };
    if (controller.signal.aborted) throw controller.signal.reason;
    preserveFocus(slot, () => {
      slot.innerHTML = html;
      slot.dispatchEvent(new Event("slotcontent", { bubbles: true })); // a link is focusable once it has an href
    });
    slot.dataset.commit = commit ?? latestCommit;
    setLatestCommit(slot.dataset.commit);
  } catch {
    if (controller.signal.reason === "cleared") return false;
    if (controller.signal.reason === "superseded") return loadPromises.get(slot);
    slot.innerHTML = controller.signal.aborted
      ? '<div class="error neutral"><p>Cancelled.</p><button data-retry>Run again</button></div>'
      : '<div class="error" role="alert"><p>The explorer does not answer. Has it been stopped?</p>' +
        "<button data-retry>Try again</button></div>";
  } finally {
    indicator.remove();
  }
  abortControllers.delete(slot);
  slot.removeAttribute("aria-busy");
  slot.dataset.loaded = "";
  slot.style.minHeight = "";
  slot.dispatchEvent(new Event("slotload", { bubbles: true }));
  observeSlots(slot);
  return !query(":scope > .error", slot);
}

// Resolves to whether the data-depends-on slot has loaded. Retries if a navigation replaces it.
async function waitForDependency(slot) {
  const dependency = slot.dataset.dependsOn && document.getElementById(slot.dataset.dependsOn);
  return !dependency || (await loadSlotOnce(dependency)) || (!dependency.isConnected && waitForDependency(slot));
}

async function fetchPanel(url, signal, onProgress) {
  const response = await fetch(url, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  let result;
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (buffer + chunk.value).split("\n");
    buffer = lines.pop();
    for (const message of lines.map((line) => JSON.parse(line))) {
      if ("html" in message) result = message;
      else onProgress(message.progress);
    }
  }
  if (!result) throw new Error("The response ended without an html message.");
  return result;
}

function showLoadingIndicator(slot, controller) {
  const indicator = document.createElement("div");
  indicator.className = "loading";
  indicator.innerHTML = '<progress max="100" aria-label="Working"></progress><span>Working</span><button>Cancel</button>';
  const [progressBar, label, cancelButton] = indicator.children;
  cancelButton.onclick = () => controller.abort();
  let seconds = 0;
  const timer = setInterval(() => (label.textContent = `Working for ${++seconds} s`), 1000);
  slot.setAttribute("aria-busy", "true");
  slot.append(indicator);
  return {
    setProgress: (percent) => (progressBar.value = percent),
    remove: () => (clearInterval(timer), indicator.remove()),
  };
}
