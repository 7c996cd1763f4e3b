// DOM helpers, and the toast.

export const query = (selector, root = document) => root.querySelector(selector);
export const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
export const getParam = (link, name) => new URLSearchParams(link.search).get(name);

// Calls `replace`, and moves the focus and the caret to the focused element's replacement.
export function preserveFocus(root, replace) {
  const focused = document.activeElement;
  const { id, dataset, selectionStart, selectionEnd, selectionDirection, scrollTop, scrollLeft } = focused;
  const hadFocus = root.contains(focused) && focused !== document.body;
  replace();
  if (!hadFocus) return;
  const getKey = ({ focusKey, params }) => focusKey ?? params;
  const hasSameKey = (element) => getKey(element.dataset) === getKey(dataset);
  const findByKey = () => queryAll("[data-focus-key], [data-params]", root).find(hasSameKey);
  const replacement = focused.isConnected ? focused : id ? document.getElementById(id) : findByKey();
  replacement?.focus({ preventScroll: true });
  if (!replacement || typeof selectionStart !== "number") return;
  replacement.setSelectionRange?.(selectionStart, selectionEnd, selectionDirection);
  Object.assign(replacement, { scrollTop, scrollLeft });
}

let toastTimer;
export function showToast(message) {
  Object.assign(query("#toast"), { textContent: message, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (query("#toast").hidden = true), 1500 + 60 * message.length); // reading time in ms
}
