// Pieces that several pages show.
import { get, post } from "./api.js";
import { action, bar, card, duration, el, link, percent, region, status, table } from "./ui.js";

const ENDED = ["succeeded", "failed", "cancelled", "halved", "incomplete"];
const STATUSES = ["queued", "running", "paused", ...ENDED];

export function whereabouts(run) {
  const at = run.progress;
  if (run.imported) return run.reason ?? "imported";
  if (run.status === "succeeded") {
    const whole = (new Date(run.finished_at) - new Date(run.created_at)) / 1000;
    if (run.work_seconds == null) return `${duration(whole)} with waiting`;
    return `ran for ${duration(run.work_seconds)} · ${duration(whole)} with waiting`;
  }
  if (run.reason || run.status !== "running") return run.reason ?? "";
  if (!at) return "loading the data";
  if (at.phase === "analysis") return `analysing task ${at.task} of ${at.tasks}`;
  const left = at.seconds_left == null ? "" : ` · ${duration(at.seconds_left)} left`;
  const epoch = at.epochs == null ? "" : ` · epoch ${at.epoch}/${at.epochs}`;
  return `task ${at.task}/${at.tasks}${epoch}${left}`;
}

const SPELLED = new Map(Object.entries({ nmc: "NMC", nmc_oracle: "oracle NMC" }));

/** A run's newest scores, each with its classifier's `name`, in the spec's order. */
export function latest(run) {
  const found = Object.entries(run.latest ?? {});
  // A run stored without places has at most head, nmc and nmc_oracle, which sort as they should.
  found.sort(([a, one], [b, other]) => one.place - other.place || a.localeCompare(b));
  const names = found.map(([label]) => SPELLED.get(label) ?? label);
  const distinct = new Set(names).size === names.length;
  return found.map(([label, scores], n) => ({ ...scores, name: distinct ? names[n] : label }));
}

export function runTable(runs) {
  const firsts = (run) => latest(run).slice(0, 2);
  const joined = (run, text) => firsts(run).map(text).join(" / ");
  const names = (run) => joined(run, (scores) => scores.name);
  const sets = [...new Set(runs.map(names).filter(Boolean))];
  const alike = sets.length <= 1; // then the header can name them
  const scores = (run) => ["acc", "sg"].map((key) => joined(run, (found) => percent(found[key])));
  const rows = runs.map((run) => [
    link(`#/runs/${run.id}`, `Run\u00a0${run.id}`),
    el(".label", run.variant),
    run.seed,
    status(run.status),
    ...(alike ? [] : [el(".label", names(run))]),
    ...scores(run),
    el(
      ".note",
      run.status === "running" && bar({ running: run.progress?.fraction ?? 0 }),
      el(run.status === "failed" ? "span.error" : "span.soft", whereabouts(run)),
      run.analysis_error && el("span.error", " · an analysis failed"),
    ),
  ]);
  const measures = ["ACC", "SG"].map((name) => [name, ...(alike ? sets : [])].join(" "));
  const words = ["Run", "Variant", "Seed", "Status", ...(alike ? [] : ["Classifiers"])];
  const figures = (n) => n >= words.length && n < words.length + measures.length;
  return table([...words, ...measures, "Progress"], rows, figures);
}

export function progressOf(experiment) {
  const { counts, fraction } = experiment;
  const total = Object.values(counts).reduce((a, b) => a + b);
  const shares = Object.fromEntries(ENDED.map((name) => [name, counts[name] / total]));
  const ended = Object.values(shares).reduce((a, b) => a + b);
  return bar({ ...shares, running: Math.max(0, fraction - ended) });
}

export const tally = (counts) =>
  Object.entries(counts)
    .filter(([, n]) => n)
    .map(([name, n]) => `${n.toLocaleString("en")} ${name}`)
    .join(" · ");

/** Cancel and retry, for an experiment or a run. */
export function controls(page, path, { active, stopped, owner }) {
  const button = (label, verb) =>
    page.writing(action(label, () => post(`${path}/${verb}`).then(page.refresh)), owner);
  return [active && button("Cancel", "cancel"), stopped && button("Retry", "retry")];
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

/**
 * Previous and Next over a list route. `load` fetches the present page and shows it. The view's
 * `after` holds the cursors that led here, so whatever changes `query` must empty it.
 */
export function pager(page, path, query) {
  const cursors = () => page.view.all("after");
  const button = (label, after) => action(label, () => page.view.set({ after: after() }));
  const node = region(
    ".row",
    (depth, next) =>
      (depth > 0 || next != null) && [
        el("span.soft.grow", `Page ${depth + 1}`),
        depth > 0 && button("Previous", () => cursors().slice(0, -1)),
        next != null && button("Next", () => [...cursors(), next]),
      ],
  );
  page.view.onChange((changes) => "after" in changes && page.refresh());
  let latest = 0;
  node.load = async (show) => {
    const turn = ++latest;
    const found = await get(path, { ...query(), cursor: cursors().at(-1) });
    if (turn !== latest) return; // a slow answer to an earlier search
    node.show(cursors().length, found.next);
    show(found.items);
  };
  return node;
}

/** A card with the runs that `query` selects, in pages. */
export function runList(page, query) {
  const options = new Map([["", "Any status"], ...STATUSES.map((name) => [name, name])]);
  const filter = page.view.choice("status", "Status", options, { after: [] });
  const pages = pager(page, "v1/runs", () => ({ ...query, limit: 25, status: filter.value }));
  const rows = region(".scroll.whole", (items) =>
    items.length ? runTable(items) : el("p.soft", "No run has this status."),
  );
  const node = card(null, el(".row", el("h2.grow", "Runs"), filter), rows, pages);
  return Object.assign(node, { refresh: () => pages.load(rows.show) });
}

export const tags = (experiment) => experiment.tags.map((tag) => [el("span.tag", tag), " "]);
export const owner = (experiment) => experiment.owner && el("span.soft", `by ${experiment.owner}`);
