// The entry point: routes events to navigation and edits, and polls the store's commit.

import { getParam, query, queryAll, showToast } from "./dom.js";
import { applyDrafts, commitControl } from "./drafts.js";
import { removeLabel, submitEdit, toggleMembership } from "./edits.js";
import {
  STATE_LINKS, TOKEN_LINKS, applyChanges, getPosition, initializePage, parseLink, renderPage, updateLinks,
} from "./navigation.js";
import { isPageStale, loadSlot, setLatestCommit } from "./slots.js";

const POLL_INTERVAL_MS = 3000;

document.addEventListener("submit", (event) => {
  const form = event.target;
  event.preventDefault();
  if ("edit" in form.dataset) submitEdit(form);
  else applyChanges(new Map(new FormData(form, event.submitter)), form.getAttribute("action"), { form });
});

document.addEventListener("change", ({ target }) => {
  if (target.matches("select") && target.form.checkValidity()) target.form.requestSubmit();
});

async function followLink(link) {
  const pagedSlotId = link.closest(".table-footer") && link.closest(".slot[id]").id;
  await applyChanges(...parseLink(link));
  if ("scrollTop" in link.dataset) window.scrollTo(0, 0);
  const card = pagedSlotId && document.getElementById(pagedSlotId)?.closest(".card");
  if (card?.getBoundingClientRect().top < 0) card.scrollIntoView();
}

document.addEventListener("click", async (event) => {
  const target = event.target.closest("a, button");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const { dataset } = target;
  if (target.matches(STATE_LINKS)) {
    event.preventDefault();
    followLink(target);
  } else if ("set" in dataset) {
    toggleMembership(target);
  } else if ("removeLabel" in dataset) {
    removeLabel(dataset.removeLabel);
  } else if ("retry" in dataset) {
    loadSlot(target.closest(".slot"));
    queryAll("[data-blocked]").forEach((message) => loadSlot(message.parentNode));
  } else if ("toggle" in dataset) {
    target.ariaExpanded = target.nextElementSibling.hidden;
    target.nextElementSibling.toggleAttribute("hidden");
  } else if ("copy" in dataset) {
    await navigator.clipboard.writeText(target.previousElementSibling.textContent);
    showToast("Copied");
  } else if (target.id === "update-button") {
    renderPage({ reloadStale: true });
  }
});

// Hides each number that the edge of a scrolling table cuts: 6.743e-49 must not read as 6.743e-4.
function hideClippedNumbers(scroller) {
  const { left, right } = scroller.getBoundingClientRect();
  const cells = queryAll("td.number", scroller).map((cell) => [cell, cell.getBoundingClientRect()]);
  for (const [cell, box] of cells) cell.classList.toggle("is-clipped", box.left < left - 1 || box.right > right + 1);
}

const scrollerObserver = new ResizeObserver((entries) =>
  entries.forEach(({ target }) => (target.isConnected ? hideClippedNumbers(target) : scrollerObserver.unobserve(target))),
);
document.addEventListener("scroll", ({ target }) => target.matches?.(".scroll-x") && hideClippedNumbers(target), true);

document.addEventListener("slotcontent", ({ target: slot }) => {
  updateLinks(slot);
  applyDrafts(); // a panel may contain a form
  queryAll(".scroll-x", slot).forEach((scroller) => scrollerObserver.observe(scroller));
});

document.addEventListener("slotload", ({ target: slot }) => {
  query(":scope > [data-auto-click]", slot)?.click();
  const link = query("[data-default-param]", slot);
  if (link && !query("#app").ariaBusy && !getParam(location, link.dataset.defaultParam)) {
    applyChanges(parseLink(link)[0], null, { replace: true, isAutomatic: true });
  }
});

function selectAdjacentToken(key) {
  const selected = query(`${TOKEN_LINKS}[aria-current]`);
  if (!selected) return applyChanges(parseLink(query(TOKEN_LINKS))[0], null, { replace: true });
  const line = selected.closest(".heatmap-text");
  const step = (key === "ArrowRight") === (line.dir === "ltr") ? 1 : -1;
  const position = getPosition(location) + step;
  const tokens = queryAll("a", line);
  if (position < getPosition(tokens[0]) || position > getPosition(tokens.at(-1))) return;
  applyChanges(new Map([["position", String(position)]]), null, { replace: true });
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Enter" && (event.ctrlKey || event.metaKey) && target.matches("textarea")) {
    target.form.requestSubmit();
  } else if (target.matches("input, textarea, select")) {
    if (key !== "Escape" || event.isComposing) return;
    if (target.form.matches("[data-edit]")) commitControl(target, target.defaultValue), applyDrafts();
    target.blur();
  } else if (event.metaKey || event.ctrlKey !== event.altKey) {
    // A browser shortcut. Ctrl+Alt is exempt: it is AltGr, which some layouts need for brackets.
  } else if (["ArrowLeft", "ArrowRight"].includes(key) && query(TOKEN_LINKS)) {
    event.preventDefault();
    selectAdjacentToken(key);
  } else {
    const control = queryAll("[data-shortcut]").find((element) => element.dataset.shortcut === key);
    if (!control) return;
    event.preventDefault();
    if (control.matches("input")) control.focus(), control.select();
    else control.click();
  }
});

// Tracks other writers. Only live slots reload by themselves, to avoid layout shifts.
async function updateStatus() {
  const { commit, size_summary: sizeSummary } = await fetch("status").then((response) => response.json());
  if (commit === undefined) return;
  setLatestCommit(commit);
  if (query("#app").dataset.page === "empty" && isPageStale()) return renderPage();
  if (query("#size-summary")) query("#size-summary").textContent = sizeSummary;
  queryAll(".slot[data-live][data-stale]:not([aria-busy])").forEach((slot) => loadSlot(slot));
}

async function pollStatus() {
  if (!document.hidden) await updateStatus().catch(() => {}); // panels report an unreachable server
  setTimeout(pollStatus, POLL_INTERVAL_MS);
}

addEventListener("focus", () => updateStatus().catch(() => {}));
initializePage(history.state);
setTimeout(pollStatus, POLL_INTERVAL_MS);
