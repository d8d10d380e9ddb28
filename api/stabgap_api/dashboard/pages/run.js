import { download, get, post } from "../api.js";
import { figure } from "../figure.js";
import { controls, specCard, whereabouts } from "../parts.js";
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
  acc: "ACC",
  min_acc_in_task: "min-ACC in this task",
  sg: "Stability gap",
  ltb: "Latest-task bias",
};
const CLASSIFIERS = { head: "head", nmc: "NMC", nmc_oracle: "oracle" };

export function run(page, id) {
  const path = `v1/runs/${id}`;
  const analyze = () =>
    post(`${path}/analyses`, { analysis: ["probe", "cka", "tsne"] }).then(page.refresh);
  const head = region(".row", (name, analysing, weights) => [
    el("h1", `Run ${id}`),
    el("span.grow", status(name)),
    controls(page, path, {
      active: isActive({ status: name }) || analysing,
      stopped: ["failed", "cancelled"].includes(name),
    }),
    name === "succeeded" && weights && !analysing && action("Analyze", analyze),
    name === "succeeded" &&
      weights &&
      action("Export model", () => download(`run-${id}.safetensors`, `${path}/export`)),
  ]);
  const state = region(".stack", (own) => [
    el(
      "p.soft",
      link(`#/experiments/${own.experiment_id}`, `Experiment ${own.experiment_id}`),
      own.variant !== "default" && ` · ${own.variant}`,
      ` · seed ${own.seed} · ${own.method} on ${own.dataset} · ${own.backbone} backbone`,
      own.status === "succeeded" && ` · ${whereabouts(own)}`,
    ),
    own.status === "running" && bar({ running: own.progress?.fraction ?? 0 }),
    !["failed", "succeeded"].includes(own.status) &&
      whereabouts(own) &&
      el("p.soft", whereabouts(own)),
    own.analyses
      .filter((job) => job.status !== "succeeded")
      .map((job) =>
        el("p.soft", status(job.status), ` Analysis (${job.kinds.join(", ")}) ${whereabouts(job)}`),
      ),
  ]);
  const failure = region(
    "section.card.stack.error",
    (reason, trace) =>
      reason && [
        el("h2", "Why it failed"),
        el("pre", reason),
        trace && el("details.soft", el("summary", "Traceback"), el("pre", trace)),
      ],
  );
  const tiles = region(
    ".tiles",
    (latest) =>
      latest &&
      Object.entries(MEASURES).map(([key, title]) => {
        const scores = Object.entries(CLASSIFIERS).filter(([name]) => latest[name]);
        return el(
          ".card",
          el("p.soft", `${title} (%)`),
          el(
            ".row",
            scores.map(([name, label]) =>
              el("div", el("b", percent(latest[name][key])), el("small", classifier(label))),
            ),
          ),
        );
      }),
  );
  const figures = ["accuracy", "average"].map((kind) =>
    figure(page, { run: id }, kind, { compact: true }),
  );
  const stages = region(
    "section.card.stack",
    (rows) =>
      rows.length > 0 && [
        el("h2", "Stages"),
        el(
          ".scroll",
          table(
            ["Task", "Parameters", "GMACs", "Exemplars", "Training", "Evaluation", "Analysis"],
            rows.map((s) => [
              s.task,
              s.parameters.toLocaleString("en"),
              s.gmacs.toPrecision(3),
              s.memory_images,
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
      ],
  );
  const lines = el("pre.scroll");
  const log = Object.assign(card("Log", lines), { hidden: true });
  const spec = region("div", (resolved) => specCard("Resolved spec", resolved));
  page.show(
    `Run ${id}`,
    el(".heading", head, state),
    failure,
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
    const own = await get(path);
    head.show(own.status, own.analyses.some(isActive), own.spec.keep_weights !== "none");
    state.show(own);
    failure.show(own.status === "failed" && own.reason, own.traceback);
    tiles.show(own.latest);
    stages.show(own.stages);
    attempts.show(own.attempts);
    spec.show(own.spec);
    await moved(own, () => Promise.all([readLog(), ...figures.map((one) => one.refresh())]));
  });
}
