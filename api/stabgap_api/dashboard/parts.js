// Pieces that several pages show.
import { get, post } from "./api.js";
import {
  action,
  bar,
  card,
  classifier,
  duration,
  el,
  focusOn,
  link,
  percent,
  region,
  status,
  table,
} from "./ui.js";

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
  // Online, a task is one epoch, which would say nothing. A command's epochs are not known.
  const epoch = at.epochs > 1 ? ` · epoch ${at.epoch}/${at.epochs}` : "";
  return `task ${at.task}/${at.tasks}${epoch}${left}`;
}

/** Runs with the figures that a report leads with. `withExperiment` is for runs of several. */
export function runTable(runs, { withExperiment = false } = {}) {
  const predicting = (run) => run.latest?.[run.predictor];
  const columns = Object.entries({
    Run: (run) => link(`#/runs/${run.id}`, `Run\u00a0${run.id}`),
    Experiment: withExperiment && ((run) => el(".label", experimentLink(run))),
    Owner: withExperiment && runs.some((run) => run.owner) && ((run) => run.owner),
    Variant: (run) => el(".label", run.variant),
    Seed: (run) => run.seed,
    Status: (run) => status(run.status),
    Classifier: (run) => run.predictor && classifier(predicting(run).name),
    ACC: (run) => percent(predicting(run)?.acc),
    Drop: (run) => percent(predicting(run)?.drop),
    Progress: (run) =>
      el(
        ".note",
        run.status === "running" && bar({ running: run.progress?.fraction ?? 0 }),
        el(run.status === "failed" ? "span.error" : "span.soft", whereabouts(run)),
        run.analysis_error && el("span.error", " · an analysis failed"),
      ),
  }).filter(([, cell]) => cell);
  const header = columns.map(([title]) => title);
  const rows = runs.map((run) => columns.map(([, cell]) => cell(run)));
  return table(header, rows, (n) => ["ACC", "Drop"].includes(header[n]));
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

/** A button that posts to a route of an experiment or a run, and then shows the outcome. */
export const command = (page, owner, label, path, body) =>
  page.writing(
    action(label, () => post(path, body).then(page.refresh)),
    owner,
  );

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
  const turnTo = async (after) => {
    await page.view.set({ after });
    const list = node.closest(".card");
    if (list.getBoundingClientRect().top < 0) list.scrollIntoView();
    focusOn(list);
  };
  const node = region(".row", (before, next) => {
    if (!before.length && next == null) return [];
    const button = (label, after) => el("button", { onclick: () => turnTo(after) }, label);
    return [
      el("span.soft.grow", `Page ${before.length + 1}`),
      before.length > 0 && button("Previous", before.slice(0, -1)),
      next != null && button("Next", [...before, next]),
    ];
  });
  page.view.onChange((changes) => "after" in changes && page.refresh());
  node.load = async (show) => {
    const asked = () => ({ ...query(), cursor: cursors().at(-1) });
    const sent = asked();
    const found = await get(path, sent);
    if (page.left || JSON.stringify(sent) !== JSON.stringify(asked())) return; // a late answer
    if (!found.items.length && cursors().length)
      return page.view.set({ after: cursors().slice(0, -1) }, { replace: true });
    node.show(cursors(), found.next);
    show(found.items);
  };
  return node;
}

/** A card with the runs of one experiment, or else of all, in pages. */
export function runList(page, { experiment_id }) {
  const options = new Map([["", "Any status"], ...STATUSES.map((name) => [name, name])]);
  const filter = page.view.choice("status", "Status", options, { after: [] });
  const pages = pager(page, "v1/runs", () => ({ experiment_id, limit: 25, status: filter.value }));
  const rows = region(".scroll", (items, filtered) => {
    if (items.length) return runTable(items, { withExperiment: !experiment_id });
    return el("p.soft", filtered ? "No run has this status." : "There are no runs yet.");
  });
  const node = card(null, el(".row", el("h2.grow", "Runs"), filter), rows, pages);
  const refresh = () => pages.load((items) => rows.show(items, filter.value));
  return Object.assign(node, { refresh });
}

/** An imported or an old experiment may have a name of which nothing can be seen. */
export const nameOf = ({ id, name }) => (/[^\s\p{C}]/u.test(name) ? name : `Experiment ${id}`);
export const experimentLink = ({ experiment_id: id, experiment: name }) =>
  link(`#/experiments/${id}`, nameOf({ id, name }));
export const tags = (experiment) => experiment.tags.map((tag) => [el("span.tag", tag), " "]);
export const owner = (experiment) => experiment.owner && el("span.soft", `by ${experiment.owner}`);
