import { download, get } from "../api.js";
import { figure } from "../figure.js";
import { command, experimentLink, specCard, whereabouts } from "../parts.js";
import {
  action,
  bar,
  card,
  classifier,
  duration,
  el,
  isActive,
  link,
  onChange,
  percent,
  region,
  status,
  table,
  when,
} from "../ui.js";

const MEASURES = {
  acc: "ACC (%)",
  drop: "Drop at a switch (points)",
  min_acc_in_task: "min-ACC in this task (%)",
  sg: "SG in this task (%)",
  sg_points: "SG (points)",
  ltb: "Latest-task bias (%)",
};
const ANALYSES = { analysis: ["probe", "cka", "tsne"] };

export function run(page, id) {
  const path = `v1/runs/${id}`;
  const exportModel = () => download(`run-${id}.safetensors`, `${path}/export`);
  const head = region(".row", (name, owner, can) => [
    el("h1", `Run ${id}`),
    el("span.grow", status(name)),
    can.cancel && command(page, owner, "Cancel", `${path}/cancel`),
    can.retry && command(page, owner, "Retry", `${path}/retry`),
    can.cancelAnalysis && command(page, owner, "Cancel analysis", `${path}/cancel`),
    can.analyze && command(page, owner, "Analyze", `${path}/analyses`, ANALYSES),
    can.export && action("Export model", exportModel),
  ]);
  const state = region(".stack", whereItStands);
  const failures = region(".stack", (jobs) => jobs.map(failure));
  const scores = region("section.card.stack", scoreTable);
  const curves = figure(page, { run: id }, "accuracy");
  const costs = region("section.card.stack", costTable);
  const attempts = region("section.card.stack", attemptTable);
  const log = logCard(path);
  const spec = region("div", (resolved) => specCard("Resolved spec", resolved));
  const [top, tables] = [el(".heading", head, state), el(".columns", costs, attempts)];
  page.show(`Run ${id}`, top, failures, scores, curves, tables, log, spec);

  const moved = onChange();
  page.poll(async () => {
    const shown = await get(path);
    head.show(shown.status, shown.owner, possible(shown));
    state.show(shown);
    failures.show(failed(shown));
    scores.show(shown.latest, shown.predictor);
    costs.show(shown.stages.filter((row) => row.train_seconds != null));
    attempts.show(shown.attempts);
    spec.show(shown.spec);
    // The log grows while nothing else changes, as during a download.
    await Promise.all([log.refresh(), moved(shown, curves.refresh)]);
  });
}

/** What can be done with a run in its present state. */
function possible(run) {
  const [succeeded, analysing] = [run.status === "succeeded", run.analyses.some(isActive)];
  return {
    cancel: isActive(run),
    retry: !run.imported && ["failed", "cancelled", "halved"].includes(run.status),
    cancelAnalysis: analysing,
    analyze: succeeded && !analysing && run.weights.includes(1),
    export: succeeded && run.weights.length > 0,
  };
}

function whereItStands(run) {
  const facts = [
    [experimentLink(run), run.owner && ` by ${run.owner}`],
    run.variant !== "default" && run.variant,
    `seed ${run.seed}`,
    // Another's code need not say what it trains.
    run.method !== "unknown" && run.method,
    run.dataset !== "unknown" && `on ${run.dataset}`,
    run.backbone !== "unknown" && `${run.backbone} backbone`,
    run.status === "succeeded" && whereabouts(run),
  ].filter(Boolean);
  const isUnderWay = !["failed", "succeeded"].includes(run.status);
  const isNews = (job) =>
    isActive(job) || (job.status === "cancelled" && job === run.analyses.at(-1));
  const analysis = (job) =>
    el("p.soft", status(job.status), ` Analysis (${job.kinds.join(", ")}) ${whereabouts(job)}`);
  const line = facts.map((fact, n) => [n > 0 && " · ", fact]);
  return [
    el("p.soft", line),
    run.status === "running" && bar({ running: run.progress?.fraction ?? 0 }),
    isUnderWay && whereabouts(run) && el("p.soft", whereabouts(run)),
    run.analyses.filter(isNews).map(analysis),
  ];
}

