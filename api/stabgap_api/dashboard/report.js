// The service's report on a page: its opening sentences, its tables, and the choices that shape it.
import { download, get } from "./api.js";
import { results } from "./results.js";
import { card, el, menu, region, sentence, table } from "./ui.js";

const FORMATS = { markdown: "Markdown", latex: "LaTeX", csv: "CSV", json: "JSON", html: "HTML" };
const ENDINGS = { markdown: "md", latex: "tex" };
const MINIMA = { "": "Minima over the last task", whole_run: "Minima over the whole run" };
const BEST = { "": "Every variant", true: "The best of each sweep" };
const PIVOT_EXAMPLES = { rows: "method", columns: "memory.total", metrics: "acc, drop" };
/** These keys of the view are options of the report's route too. */
const OPTIONS = ["variant", "minima", "best", "against", ...Object.keys(PIVOT_EXAMPLES)];
const CHOICES = [...OPTIONS, "first", "second"];
const UNPAIRED = { against: "", first: "", second: "" };
const MOST_WARNINGS = 5;

/**
 * A card with the report on one or several experiments. `refresh` fetches it. The page places two
 * more parts of it: `verdict`, the opening sentences, and `contrast`, what differs between them.
 */
export function report(page, [first, ...also]) {
  const { view } = page;
  const path = `v1/experiments/${first}/report`;
  const query = () => {
    const options = Object.fromEntries(OPTIONS.map((key) => [key, view.all(key)]));
    const pair = new Set([view.get("first"), view.get("second")].filter(Boolean));
    return { ...options, also, compare: pair.size === 2 ? [...pair] : [] };
  };
  const save = menu("Save", FORMATS, (format) =>
    download(`report.${ENDINGS[format] ?? format}`, path, { query: { ...query(), format } }),
  );
  const pairing = region("span.row", (variants) => pairPickers(view, Object.entries(variants)));
  const best = region("span", (tuned) => tuned && view.choice("best", "Which variants", BEST, UNPAIRED));
  const minima = view.choice("minima", "Window of the minima", MINIMA);
  const verdict = region(".verdict.stack", (text) => text?.split("\n").map((line) => el("p", line)));
  const contrast = region("section.card.stack", (found) => found && whatDiffers(found));
  const body = region(".stack", (found) =>
    found.refusal ? refusalOf(found.refusal) : findings(found, view),
  );
  const top = el(".row", el("h2.grow", "Results"), pairing, best, minima, save);
  const node = Object.assign(card(null, top, pivotFields(view), body), { hidden: true });
  const markBusy = (busy) => [verdict, contrast, body].forEach((part) => (part.ariaBusy = busy));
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
    node.hidden = !refusal && !summary.some((row) => row.n);
    // The view is part of these regions' data, since one picker can reset another.
    if (!refusal) pairing.show(found.variants, Object.keys(UNPAIRED).map(view.get));
    best.show(Boolean(view.get("best")) || summary.some((row) => row.split === "validation"));
    verdict.show(found.verdict);
    contrast.show(found.what_differs);
    body.show({ tables, notes, warnings, refusal });
    markBusy(false);
  }
  view.onChange((changes) => {
    if (!CHOICES.some((key) => key in changes)) return;
    markBusy(true);
    return page.attempt(refresh);
  });
  return Object.assign(node, { refresh, verdict, contrast });
}

/** `variants` are pairs of a key and a label. The address holds keys, which outlast a rename. */
function pairPickers(view, variants) {
  if (variants.length < 2) return [];
  const picker = (key, label, cleared) =>
    view.choice(key, label, new Map([["", label], ...variants]), cleared);
  return [
    picker("against", "All against…", { first: "", second: "" }),
    picker("first", "Compare…", { against: "" }),
    picker("second", "with…", { against: "" }),
  ];
}

function pivotFields(view) {
  const fields = Object.entries(PIVOT_EXAMPLES).map(([key, example]) => {
    const properties = { placeholder: `such as ${example}`, spellcheck: false };
    return el("label.soft", `${sentence(key)} `, view.input(key, properties, { sort: [] }));
  });
  return el(
    "details",
    { open: Object.keys(PIVOT_EXAMPLES).some(view.get) },
    el("summary.soft", "Pivot by settings, or choose the measures"),
    el(".row", fields),
  );
}

/** Warnings, and the differences that a picker asked for, come first: the tables can be long. */
function findings({ tables, notes, warnings }, view) {
  const isAskedFor = (shown) => shown.name.startsWith("differences");
  const ordered = tables.toSorted((a, b) => isAskedFor(b) - isAskedFor(a));
  const hasBold = tables.some((shown) => (shown.best ?? shown.ahead)?.length);
  const unshown = warnings.length - MOST_WARNINGS;
  return [
    warnings.slice(0, MOST_WARNINGS).map((warning) => el("p.warning", sentence(warning))),
    unshown > 0 && el("p.warning", `${unshown} more are in the saved report.`),
    ordered.map((shown) => [el("h3", shown.title), results(shown, view)]),
    hasBold && el("p.soft", "Bold leads the comparable rows by more than both standard deviations."),
    notes.map((note) => el("p.soft", note)),
  ];
}

/** With a way out, since a link may name a variant that no picker offers. */
function refusalOf(message) {
  const href = location.hash.split("?")[0];
  return [el("pre.error", message), el("p", el("a", { href }, "Show the usual report"))];
}

function whatDiffers({ tables, notes }) {
  const row = ([key, ...values]) => [el("code", key), ...values.map((text) => el(".label", text))];
  return [
    el("h2", "What differs"),
    tables.map(({ header, rows }) => el(".scroll", table(header, rows.map(row)))),
    notes.map((note) => el("p.soft", note)),
  ];
}
