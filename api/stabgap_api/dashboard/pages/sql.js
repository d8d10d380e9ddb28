import { download, post } from "../api.js";
import { action, answerTo, card, count, el, table, type } from "../ui.js";

const DRAFT = "stabgap-query";
const SHOWN = 500;
const EXAMPLES = {
  "Mean results":
    "SELECT experiment, variant, classifier, n, acc_mean, acc_std, sg_mean, ltb_mean\nFROM summary\nORDER BY experiment_id DESC, variant, classifier",
  "The head's share of the gap":
    "SELECT run_id, task, head_sg, nmc_sg, nmc_oracle_sg, head_share\nFROM head_vs_nmc\nWHERE cadence = 'epoch' AND task_end AND task > 1\nORDER BY run_id DESC, task",
  "Where the time went":
    "SELECT run_id, sum(train_seconds) AS training, sum(eval_seconds) AS evaluation\nFROM stages\nGROUP BY run_id\nORDER BY run_id DESC",
  "Why runs failed":
    "SELECT id, experiment_id, variant, seed, reason\nFROM runs\nWHERE status = 'failed'",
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
    value: page.view.get("query") || (sessionStorage.getItem(DRAFT) ?? EXAMPLES["Mean results"]),
    oninput: () => sessionStorage.setItem(DRAFT, editor.value),
  });
  const answer = answerTo(editor, "section.card.stack", "query");
  const run = action(
    "Run query",
    async () => {
      const query = editor.value;
      page.view.set({ query });
      answer.ariaBusy = true;
      try {
        answer.show(query, ...shown(await post("v1/sql", { query }, { preview: true }), query));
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
  const group = (title, entries) => [el("h3", title), el(".entries", entries)];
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

function shown({ columns, rows, truncated }, query) {
  const text = (value) =>
    value == null
      ? el("span.soft", "NULL")
      : typeof value === "number" && !Number.isInteger(value)
        ? +value.toPrecision(5)
        : String(value).slice(0, 300);
  const numeric = columns.map((_, n) => rows.some((row) => typeof row[n] === "number"));
  const total = (truncated ? "More than " : "") + count(rows.length, "row");
  const summary = total + (rows.length > SHOWN ? `, the first ${SHOWN} shown` : "");
  const save = () =>
    download("query.csv", "v1/sql", {
      method: "POST",
      body: JSON.stringify({ query }),
      query: { format: "csv" },
    });
  return [
    el(
      ".row",
      el("h2", summary),
      el("span.warning.grow", truncated && "Too long to download; narrow the query."),
      !truncated && action("CSV", save, ".quiet"),
    ),
    el(
      ".scroll.data",
      table(
        columns,
        rows.slice(0, SHOWN).map((row) => row.map(text)),
        (n) => numeric[n],
      ),
    ),
  ];
}
