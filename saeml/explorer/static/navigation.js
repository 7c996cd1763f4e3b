// The page state, which is the URL. Every link and form changes it through `applyChanges`. The page's
// layout is then fetched again, and only the slots whose panel URL has changed are reloaded.

import { getParam, preserveFocus, query, queryAll, showToast } from "./dom.js";
import { applyDrafts, commitControl, findControls, getDraft, setDraft } from "./drafts.js";
import { getPendingEdits } from "./edits.js";
import { abortDetachedSlots, isCurrent, observeSlots, setLatestCommit } from "./slots.js";

export const TOKEN_LINKS = "#heatmap .heatmap-text a";
export const STATE_LINKS = "a[data-params], a[data-table-params], a[data-target]";
const MAX_URL_LENGTH = 60_000; // the server accepts 64 KiB of request headers
const SAVE_VIEW_DELAY_MS = 150;

export const getPosition = (link) => Number(getParam(link, "position"));
const getCurrentParam = (name) =>
  getParam(location, name) ?? (name === "sae" ? query("#sae option")?.value : null) ?? "";

let latestRequestId = 0;
let renderedPath = location.pathname;
let composition = Promise.resolve(); // pending while an input method is composing text

// Returns the URL after an action. `changes` maps parameters to values, and an empty value removes
// one. With `path`, the action opens that page, and only the SAE and the filter are carried over.
function buildUrl(changes, path) {
  const url = new URL(path ?? location.href, location.href);
  url.hash = "";
  const isChanged = ({ name }) => changes.has(name) && changes.get(name) !== getCurrentParam(name);
  const implied = path
    ? ["sae", "where"].map((name) => [name, getParam(location, name)])
    : queryAll("form[data-reset-params]")
        .filter((form) => [...form.elements].some(isChanged))
        .flatMap((form) => form.dataset.resetParams.split(" ").map((name) => [name, ""]));
  for (const [name, value] of [...implied, ...changes]) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  return url;
}

// Returns a link's arguments for `buildUrl`.
export function parseLink(link) {
  const { params, tableParams, target } = link.dataset;
  if (target !== undefined) return [new Map(new URL(target, location.href).searchParams), target.split("?")[0]];
  const prefix = tableParams === undefined ? "" : `${link.closest(".slot[id]").id}.`;
  return [new Map([...new URLSearchParams(params ?? tableParams)].map(([name, value]) => [prefix + name, value]))];
}

// Sets each link's href from the current state, and aria-current on the links that match that state.
export function updateLinks(root) {
  for (const link of queryAll("a[href]:not([download], [href^='#'], [rel])", root)) {
    if (!link.matches(STATE_LINKS)) link.dataset.target = link.getAttribute("href");
  }
  for (const link of queryAll(STATE_LINKS, root)) {
    const [changes, path] = parseLink(link);
    link.href = buildUrl(changes, path);
    if (!("params" in link.dataset)) continue;
    // A tab or a chip is identified by its first parameter, since its other parameters are only resets.
    const keyParams = [...changes].slice(0, link.matches(".tabs a, .chip:not(.id)") ? 1 : undefined);
    link.ariaCurrent = keyParams.every(([name, value]) => getCurrentParam(name) === value) ? "true" : null;
  }
  // Byte-level tokens of one character share one link, so the nearest link is selected.
  const tokens = queryAll(TOKEN_LINKS).filter((link) => getParam(link, "of") === getParam(location, "of"));
  if (getParam(location, "position") && tokens.length) {
    const getDistance = (link) => Math.abs(getPosition(link) - getPosition(location));
    tokens.reduce((nearest, link) => (getDistance(link) < getDistance(nearest) ? link : nearest)).ariaCurrent = "true";
  }
}

// Applies an action. A filter that is typed but not submitted is applied with it, unless the action
// `isAutomatic`: otherwise the figures would not be those of the filter in view.
export function applyChanges(changes, path, { form, replace = false, isAutomatic = false } = {}) {
  if (!isAutomatic && getDraft("where") !== undefined) changes = new Map([["where", getDraft("where")], ...changes]);
  const url = buildUrl(changes, path);
  if (url.href.length > MAX_URL_LENGTH) {
    const [length, limit] = [url.href.length, MAX_URL_LENGTH].map((count) => count.toLocaleString("en"));
    return showToast(`This is too long to run here: ${length} characters once encoded, of at most ${limit}.`);
  }
  const isCommitted = (control) =>
    changes.has(control.name) &&
    !control.form?.matches("[data-edit]") &&
    (control.form === form || control.name === "where" || (!path && !control.form?.hasAttribute("action")));
  const overwrittenDrafts = findControls()
    .filter(isCommitted)
    .flatMap((control) => commitControl(control, changes.get(control.name)));
  saveView({ overwrittenDrafts });
  history[replace || url.href === location.href ? "replaceState" : "pushState"](null, "", url);
  return handleStateChange({ reloadStale: Boolean(form), view: path ? { scrollY: 0 } : undefined });
}

