import { download, kept, request } from "../api.js";
import { action, answerTo, card, count, el, table, type } from "../ui.js";

const MOST_ROWS = 500;
const MOST_LETTERS = 60;
const EXAMPLES = {
  "Mean results": `SELECT experiment, variant, classifier, n, acc_mean, acc_std
FROM summary
ORDER BY experiment_id DESC, variant, classifier`,
  "The drop at each switch": `SELECT run_id, classifier, cadence, task, before, lowest, after
FROM switches
ORDER BY run_id DESC, classifier, cadence, task`,
  "The head's share of the gap": `SELECT run_id, task, head_sg, nmc_sg, nmc_oracle_sg, head_share
FROM head_vs_nmc
WHERE cadence = 'epoch' AND task_end AND task > 1
ORDER BY run_id DESC, task`,
  "Where the time went": `SELECT run_id, sum(train_seconds) AS training, sum(eval_seconds) AS evaluation
FROM stages
GROUP BY run_id
ORDER BY run_id DESC`,
  "Why runs failed": `SELECT id, experiment_id, variant, seed, reason
FROM runs
WHERE status = 'failed'`,
};
const VIEWS = ["results", "summary", "head_vs_nmc"];
const TABLES = `experiments runs run_params run_classes attempts analyses artifacts metrics
  task_metrics switches drop_parts class_metrics scalars confusion losses stages probes cka
  tsne`.split(/\s+/);

export function sql(page) {
  const editor = el("textarea", {
    rows: 7,
    spellcheck: false,
    ariaLabel: "Query",
    value: page.view.get("query") || (kept.get("query") ?? EXAMPLES["Mean results"]),
    oninput: () => kept.set("query", editor.value),
  });
  const answer = answerTo(editor, "section.card.stack", "query");
  const run = action(
    "Run query",
    async () => {
      const query = editor.value;
      page.view.set({ query });
      answer.ariaBusy = true;
      try {
        answer.show(query, ...shown(await preview(query), query));
      } catch (error) {
        answer.show(query, el("pre.error", error.message));
      }
      answer.ariaBusy = false;
    },
    ".primary",
  );
  const ask = (query) => {
    type(editor, query);
    run.click();
  };
  editor.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) run.click();
  };
  const entry = (name, query) => el("button.quiet", { onclick: () => ask(query) }, name);
  const peek = (name) => entry(el("code", name), `SELECT * FROM ${name} LIMIT 100`);
  const examples = Object.entries(EXAMPLES).map((pair) => entry(...pair));
  const group = (title, entries) => [el("h2.soft", title), el(".entries", entries)];
  page.show(
    "SQL",
    el("h1", "SQL"),
    el(
      ".with-side",
      el(
        ".stack",
        card(null, editor, el(".row", run, el("span.soft", "Read-only. Ctrl+Enter runs it."))),
        answer,
      ),
      card(
        null,
        group("Examples", examples),
        group("Views", VIEWS.map(peek)),
        group("Tables", TABLES.map(peek)),
      ),
    ),
  );
  if (page.view.get("query")) run.click();
}

/** A number as the service wrote it. JavaScript's own would round a large integer. */
class Digits extends String {}

async function preview(query) {
  const options = { method: "POST", body: JSON.stringify({ query }), query: { preview: true } };
  const text = await (await request("v1/sql", options)).text();
  return JSON.parse(text, (_, value, context) =>
    typeof value === "number" ? new Digits(context?.source ?? value) : value,
  );
}

function shown({ columns, rows, truncated }, query) {
  const isNumeric = columns.map((_, n) => rows.some((row) => row[n] instanceof Digits));
  const total = (truncated ? "More than " : "") + count(rows.length, "row");
  const summary = total + (rows.length > MOST_ROWS ? `, the first ${MOST_ROWS} shown` : "");
  const options = { method: "POST", body: JSON.stringify({ query }), query: { format: "csv" } };
  const save = truncated
    ? el("span.warning", "Too long to download; narrow the query.")
    : action("CSV", () => download("query.csv", "v1/sql", options));
  const cells = rows.slice(0, MOST_ROWS).map((row) => row.map(cell));
  return [
    el(".row", el("h2.grow", summary), save),
    el(".scroll.data", table(columns, cells, (n) => isNumeric[n])),
  ];
}

/** Text that is long, or has several lines, is cut with a mark, and opens to its whole length. */
function cell(value) {
  if (value === null) return el("i.soft", "NULL");
  const text = String(value);
  const [start] = text.match(new RegExp(`^.{0,${MOST_LETTERS}}`, "u"));
  if (start === text) return text;
  return el("details", el("summary", `${start}…`), el("pre", text));
}
