// Pieces that several pages show.
import { download, get, post } from "./api.js";
import {
  action,
  bar,
  card,
  choice,
  duration,
  el,
  link,
  percent,
  region,
  status,
  table,
} from "./ui.js";

export function whereabouts(run) {
  const at = run.progress;
  if (run.reason || run.status !== "running") return run.reason ?? "";
  if (!at) return "loading the data";
  if (at.phase === "analysis") return `analysing stage ${at.task} of ${at.tasks}`;
  const left = at.seconds_left == null ? "" : ` · ${duration(at.seconds_left)} left`;
  return `task ${at.task}/${at.tasks} · epoch ${at.epoch}/${at.epochs}${left}`;
}

export function runTable(runs) {
  const scores = (run) =>
    ["acc", "sg"].flatMap((key) =>
      ["head", "nmc"].map((name) => percent(run.latest?.[name]?.[key])),
    );
  const rows = runs.map((run) => [
    link(`#/runs/${run.id}`, `Run ${run.id}`),
    run.variant,
    run.seed,
    status(run.status),
    ...scores(run),
    [
      run.status === "running" && bar({ running: run.progress?.fraction ?? 0 }),
      el(run.status === "failed" ? "span.error" : "span.soft", whereabouts(run)),
    ],
  ]);
  const header = [
    "Run",
    "Variant",
    "Seed",
    "Status",
    "Head ACC",
    "NMC ACC",
    "Head SG",
    "NMC SG",
    "",
  ];
  return table(header, rows, (n) => n >= 4 && n < 8);
}

export function progressOf(experiment) {
  const { counts, fraction } = experiment;
  const total = Object.values(counts).reduce((a, b) => a + b);
  const [succeeded, failed, cancelled] = [counts.succeeded, counts.failed, counts.cancelled].map(
    (n) => n / total,
  );
  return bar({
    succeeded,
    failed,
    cancelled,
    running: Math.max(0, fraction - succeeded - failed - cancelled),
  });
}

export const tally = (counts) =>
  Object.entries(counts)
    .filter(([, n]) => n)
    .map(([name, n]) => `${n.toLocaleString("en")} ${name}`)
    .join(" · ");

/** Cancel and retry, for an experiment or a run. */
export function controls(page, path, { active, stopped }) {
  const send = (verb) => () => post(`${path}/${verb}`).then(page.refresh);
  return [active && action("Cancel", send("cancel")), stopped && action("Retry", send("retry"))];
}

export const specCard = (title, spec) =>
  el(
    "details.card",
    el("summary", title),
    el(
      "pre",
      Object.entries(spec).map(
        ([key, value]) => `${key}: ${JSON.stringify(value, null, 1).replace(/\n\s*/g, " ")}\n`,
      ),
    ),
  );

/** The report on one or several experiments. Its `refresh` fetches it again. */
export function report(page, [first, ...also]) {
  const path = `v1/experiments/${first}/report`;
  const redraw = () => page.attempt(refresh);
  const minima = choice(
    "Window of the minima",
    { in_task: "Minima over the last task", whole_run: "Minima over the whole run" },
    redraw,
  );
  const pair = region(
    "span.row",
    (labels) =>
      labels.length > 1 &&
      ["Compare…", "with…"].map((name) =>
        choice(name, new Map([["", name], ...labels.map((label) => [label, label])]), redraw),
      ),
  );
  const query = () => {
    const compare = [...pair.children].map((select) => select.value).filter(Boolean);
    return { also, minima: minima.value, compare: compare.length === 2 ? compare : [] };
  };
  const saves = Object.entries({ Markdown: "md", LaTeX: "tex", CSV: "csv" }).map(([name, ending]) =>
    action(
      name,
      () =>
        download(`report.${ending}`, path, { query: { ...query(), format: name.toLowerCase() } }),
      ".quiet",
    ),
  );
  const body = region(".stack", (found) => [
    found.verdict && el("p.verdict", found.verdict),
    found.tables.map((own) => [
      el("p.soft", own.title),
      el(
        ".scroll",
        table(own.header, own.rows, (n) => n >= own.labels),
      ),
    ]),
    found.notes.map((note) => el("p.soft", note)),
    found.warnings.slice(0, 5).map((warning) => el("p.warning", warning)),
    found.warnings.length > 5 &&
      el("p.warning", `${found.warnings.length - 5} more warnings are in the downloaded report.`),
  ]);
  const node = card(
    null,
    el(".row", el("h2.grow", "Results"), pair, minima, el("span", saves)),
    body,
  );
  node.hidden = true;

  async function refresh() {
    const found = await get(path, query());
    node.hidden = !found.summary.some((row) => row.n);
    pair.show([...new Set(found.summary.map((row) => row.label))]);
    body.show(found);
  }
  return Object.assign(node, { refresh });
}

/** Previous and Next over a list route. `load` fetches the present page. */
export function pager(page, path, query) {
  let cursors = [null];
  const go = (change) => () => {
    change();
    return page.refresh();
  };
  const node = region(
    ".row",
    (depth, next) =>
      (depth > 1 || next != null) && [
        el("span.soft.grow", `Page ${depth}`),
        Object.assign(
          action(
            "Previous",
            go(() => cursors.pop()),
          ),
          { hidden: depth === 1 },
        ),
        Object.assign(
          action(
            "Next",
            go(() => cursors.push(next)),
          ),
          { hidden: next == null },
        ),
      ],
  );
  node.rewind = go(() => (cursors = [null]));
  node.load = async () => {
    const found = await get(path, { ...query(), cursor: cursors.at(-1) });
    node.show(cursors.length, found.next);
    return found.items;
  };
  return node;
}