function handleStateChange(options) {
  document.dispatchEvent(new Event("statechange"));
  applyDrafts();
  updateLinks(document);
  return renderPage(options);
}

// `view` is the scroll position and slot heights to restore. By default, the position is kept.
export async function renderPage({ reloadStale = false, view, isTraversal = false } = {}) {
  const requestId = ++latestRequestId;
  query("#app").ariaBusy = "true";
  await getPendingEdits(); // so that the new panels are computed from the edited store
  const html = await fetch(location.href).then((response) => response.text()).catch(() => null);
  await composition;
  if (requestId !== latestRequestId) return;
  if (html === null) return showToast("The explorer does not answer. Has it been stopped?");
  const page = new DOMParser().parseFromString(html, "text/html");
  const app = query("#app", page);
  if (!app) return location.reload();
  const isSamePage = renderedPath === location.pathname;
  view ??= { scrollY: isSamePage ? window.scrollY : 0 };
  renderedPath = location.pathname;
  document.title = page.title;
  setLatestCommit(app.dataset.commit);
  if (!isSamePage && !document.activeElement.matches("#where")) document.activeElement.blur();
  const wasFocused = document.activeElement !== document.body;
  preserveFocus(document, () => {
    if (isSamePage) transferState(app, { reloadStale, isTraversal });
    query("#app").replaceWith(app);
    initializePage(view);
  });
  if (!isSamePage && !wasFocused) query("[autofocus]", app)?.focus({ preventScroll: true });
  abortDetachedSlots();
}

// Moves the slots that are still valid, and the sizes of text areas, into the new layout `app`.
function transferState(app, { reloadStale, isTraversal }) {
  for (const textarea of queryAll("textarea", app)) {
    textarea.style.height = document.getElementById(textarea.id)?.style.height ?? "";
  }
  for (const slot of queryAll(".slot[id]", app)) {
    const oldSlot = document.getElementById(slot.id);
    const hasSameSource = oldSlot?.dataset.source === slot.dataset.source;
    if (!hasSameSource && !isTraversal) history.replaceState(history.state, "", buildUrl(new Map([[`${slot.id}.page`, ""]])));
    if (!oldSlot) continue;
    const mustReload = query(":scope > :is(.error, [data-blocked])", oldSlot) || (reloadStale && "stale" in oldSlot.dataset);
    if (hasSameSource && isCurrent(oldSlot) && !mustReload) {
      slot.replaceWith(oldSlot);
    } else if ((hasSameSource && !mustReload && "loaded" in oldSlot.dataset) || !("onDemand" in slot.dataset)) {
      // The old content stays visible, dimmed, until the new content has loaded.
      delete slot.dataset.onDemand;
      slot.replaceChildren(...queryAll(":scope > :not(.loading)", oldSlot));
    }
  }
}

export function initializePage(view) {
  document.dispatchEvent(new Event("pagerender"));
  applyDrafts();
  updateLinks(document);
  if (view) {
    // Each slot reserves its former height until it has loaded, so that the position exists at once.
    for (const slot of queryAll(".slot[id]:not([data-loaded])")) {
      if (view.slotHeights?.[slot.id]) slot.style.minHeight = `${view.slotHeights[slot.id]}px`;
    }
    window.scrollTo(0, view.scrollY);
  }
  observeSlots(document);
}

// Records the view in the history entry, for Back, Forward and reload.
function saveView(fields = {}) {
  const slotHeights = Object.fromEntries(queryAll(".slot[id]").map((slot) => [slot.id, slot.offsetHeight]));
  const view = query("#app").ariaBusy ? {} : { scrollY: window.scrollY, slotHeights };
  history.replaceState({ scrollY: 0, ...history.state, ...view, ...fields }, "");
}

let saveViewTimer;
addEventListener("scroll", () => {
  clearTimeout(saveViewTimer);
  saveViewTimer = setTimeout(saveView, SAVE_VIEW_DELAY_MS);
});

addEventListener("popstate", ({ state }) => {
  for (const [key, draft] of state?.overwrittenDrafts ?? []) if (getDraft(key) === undefined) setDraft(key, draft);
  if (state) history.replaceState({ ...state, overwrittenDrafts: [] }, "");
  handleStateChange({ view: state ?? undefined, isTraversal: true });
});

document.addEventListener("compositionstart", ({ target }) => {
  composition = new Promise((resolve) => target.addEventListener("compositionend", resolve, { once: true }));
});

history.scrollRestoration = "manual";
