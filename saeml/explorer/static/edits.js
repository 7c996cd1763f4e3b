// The feature page's editor. It is bound to the feature in the URL as soon as that changes, together
// with the heading, and each edit names its feature. So no response can redirect an edit.

import { getParam, query, queryAll, showToast } from "./dom.js";
import { applyDrafts, commitControl, getDraft, setDraft } from "./drafts.js";
import { advanceSlots, clearSlot, loadSlot } from "./slots.js";

let queue = Promise.resolve(); // edits are sent one at a time, in order
let pendingCount = 0;

export const getPendingEdits = () => queue;
const getLabelKey = ({ sae, feature }) => `label/${feature}/${sae}`;

function getBoundFeature() {
  const { sae, feature } = query("#editor").dataset;
  return { sae, feature: Number(feature) };
}

// Posts `body` and shows the reply. Calls `onSuccess` before the editor is reloaded.
function postEdit(body, { url = "edit", onSuccess } = {}) {
  const send = async () => {
    const reply = await fetch(url, { method: "POST", body: JSON.stringify(body) })
      .then((response) => response.json())
      .catch(() => ({ error: "The explorer does not answer, so this is not saved." }));
    if (!reply.error) onSuccess?.();
    if (reply.commit) advanceSlots(reply.commit);
    showToast(reply.error ?? reply.message);
    if (--pendingCount) return;
    const shown = JSON.stringify(queryAll("[data-set]").map((chip) => chip.dataset.set));
    if (query("#label-editor")) loadSlot(query("#label-editor"), { shown });
    document.body.ariaBusy = null;
  };
  pendingCount++;
  document.body.ariaBusy = "true";
  queue = queue.then(send);
}

// The draft is kept until the store has it.
function saveLabel(feature) {
  const key = getLabelKey(feature);
  const label = getDraft(key);
  if (label === undefined) return;
  const onSuccess = () => {
    if (getDraft(key) !== label) return;
    setDraft(key, undefined);
    if (query("#label")?.dataset.draftKey === key) commitControl(query("#label"), label);
    applyDrafts();
  };
  postEdit({ ...feature, label }, { onSuccess });
}

function showSetLink(form, { sae, name }) {
  const link = query(".saved-set", form);
  link.dataset.target = `set?${new URLSearchParams({ sae, only: name.trim() })}`;
  link.hidden = false;
  form.dispatchEvent(new Event("slotcontent", { bubbles: true }));
}

export function submitEdit(form) {
  if (form.matches(".label-form")) return saveLabel(getBoundFeature());
  const fields = Object.fromEntries(new FormData(form));
  if (form.dataset.edit) return postEdit(fields, { url: form.dataset.edit, onSuccess: () => showSetLink(form, fields) });
  const onSuccess = () => {
    if (query("#new-set")?.value === fields.add_to_set) commitControl(query("#new-set"), "");
  };
  postEdit({ ...getBoundFeature(), ...fields }, { onSuccess });
}

export function toggleMembership(chip) {
  const isMember = chip.ariaPressed === "true";
  chip.ariaPressed = String(!isMember);
  postEdit({ ...getBoundFeature(), [isMember ? "remove_from_set" : "add_to_set"]: chip.dataset.set });
}

export const removeLabel = (source) => postEdit({ ...getBoundFeature(), label: "", source });

// Shows the bound feature's draft, or else its stored label once that has loaded.
function updateLabelInput() {
  const input = query("#editor #label");
  if (!input) return;
  input.dataset.draftKey = getLabelKey(getBoundFeature());
  input.defaultValue = query("[data-stored-label]")?.dataset.storedLabel ?? "";
  if (getDraft(input.dataset.draftKey) === undefined && input.value !== input.defaultValue) {
    input.value = input.defaultValue;
    if (input === document.activeElement) input.select(); // as after the shortcut
  }
  applyDrafts();
}

function bindEditor() {
  const editor = query("#editor");
  if (!editor) return;
  const previous = getBoundFeature();
  const isFeaturePage = location.pathname.endsWith("/feature");
  const sae = getParam(location, "sae") ?? query("#sae option").value;
  const feature = Number(getParam(location, "feature"));
  editor.inert = !isFeaturePage;
  if (isFeaturePage && sae === previous.sae && feature === previous.feature) return;
  if (getDraft(getLabelKey(previous))?.trim()) saveLabel(previous);
  if (!isFeaturePage) return;
  Object.assign(editor.dataset, { sae, feature });
  query("#heading-feature").textContent = feature;
  query("#heading-sae").textContent = sae;
  queryAll(".stepper a").forEach((link, index) => {
    const neighbour = Math.min(Math.max(feature + (index ? 1 : -1), 0), editor.dataset.width - 1);
    link.dataset.params = `feature=${neighbour}`;
  });
  clearSlot(query("#label-editor"));
  updateLabelInput();
}

document.addEventListener("statechange", bindEditor);
document.addEventListener("pagerender", updateLabelInput);
document.addEventListener("slotload", ({ target }) => target.id === "label-editor" && updateLabelInput());
