// One of a report's tables, which can be sorted by any column.
import { classifier, el, table } from "./ui.js";

const byText = new Intl.Collator("en", { numeric: true }).compare;

/** The view's `sort` has an item for each sorted table, such as `down 3 final`. */
export function results({ name, header, spans = [], rows, labels, best, ahead }, view) {
  const bold = new Set((best ?? ahead ?? []).map(String));
  const cell = (r) => (text, n) => {
    if (header[n] === "classifier" && text) return classifier(text);
    if (n < labels) return text;
    const [, mean, spread] = text.match(/^(\S*)(.*)$/);
    const shown = bold.has(`${r},${n}`) ? el("b", mean) : mean;
    return [shown, el("span.soft", spread)];
  };
  const isThisTable = (item) => item.split(" ").slice(2).join(" ") === name;
  const node = el(".scroll");

  function draw() {
    const [way, at] = view.all("sort").find(isThisTable)?.split(" ") ?? [];
    const column = /^\d+$/.test(at) && at < header.length ? Number(at) : null;
    const heading = (title, n) => {
      const onclick = () => {
        const order = n < labels ? ["up", "down"] : ["down", "up"];
        const next = order[n === column ? order.indexOf(way) + 1 : 0];
        const others = view.all("sort").filter((item) => !isThisTable(item));
        view.set({ sort: [...others, next && `${next} ${n} ${name}`] });
        draw();
        node.querySelectorAll("th button")[n].focus();
      };
      return el("button", { onclick, title: "Sort by this column" }, title);
    };
    const shown = column == null ? [...rows.entries()] : sorted(rows, labels, column, way);
    const cells = shown.map(([r, row]) => row.map(cell(r)));
    const made = table(header.map(heading), cells, (n) => n >= labels);
    if (column != null)
      made.tHead.rows[0].cells[column].ariaSort = way === "up" ? "ascending" : "descending";
    // A variant's later classifiers have no label, and stay with it.
    shown.forEach(([, row], n) => made.tBodies[0].rows[n].classList.toggle("continued", !row[0]));
    const above = spans.map(({ title, columns }) => el("th", { colSpan: columns }, title));
    if (above.length) made.tHead.prepend(el("tr.spans", above));
    node.replaceChildren(made);
  }
  draw();
  return node;
}

/** Pairs of a row's first place and its cells, with all labels spelled out. Blanks go last. */
function sorted(rows, labels, column, way) {
  let above = [];
  const spelled = (text, n) => text || (n < labels && above[n]) || "";
  const whole = rows.map((row) => (above = row.map(spelled)));
  const key = (row) => (column < labels ? row[column] : parseFloat(row[column].replace("<", "")));
  const order = ([, a], [, b]) => (column < labels ? byText(key(a), key(b)) : key(a) - key(b));
  const blank = ([, row]) => Number.isNaN(key(row));
  const entries = [...whole.entries()];
  const filled = entries.filter((entry) => !blank(entry));
  filled.sort(way === "up" ? order : (a, b) => order(b, a));
  return [...filled, ...entries.filter(blank)];
}
