import { download, get } from "./api.js";
import { results } from "./results.js";
import { card, el, menu, region, sentence } from "./ui.js";

const FORMATS = { markdown: "Markdown", latex: "LaTeX", csv: "CSV", json: "JSON", html: "HTML" };
const ENDINGS = { markdown: "md", latex: "tex" };
const MINIMA = { "": "Minima over the last task", whole_run: "Minima over the whole run" };
const PIVOT = { rows: "method", columns: "memory.total", metrics: "acc, drop" };
const ASKED = ["variant", "minima", "best", "against", "first", "second", ...Object.keys(PIVOT)];
const MOST_WARNINGS = 5;

/** The report on one or several experiments. `refresh` fetches it; `verdict` is shown apart. */
export function report(page, [first, ...also]) {
  const { view } = page;
  const path = `v1/experiments/${first}/report`;
  const pair = region(
    "span.row",
    (labels) => {
      const picker = (key, name, cleared) => {
        const options = new Map([["", name], ...labels.map((label) => [label, label])]);
        return view.choice(key, name, options, cleared);
      };
      return (
        labels.length > 1 && [
          picker("against", "All against…", { first: "", second: "" }),
          picker("first", "Compare…", { against: "" }),
          picker("second", "with…", { against: "" }),
        ]
      );
    },
  );
  const axes = Object.entries(PIVOT).map(([key, example]) =>
    el(
      "label.soft",
      `${sentence(key)} `,
      view.input(key, { placeholder: `such as ${example}`, spellcheck: false }, { sort: [] }),
    ),
  );
  const pivot = el(
    "details",
    { open: Object.keys(PIVOT).some(view.get) },
    el("summary.soft", "Pivot by settings, or choose the measures"),
    el(".row", axes),
  );
  const query = () => {
    const compare = new Set(["first", "second"].map(view.get).filter(Boolean));
    const keys = ["variant", "minima", "best", "against", ...Object.keys(PIVOT)];
    const chosen = Object.fromEntries(keys.map((key) => [key, view.all(key)]));
    return { ...chosen, also, compare: compare.size === 2 ? [...compare] : [] };
  };
  const save = menu("Save", FORMATS, (format) =>
    download(`report.${ENDINGS[format] ?? format}`, path, { query: { ...query(), format } }),
  );
  const verdict = region(".verdict.stack", (text) => text?.split("\n").map((line) => el("p", line)));
  const body = region(".stack", ({ tables, notes, warnings, refusal }) =>
    refusal
      ? el("pre.error", refusal)
      : [
          tables.map((shown) => [el("h3", shown.title), results(shown, view)]),
          tables.some((shown) => (shown.best ?? shown.ahead)?.length) &&
            el("p.soft", "Bold leads the comparable rows by more than both standard deviations."),
          notes.map((note) => el("p.soft", note)),
          warnings.slice(0, MOST_WARNINGS).map((warning) => el("p.warning", sentence(warning))),
          warnings.length > MOST_WARNINGS &&
            el("p.warning", `${warnings.length - MOST_WARNINGS} more are in the saved report.`),
        ],
  );
  const minima = view.choice("minima", "Window of the minima", MINIMA);
  const rows = { "": "Every variant", true: "The best of each sweep" };
  const best = view.choice("best", "Which variants", rows, { against: "", first: "", second: "" });
  const top = el(".row", el("h2.grow", "Results"), pair, best, minima, save);
  const node = card(null, top, pivot, body);
  node.hidden = true;
  let latest = 0;

  async function refresh() {
    const turn = ++latest;
    // A mistyped setting is shown where it can be corrected.
    const found = await get(path, query()).catch((error) => {
      if (error.status !== 422) throw error;
      return { refusal: error.message };
    });
    if (turn !== latest) return;
    const { tables, notes, warnings, refusal, summary = [] } = found;
    const done = summary.filter((row) => row.n);
    node.hidden = !done.length && !refusal;
    const chosen = ["variant", "against", "first", "second"].map(view.all);
    if (!refusal) pair.show([...new Set(done.map((row) => row.label))], chosen);
    verdict.show(found.verdict);
    body.show({ tables, notes, warnings, refusal });
    body.ariaBusy = verdict.ariaBusy = false;
  }
  view.onChange((changes) => {
    if (!ASKED.some((key) => key in changes)) return;
    body.ariaBusy = verdict.ariaBusy = true;
    return page.attempt(refresh);
  });
  return Object.assign(node, { refresh, verdict });
}
