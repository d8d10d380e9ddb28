import { download, get, post } from "../api.js";
import { figure } from "../figure.js";
import { controls, latest, specCard, whereabouts } from "../parts.js";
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
  min_acc_in_task: "min-ACC in this task (%)",
  sg: "Stability gap in this task (%)",
  sg_points: "The same drop, in points",
  ltb: "Latest-task bias (%)",
};
const MOST_TILED = 3;

export function run(page, id) {
  const path = `v1/runs/${id}`;
  const analyze = () =>
    post(`${path}/analyses`, { analysis: ["probe", "cka", "tsne"] }).then(page.refresh);
  const head = region(".row", (name, analysing, weights, imported, owner) => [
    el("h1", `Run ${id}`),
    el("span.grow", status(name)),
    controls(page, path, {
      active: isActive({ status: name }) || analysing,
      stopped: !imported && ["failed", "cancelled", "halved"].includes(name),
      owner,
    }),
    name === "succeeded" &&
      weights.includes(1) &&
      !analysing &&
      page.writing(action("Analyze", analyze), owner),
    name === "succeeded" &&
      weights.length > 0 &&
      action("Export model", () => download(`run-${id}.safetensors`, `${path}/export`)),
  ]);
  const state = region(".stack", (shown) => [
    el(
      "p.soft",
      link(`#/experiments/${shown.experiment_id}`, `Experiment ${shown.experiment_id}`),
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
      .filter((job) => !["succeeded", "failed"].includes(job.status))
      .map((job) =>
        el("p.soft", status(job.status), ` Analysis (${job.kinds.join(", ")}) ${whereabouts(job)}`),
      ),
  ]);
  const failures = region(".stack", (jobs) => jobs.map(failure));
  const tiles = region(".stack", (scores) =>
    scores.length > MOST_TILED ? scoreTable(scores) : scores.length > 0 && scoreTiles(scores),
  );
  const figures = Object.entries({ "left-": "accuracy", "right-": "average" }).map(([side, kind]) =>
    figure(page, { run: id }, [kind], side),
  );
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
    tiles,
    el(".columns", figures),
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
    head.show(shown.status, shown.analyses.some(isActive), shown.weights, shown.imported, shown.owner);
    state.show(shown);
    failures.show(failed(shown));
    tiles.show(latest(shown));
    stages.show(shown.stages.filter((row) => row.train_seconds != null));
    attempts.show(shown.attempts);
    spec.show(shown.spec);
    await moved(shown, () => Promise.all([readLog(), ...figures.map((one) => one.refresh())]));
  });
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
      shown.analyses.some((o) => o.id > job.id && o.status === "succeeded" && o.kinds.includes(kind)),
    );
  const analyses = shown.analyses
    .filter((job) => !redone(job))
    .map((job) => ({ ...job, title: `An analysis failed (${job.kinds.join(", ")})` }));
  return [{ ...shown, title: "Why it failed" }, ...analyses]
    .filter((job) => job.status === "failed")
    .map(({ title, reason, traceback }) => ({ title, reason, traceback }));
}

function scoreTiles(scores) {
  const score = (key) => (scored) =>
    el(
      "div",
      el("b", percent(scored[key])),
      el("small", classifier(scored.name)),
      key === "sg" && scored.sg_points != null && el("small", `${percent(scored.sg_points)} points`),
    );
  const tiles = Object.entries(MEASURES)
    .filter(([key]) => key !== "sg_points")
    .map(([key, title]) => el(".card", el("p.soft", title), el(".row", scores.map(score(key)))));
  return el(".tiles", tiles);
}

function scoreTable(scores) {
  const columns = Object.entries(MEASURES);
  const header = ["Classifier", ...columns.map(([, title]) => title)];
  const rows = scores.map((scored) => [
    classifier(scored.name),
    ...columns.map(([key]) => percent(scored[key])),
  ]);
  return card(null, el(".scroll", table(header, rows, (n) => n > 0)));
}