function failure({ title, reason, traceback }) {
  return el(
    "section.card.stack.error",
    el("h2", title),
    el("pre", reason),
    traceback && el("details.soft", el("summary", "Traceback"), el("pre", traceback)),
  );
}

/** The run if it failed, and each failed analysis that no later one has made good. */
function failed(shown) {
  const succeeded = shown.analyses.filter((job) => job.status === "succeeded");
  const redone = (job) =>
    job.kinds.every((kind) =>
      succeeded.some((other) => other.id > job.id && other.kinds.includes(kind)),
    );
  const analyses = shown.analyses
    .filter((job) => !redone(job))
    .map((job) => ({ ...job, title: `An analysis failed (${job.kinds.join(", ")})` }));
  return [{ ...shown, title: "Why it failed" }, ...analyses]
    .filter((job) => job.status === "failed")
    .map(({ title, reason, traceback }) => ({ title, reason, traceback }));
}

const afterTheFirst = (column) => column > 0;

function scoreTable(latest, predictor) {
  const scored = Object.entries(latest ?? {});
  if (!scored.length) return [];
  // A run stored without places has at most head, nmc and nmc_oracle, which sort as they should.
  scored.sort(([a, one], [b, other]) => one.place - other.place || a.localeCompare(b));
  const keys = Object.keys(MEASURES).filter((key) => scored.some(([, row]) => row[key] != null));
  const rows = scored.map(([label, row]) => {
    const mark = scored.length > 1 && label === predictor && " · stands for the run";
    return [[classifier(row.name), el("span.soft", mark)], ...keys.map((key) => percent(row[key]))];
  });
  const header = ["Classifier", ...keys.map((key) => MEASURES[key])];
  return el(".scroll", table(header, rows, afterTheFirst));
}

function costTable(tasks) {
  const header = ["Task", "Parameters", "GMACs", "Exemplars", "Training", "Evaluation", "Analysis"];
  const rows = tasks.map((ended) => [
    ended.task,
    ended.parameters?.toLocaleString("en") ?? "–",
    ended.gmacs?.toPrecision(3) ?? "–",
    ended.memory_images ?? "–",
    ...[ended.train_seconds, ended.eval_seconds, ended.analysis_seconds].map(duration),
  ]);
  return rows.length > 0 && [el("h2", "Costs"), el(".scroll", table(header, rows, afterTheFirst))];
}

function attemptTable(attempts) {
  if (!attempts.length) return [];
  const rows = attempts.map(({ number, node, device, started_at, outcome }) => {
    return [number, node, device, when(started_at), outcome ?? "running"];
  });
  const versions = Object.entries(attempts.at(-1).versions ?? {}).map((pair) => pair.join(" "));
  return [
    el("h2", "Attempts"),
    el(".scroll", table(["#", "Node", "Device", "Started", "Outcome"], rows)),
    el("p.soft", versions.join(" · ")),
  ];
}

/** `refresh` adds the new lines, and follows them unless the reader has scrolled up. */
function logCard(path) {
  const lines = el("pre.scroll", { tabIndex: 0 });
  const node = Object.assign(card("Log", lines), { hidden: true });
  let cursor = 0;
  node.refresh = async () => {
    const found = await get(`${path}/logs`, { cursor });
    const isAtEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 2;
    for (const line of found.items.filter((line) => line.id > cursor)) {
      cursor = line.id;
      lines.append(
        el("span.soft", new Date(line.time).toLocaleTimeString(), "  "),
        el(`span.${line.level}`, `${line.message}\n`),
      );
    }
    node.hidden = !cursor;
    if (isAtEnd) lines.scrollTop = lines.scrollHeight;
    if (found.next != null) await node.refresh();
  };
  return node;
}
