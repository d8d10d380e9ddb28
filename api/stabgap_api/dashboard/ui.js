// Elements are built from text nodes, never from HTML strings, so users' text stays text.
export function el(tag, ...parts) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name || "div");
  if (classes.length) node.classList.add(...classes);
  for (const part of parts.flat(Infinity)) {
    if (part == null || part === false) continue;
    if (part.constructor === Object) Object.assign(node, part);
    else node.append(part);
  }
  return node;
}

export const link = (href, ...parts) => el("a", { href }, ...parts);
export const card = (title, ...parts) =>
  el("section.card.stack", title && el("h2", title), ...parts);
export const status = (name) => el(`span.status.${name}`, name);
export const empty = (title, text, ...more) =>
  el(".empty", el("h2", title), el("p", text), ...more);
export const percent = (value) => (value == null ? "–" : (100 * value).toFixed(1));
export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const isActive = (item) => ["queued", "running", "paused"].includes(item.status);
export const when = (time) =>
  new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const sentence = (text) => text[0].toUpperCase() + text.slice(1);
/** The service's text, with what it has in `backticks` set as code. */
export const withCode = (text) =>
  text.split("`").map((part, n) => (n % 2 ? el("code", part) : part));

const DOTS = new Map(Object.entries({ head: "head", NMC: "nmc", "oracle NMC": "oracle" }));
/** A classifier's name, beside its colour if it has the same one in every figure. */
export const classifier = (name) => el(`span.dot.${DOTS.get(name) ?? "other"}`, name);

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** `figures` says which columns are numbers, set to the right. */
export function table(header, rows, figures = () => false) {
  const cell = (tag) => (value, n) => el(figures(n) ? `${tag}.number` : tag, value);
  const body = rows.map((row) => el("tr", row.map(cell("td"))));
  const head = el("thead", el("tr", header.map(cell("th"))));
  return el("table", { tabIndex: 0 }, head, el("tbody", body)); // so that keys can scroll it
}

export function bar(shares) {
  const parts = Object.entries(shares).map(([name, share]) => {
    const part = el(`span.${name}`);
    part.style.width = `${100 * share}%`;
    return part;
  });
  return el(".bar", parts);
}

export function choice(label, options, onchange) {
  const items = [...(options instanceof Map ? options : Object.entries(options))].map(
    ([value, text]) => el("option", { value }, text),
  );
  return el("select", { ariaLabel: label, onchange }, items);
}

/** A row of buttons, one of them pressed. Like a `choice`, it has a `value`. */
export function tabs(label, options, onchange) {
  const buttons = [...options].map(([value, text]) => {
    const onclick = () => {
      node.value = value;
      onchange();
    };
    return el("button", { value, onclick }, text);
  });
  const node = el(".tabs", { role: "group", ariaLabel: label }, buttons);
  return Object.defineProperty(node, "value", {
    get: () => buttons.find((button) => button.ariaPressed === "true").value,
    set: (value) => buttons.forEach((button) => (button.ariaPressed = button.value === value)),
  });
}

/** A list of things to do, which goes back to its label after each. */
export function menu(label, options, work) {
  const node = choice(label, { "": `${label}…`, ...options }, () => {
    const chosen = node.value;
    node.value = "";
    return perform(label, () => work(chosen));
  });
  node.options[0].hidden = true;
  // On a closed list, these keys would choose an item at once.
  node.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || !/^(Arrow.*|Page.*|Home|End|\w)$/.test(event.key)) return;
    event.preventDefault();
    node.showPicker?.();
  };
  return node;
}

/** Runs `work` when `data` differs from what it last succeeded with. */
export function onChange() {
  let seen;
  return async (data, work) => {
    const key = JSON.stringify(data);
    if (key === seen) return;
    await work();
    seen = key;
  };
}

/** The banner. It has a message for each source of trouble, which only that source takes away. */
export const notices = {
  messages: new Map(),
  set(source, message) {
    if (message === this.messages.get(source)) return;
    if (message) this.messages.set(source, message);
    else this.messages.delete(source);
    const banner = document.getElementById("notice");
    banner.replaceChildren(...[...new Set(this.messages.values())].map((text) => el("p", text)));
    banner.hidden = !this.messages.size;
  },
  clear() {
    for (const source of this.messages.keys()) this.set(source);
  },
};

/** Does what the user asked for, once. A failure stays in the banner until the next action. */
async function perform(label, work) {
  notices.set(perform);
  try {
    await work();
  } catch (error) {
    const message = error.unanswered
      ? `“${label}” got no answer from the service, and may not have happened. Try it again.`
      : `“${label}” failed: ${error.message}`;
    notices.set(perform, message);
  }
}

// An action may put another button under the pointer, as Cancel puts Retry. So after an action,
// the rest of a double-click presses nothing. A click's `detail` is its place in such a series.
let hasActed = false;
addEventListener(
  "click",
  (event) => {
    if (event.detail === 1) hasActed = false;
    if (event.detail < 2 || !hasActed) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);

/** A button that does nothing more while its work runs, and reports a failure. */
export function action(label, work, kind = "") {
  const button = el(`button${kind}`, label);
  button.onclick = async () => {
    if (button.ariaDisabled) return;
    hasActed = button.ariaDisabled = true; // `disabled` would take the focus away
    await perform(label, work);
    button.ariaDisabled = null;
  };
  return button;
}

/** Moves the focus to any element, without scrolling or adding a stop for the Tab key. */
export function focusOn(node) {
  if (node.tabIndex < 0) node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

/** A region that is rebuilt only when its data changes. The focus stays within it. */
export function region(tag, render) {
  const node = el(tag, { hidden: true });
  let shown, postponed;
  node.show = (...data) => {
    clearTimeout(postponed);
    const key = JSON.stringify(data);
    if (key === shown) return;
    // A click is lost if its target is replaced between the press and the release.
    if (node.matches(":active")) return void (postponed = setTimeout(node.show, 50, ...data));
    shown = key;
    const focused = node.contains(document.activeElement) && document.activeElement;
    const parts = [render(...data)].flat(Infinity).filter(Boolean);
    node.replaceChildren(...parts);
    node.hidden = !parts.length;
    if (focused) focusOn(twinOf(focused, node) ?? node);
  };
  return node;
}

/** The control within `parent` that has taken the place of `old`, and does the same. */
function twinOf(old, parent) {
  const purpose = (control) => [
    control.ariaLabel ?? control.textContent,
    control.href,
    control.value,
  ];
  const controls = [...parent.querySelectorAll(old.localName)];
  return controls.find((control) => String(purpose(control)) === String(purpose(old)));
}

/** A place for the answer to a text in `editor`. It is marked while that text is another. */
export function answerTo(editor, tag, noun) {
  const mark = el("p.warning", `The ${noun} has been edited since this answer.`);
  const body = el(".stack");
  const node = el(tag, { role: "status", hidden: true }, mark, body);
  let asked;
  const check = () => body.classList.toggle("stale", !(mark.hidden = editor.value === asked));
  editor.addEventListener("input", check);
  node.show = (text, ...parts) => {
    asked = text;
    body.replaceChildren(...parts);
    node.hidden = false;
    check();
  };
  return node;
}

/** Changes an editor's text as typing would. */
export function type(editor, text) {
  editor.value = text;
  editor.dispatchEvent(new Event("input"));
}
