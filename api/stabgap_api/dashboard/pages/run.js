import { download, get } from "../api.js";
import { figure } from "../figure.js";
import { command, experimentLink, latest, specCard, whereabouts } from "../parts.js";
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
  const state = region(".stack", (shown) => [
    el(
      "p.soft",
      experimentLink(shown),
      shown.owner && ` by ${shown.owner}`,
      shown.variant !== "default" && ` · ${shown.variant}`,
      ` · seed ${shown.seed}`,
      shown.spec.method && ` · ${shown.method} on ${shown.dataset} · ${shown.backbone} backbone`,
      shown.status === "succeeded" && ` · ${whereabouts(shown)}`,
    ),
    shown.status === "running" && bar({ running: shown.progress?.fraction ?? 0 }),
    !["failed", "succeeded"].includes(shown.status) &&
      whereabouts(shown) &&
      el("p.soft", whereabouts(shown)),
    shown.analyses
      .filter(
        (job) => isActive(job) || (job.status === "cancelled" && job === shown.analyses.at(-1)),
      )
      .map((job) =>
        el("p.soft", status(job.status), ` Analysis (${job.kinds.join(", ")}) ${whereabouts(job)}`),
      ),
  ]);
  const failures = region(".stack", (jobs) => jobs.map(failure));
  const scores = region("section.card.stack", scoreTable);
  const curves = figure(page, { run: id }, "accuracy");
  const stages = region(
    "section.card.stack",
    (rows) =>
      rows.length > 0 && [
        el("h2", "Costs"),
        el(
          ".scroll",
          table(
            ["Task", "Parameters", "GMACs", "Exemplars", "Training", "Evaluation", "Analysis"],
            rows.map((s) => [
              s.task,
              s.parameters?.toLocaleString("en") ?? "–",
              s.gmacs?.toPrecision(3) ?? "–",
              s.memory_images ?? "–",
              ...[s.train_seconds, s.eval_seconds, s.analysis_seconds].map(duration),
            ]),
            (n) => n > 0,
          ),
        ),
      ],
  );
  const attempts = region(
    "section.card.stack",
    (rows) =>
      rows.length > 0 && [
        el("h2", "Attempts"),
        el(
          ".scroll",
          table(
            ["#", "Node", "Device", "Started", "Outcome"],
            rows.map((a) => [
              a.number,
              a.node,
              a.device,
              when(a.started_at),
              a.outcome ?? "running",
            ]),
          ),
        ),
        el("p.soft", versions(rows.at(-1))),
      ],
  );
  const lines = el("pre.scroll");
  const log = Object.assign(card("Log", lines), { hidden: true });
  const spec = region("div", (resolved) => specCard("Resolved spec", resolved));
  page.show(
    `Run ${id}`,
    el(".heading", head, state),
    failures,
    scores,
    curves,
    el(".columns", stages, attempts),
    log,
    spec,
  );

  let cursor = 0;
  async function readLog() {
    const found = await get(`${path}/logs`, { cursor });
    for (const line of found.items.filter((line) => line.id > cursor)) {
      cursor = line.id;
      lines.append(
        el("span.soft", new Date(line.time).toLocaleTimeString(), "  "),
        el(`span.${line.level}`, `${line.message}\n`),
      );
    }
    log.hidden = !cursor;
    if (found.next != null) await readLog();
  }

  const moved = onChange();
  page.poll(async () => {
    const shown = await get(path);
    head.show(shown.status, shown.owner, possible(shown));
    state.show(shown);
    failures.show(failed(shown));
    scores.show(latest(shown), shown.predictor);
    stages.show(shown.stages.filter((row) => row.train_seconds != null));
    attempts.show(shown.attempts);
    spec.show(shown.spec);
    await moved(shown, () => Promise.all([readLog(), curves.refresh()]));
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

const versions = (attempt) =>
  Object.entries(attempt.versions ?? {})
    .map((pair) => pair.join(" "))
    .join(" · ");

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
  const redone = (job) =>
    job.kinds.every((kind) =>
      shown.analyses.some(
        (o) => o.id > job.id && o.status === "succeeded" && o.kinds.includes(kind),
      ),
    );
  const analyses = shown.analyses
    .filter((job) => !redone(job))
    .map((job) => ({ ...job, title: `An analysis failed (${job.kinds.join(", ")})` }));
  return [{ ...shown, title: "Why it failed" }, ...analyses]
    .filter((job) => job.status === "failed")
    .map(({ title, reason, traceback }) => ({ title, reason, traceback }));
}

function scoreTable(scores, predictor) {
  if (!scores.length) return [];
  const columns = Object.entries(MEASURES).filter(([key]) =>
    scores.some((row) => row[key] != null),
  );
  const header = ["Classifier", ...columns.map(([, title]) => title)];
  const rows = scores.map((row) => {
    const leads = scores.length > 1 && row.label === predictor;
    const figures = columns.map(([key]) => percent(row[key]));
    return [[classifier(row.name), leads && el("span.soft", " · stands for the run")], ...figures];
  });
  return el(
    ".scroll",
    table(header, rows, (n) => n > 0),
  );
}
