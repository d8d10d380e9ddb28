// The controls of a figure's options. Each is a key of the view, named as the service names it.
import { el, region } from "./ui.js";

const VIEWS = { "": "What would bring it back", cause: "Which change did it" };
const WIDTHS = { "": "Usual", column: "A column", page: "A page" };
const TITLES = { "": "Shown", false: "Left to the caption" };
const LEGENDS = { "": "Below", top: "Above", right: "To the right", none: "None" };
// These mean something else, or nothing, in another kind of figure.
const OF_ONE_KIND = [
  ...["task", "task_aware", "key", "classifier", "cadence", "view"],
  ...["x_label", "y_label", "y_low", "y_high"],
];
const OF_ALL_KINDS = ["width", "title", "legend"];
const LABEL = "label:";

/** `pickers` choose what a figure shows, and `forPaper` how it looks. The caller places both. */
export function figureOptions(view) {
  const classifiers = view.several("classifier", "classifiers");
  const others = region("span.row", (offered) => offered && pickers(view, offered));
  const fields = region(".row", (kind, names) => kind && paperFields(view, kind, names));
  const summary = el("summary.soft", "For a paper: width, labels, legend and range");
  const forPaper = el("details", { hidden: true, open: OF_ALL_KINDS.some(view.get) }, summary, fields);
  return {
    pickers: [others, classifiers],
    forPaper,
    cleared: Object.fromEntries(OF_ONE_KIND.map((key) => [key, ""])),
    has: (key) => [...OF_ONE_KIND, ...OF_ALL_KINDS].includes(key) || key.startsWith(LABEL),
    labels: (names) =>
      names.filter((name) => view.get(LABEL + name)).map((name) => `${name}=${view.get(LABEL + name)}`),

    query() {
      const chosen = [...OF_ONE_KIND, ...OF_ALL_KINDS].map((key) => [key, view.all(key)]);
      const { y_low, y_high, ...query } = Object.fromEntries(chosen);
      const range = [...y_low, ...y_high];
      return range.length === 2 ? { ...query, y_range: range } : query;
    },
    show(kind, offered) {
      const { names, printed_width, empty, ...choices } = offered;
      others.show(choices);
      classifiers.show(offered.classifiers);
      fields.show(kind, names);
      forPaper.hidden = false;
    },
    clear() {
      others.show(null);
      classifiers.show([]);
      fields.show(null);
      forPaper.hidden = true;
    },
  };
}

function pickers(view, { views, tasks, usual_task, cadences, swept, scalars, task_aware }) {
  const picker = (key, label, unchosen, values, before) => {
    const items = values.map((value) => [value, before + value]);
    const others = items.filter(([, text]) => text !== unchosen);
    return items.length > 1 && view.choice(key, label, new Map([["", unchosen], ...others]));
  };
  const aware = el("input", {
    type: "checkbox",
    checked: Boolean(view.get("task_aware")),
    onchange: () => view.set({ task_aware: aware.checked && "true" }),
  });
  return [
    views.length > 1 && view.choice("view", "View", VIEWS),
    picker("task", "Task", usual_task, tasks, "Task "),
    picker("cadence", "Series", "Usual series", cadences, "By "),
    picker("key", "Swept setting", "First swept setting", swept, "Against "),
    picker("key", "Scalar", "All scalars", scalars, ""),
    task_aware && el("label.soft", aware, " task-aware"),
  ];
}

function paperFields(view, kind, names) {
  const field = (label, control) => el("label.field.soft", label, control);
  const list = (key, label, items) => field(label, view.choice(key, label, items));
  const text = (key, label) => field(label, view.input(key, { maxLength: 200 }));
  const number = (key, label) => field(label, view.input(key, { type: "number", step: "any" }));
  return [
    list("width", "Width", WIDTHS),
    list("title", "Title", TITLES),
    list("legend", "Legend", LEGENDS),
    text("x_label", "Label of the x axis"),
    text("y_label", "Label of the y axis"),
    kind !== "tsne" && [number("y_low", "Range from"), number("y_high", "Range to")],
    names.map((name) => text(LABEL + name, `Label of ${name}`)),
  ];
}
