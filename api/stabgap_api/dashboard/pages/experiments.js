import { get, request } from "../api.js";
import { figure } from "../figure.js";
import { controls, pager, progressOf, runTable, specCard, tally } from "../parts.js";
import { report } from "../report.js";
import {
  action,
  card,
  choice,
  count,
  el,
  empty,
  isActive,
  link,
  onChange,
  region,
  status,
  table,
  when,
} from "../ui.js";

const tags = (experiment) => experiment.tags.map((tag) => [el("span.tag", tag), " "]);

export function list(page) {
  const chosen = new Set();
  const search = el("input", {
    type: "search",
    placeholder: "Search names and tags",
    ariaLabel: "Search",
    maxLength: 200,
  });
  const compare = el(
    "button",
    {
      disabled: true,
      title: "Tick two or more experiments",
      onclick: () => (location.hash = `#/compare/${[...chosen].join(",")}`),
    },
    "Compare",
  );
  const pages = pager(page, "v1/experiments", () => ({ limit: 25, search: search.value }));
  search.oninput = pages.rewind;

  function tick({ id, name }) {
    const onchange = () => {
      chosen.delete(id) || chosen.add(id);
      compare.disabled = chosen.size < 2;
    };
    return el("input", {
      type: "checkbox",
      checked: chosen.has(id),
      ariaLabel: `Choose ${name}`,
      onchange,
    });
  }
  const body = region(".scroll.whole.overview", (items, searching) => {
    if (!items.length && searching)
      return empty("No match", "No experiment has that in its name or tags.");
    if (!items.length) {
      const text =
        "Every run scores the same weights with the head and a nearest-mean classifier, so you see how much forgetting is the head's. The demo takes seconds.";
      return empty(
        "No experiments yet",
        text,
        el("a.button.primary", { href: "#/new" }, "Run the demo"),
      );
    }
    const rows = items.map((own) => [
      tick(own),
      el("span.soft", own.id),
      el(".label", link(`#/experiments/${own.id}`, el("b", own.name)), " ", tags(own)),
      status(own.status),
      progressOf(own),
      el(".note.soft", tally(own.counts)),
      el("span.soft", when(own.created_at)),
    ]);
    return table(["", "Id", "Name", "Status", "Progress", "Runs", "Created"], rows, (n) => n === 6);
  });
  page.show(
    "Experiments",
    el(".row", el("h1.grow", "Experiments"), search, compare),
    card(null, body, pages),
  );
  page.poll(() => pages.load((items) => body.show(items, Boolean(search.value))));
}

export function one(page, id) {
  const path = `v1/experiments/${id}`;
  const remove = async () => {
    if (!confirm("Delete this experiment, with its rows and files?")) return;
    await page.stopFor(() => request(path, { method: "DELETE" })); // or it would poll what is gone
    location.hash = "#/";
  };
  const head = region(".row", (own, can) => [
    el("h1", own.name),
    status(own.status),
    el("span.grow", tags(own)),
    controls(page, path, can),
    action("Delete", remove),
  ]);
  const state = region(".stack", (own) => [
    el("p.soft", `Experiment ${own.id} · ${when(own.created_at)} · ${tally(own.counts)}`),
    isActive(own) && progressOf(own),
  ]);
  const names = ["queued", "running", "succeeded", "failed", "cancelled"];
  const filter = choice(
    "Status",
    new Map([["", "Any status"], ...names.map((name) => [name, name])]),
  );
  const pages = pager(page, "v1/runs", () => ({
    experiment_id: id,
    limit: 25,
    status: filter.value,
  }));
  filter.onchange = pages.rewind;
  const runs = region(".scroll.whole", (items) =>
    items.length ? runTable(items) : el("p.soft", "No run has this status."),
  );
  const spec = region("div", (posted) => specCard("Spec as posted", posted));
  const results = report(page, [id]);
  const curves = figure(page, { experiment: id }, "accuracy");
  const runsCard = card(null, el(".row", el("h2.grow", "Runs"), filter), runs, pages);
  const failure = region(
    "section.card.stack.error",
    (failed, [first]) =>
      first && [
        el("h2", `${count(failed, "run")} failed`),
        el("pre", link(`#/runs/${first.id}`, `Run ${first.id}`), `: ${first.reason}`),
      ],
  );
  const top = el(".heading", head, state);
  page.show(`Experiment ${id}`, top, failure, results.verdict, curves, results, runsCard, spec);

  const [ended, moved] = [onChange(), onChange()];
  page.poll(async () => {
    const own = await get(path, { with_runs: false });
    const { counts } = own;
    head.show(
      { name: own.name, status: own.status, tags: own.tags },
      { active: isActive(own), stopped: counts.failed + counts.cancelled > 0 },
    );
    state.show(own);
    spec.show(own.spec);
    await Promise.all([
      pages.load(runs.show),
      moved(own, curves.refresh),
      ended(counts, async () => {
        const failed = await get("v1/runs", { experiment_id: id, status: "failed", limit: 1 });
        failure.show(counts.failed, failed.items);
        await results.refresh();
      }),
    ]);
  });
}

export function compare(page, listed) {
  const ids = listed.split(",");
  const names = region("p.soft", (found) =>
    found.map((own, n) => [
      n ? el("span", " · ") : null,
      link(`#/experiments/${own.id}`, own.name),
    ]),
  );
  const results = report(page, ids);
  const curves = figure(page, { experiment: ids }, "accuracy");
  const top = el(".heading", el("h1", `Comparing ${count(ids.length, "experiment")}`), names);
  page.show("Comparison", top, results.verdict, curves, results);
  const [ended, moved] = [onChange(), onChange()];
  page.poll(async () => {
    const found = await Promise.all(
      ids.map((id) => get(`v1/experiments/${id}`, { with_runs: false })),
    );
    names.show(found.map(({ id, name }) => ({ id, name })));
    const counts = found.map((own) => own.counts);
    await Promise.all([moved(found, curves.refresh), ended(counts, results.refresh)]);
  });
}
