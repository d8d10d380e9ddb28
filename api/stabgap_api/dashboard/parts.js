// Pieces that several pages show.
import { get, post } from "./api.js";
import { action, bar, duration, el, link, percent, region, status, table } from "./ui.js";

export function whereabouts(run) {
  const at = run.progress;
  if (run.status === "succeeded")
    return `took ${duration((new Date(run.finished_at) - new Date(run.started_at)) / 1000)}`;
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
    link(`#/runs/${run.id}`, `Run\u00a0${run.id}`),
    el(".label", run.variant),
    run.seed,
    status(run.status),
    ...scores(run),
    el(
      ".note",
      run.status === "running" && bar({ running: run.progress?.fraction ?? 0 }),
      el(run.status === "failed" ? "span.error" : "span.soft", whereabouts(run)),
    ),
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
    "Progress",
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

/** Previous and Next over a list route. `load` fetches the present page and shows it. */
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
  let latest = 0;
  node.load = async (show) => {
    const turn = ++latest;
    const found = await get(path, { ...query(), cursor: cursors.at(-1) });
    if (turn !== latest) return; // a slow answer to an earlier search
    node.show(cursors.length, found.next);
    show(found.items);
  };
  return node;
}
