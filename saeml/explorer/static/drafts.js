// Drafts: input that has been typed but not submitted. A draft outlives its control, so no action,
// page change or reload discards it.

import { query, queryAll } from "./dom.js";

const STORAGE_KEY = `drafts:${new URL(".", location.href).pathname}`; // the path identifies the server
const drafts = new Map(JSON.parse(sessionStorage.getItem(STORAGE_KEY)));
const CONTROLS = "#app :is(input:not([type=hidden], [type=checkbox], [type=radio]), textarea, select)[name]";

const getDraftKey = (control) => control.dataset.draftKey ?? `${query("#app").dataset.page}/${control.name}`;
const getDefaultValue = (control) =>
  control.defaultValue ?? (query("option[selected]", control) ?? control.options[0])?.value;

export const getDraft = (key) => drafts.get(key);

// An undefined value deletes the draft.
export function setDraft(key, value) {
  if (value === undefined) drafts.delete(key);
  else drafts.set(key, value);
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...drafts]));
}

// Writes each draft into its control, and marks the forms that have one.
export function applyDrafts() {
  const controls = queryAll(CONTROLS);
  for (const control of controls) {
    const draft = drafts.get(getDraftKey(control));
    if (draft === getDefaultValue(control)) setDraft(getDraftKey(control), undefined);
    if (draft !== undefined && control.value !== draft) control.value = draft;
  }
  for (const form of document.forms) {
    form.classList.toggle("is-dirty", controls.some((control) => control.form === form && drafts.has(getDraftKey(control))));
  }
}

// Sets a control's submitted value. Returns the draft that it overwrites, as a list of map entries.
export function commitControl(control, value) {
  const key = getDraftKey(control);
  const draft = drafts.get(key);
  setDraft(key, undefined);
  if (control.options) for (const option of control.options) option.defaultSelected = option.value === value;
  else control.defaultValue = value;
  if (control.value !== value && (value || !control.options)) control.value = value;
  return draft === undefined || draft === value ? [] : [[key, draft]];
}

export const findControls = (root = document) => queryAll(CONTROLS, root);

document.addEventListener("input", ({ target }) => {
  if (!target.matches(CONTROLS)) return;
  setDraft(getDraftKey(target), target.value);
  applyDrafts();
});
