// What the reader has chosen on a page. It lives in the address, after the page's own path, so that
// a link, a reload and Back all keep it. Controls and queries read it from there.
import { choice, el, region } from "./ui.js";

export function address() {
  const [, path, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  return { path: path || "/", query: new URLSearchParams(query) };
}

export class View {
  #address = address();
  #listeners = [];

  get = (key) => this.#address.query.get(key) ?? "";
  all = (key) => this.#address.query.getAll(key);
  onChange = (work) => this.#listeners.push(work);

  /** An empty value removes its key. With `replace`, as while typing, Back gains no step. */
  set(changes, { replace = false } = {}) {
    const { path, query } = this.#address;
    for (const [key, values] of Object.entries(changes)) {
      query.delete(key);
      for (const value of [values].flat()) if (value) query.append(key, value);
    }
    const place = `#${path}${query.size ? `?${query}` : ""}`;
    if (place !== location.hash) history[replace ? "replaceState" : "pushState"](history.state, "", place);
    return Promise.all(this.#listeners.map((work) => work(changes)));
  }

  toggle(key, value, options) {
    const chosen = new Set(this.all(key));
    chosen.delete(value) || chosen.add(value);
    return this.set({ [key]: [...chosen] }, options);
  }

  /** A list to choose one from. `also` are other keys' values to set with it. */
  choice(key, label, options, also = {}) {
    const node = choice(label, options, () => this.set({ ...also, [key]: node.value }));
    if (this.get(key)) node.value = this.get(key);
    return node;
  }

  input(key, properties, also = {}) {
    const node = el("input", { ...properties, value: this.get(key) });
    node.onchange = () => this.set({ ...also, [key]: node.value });
    return node;
  }

  /**
   * A region with a list to tick several from. With none ticked, all are meant. It shows names, or
   * pairs of a value and its label.
   */
  several(key, plural, also = {}) {
    const summary = el("summary");
    const retitle = () => {
      const n = this.all(key).length;
      summary.textContent = n ? `${n} of the ${plural}` : `All ${plural}`;
    };
    this.onChange(retitle);
    return region("span", (names) => {
      retitle();
      const item = (name) => {
        const [value, label = value] = [name].flat();
        const onchange = () => {
          const ticked = [...node.querySelectorAll(":checked")].map((box) => box.value);
          this.set({ ...also, [key]: ticked });
        };
        const checked = this.all(key).includes(value);
        return el("label", el("input", { type: "checkbox", value, checked, onchange }), label);
      };
      const node = el("details.several", summary, el(".card", names.map(item)));
      node.onkeydown = (event) => {
        if (event.key !== "Escape") return;
        node.open = false;
        summary.focus();
      };
      return names.length > 1 && node;
    });
  }
}

addEventListener("click", ({ target }) => {
  for (const list of document.querySelectorAll(".several[open]")) list.open = list.contains(target);
});
