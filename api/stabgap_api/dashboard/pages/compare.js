import { get } from "../api.js";
import { figure } from "../figure.js";
import { report } from "../report.js";
import { count, el, link, onChange, region, table } from "../ui.js";

const MOST_VALUES = 12;

export function compare(page, listed) {
  const ids = [...new Set(listed.split(",").filter(Boolean))];
  const named = ({ id, name }) => link(`#/experiments/${id}`, name);
  const names = region("p.soft", (found) => found.map((title, n) => [n > 0 && " · ", named(title)]));
  const differences = region("section.card.stack", (found, makeups) => {
    const header = (title) => [title, ...found.map((side) => [named(side), ` #${side.id}`])];
    // Code is recorded when a run starts, so an experiment that has none differs in nothing yet.
    const started = makeups.every(({ code }) => Object.keys(code).length);
    const part = (title, rows, same) =>
      rows.length ? el(".scroll", table(header(title), rows)) : el("p.soft", same);
    return [
      el("h2", "What differs"),
      part("Setting", differing(makeups.map(({ settings }) => settings)), "The settings are the same."),
      started
        ? part(
            "Code",
            differing(makeups.map(({ code }) => code)),
            "The recorded packages and plug-ins are the same.",
          )
        : el("p.soft", "The code cannot be compared: one experiment has none recorded."),
    ];
  });
  const results = report(page, ids);
  const curves = figure(page, { experiment: ids }, ["why", "accuracy"]);
  const title = el("h1", `Comparing ${count(ids.length, "experiment")}`);
  const top = el(".heading", title, el(".row", el(".grow", names), curves.variants));
  page.show("Comparison", top, results.verdict, differences, curves, results);

  const [ended, moved] = [onChange(), onChange()];
  const each = (tail, query) =>
    Promise.all(ids.map((id) => get(`v1/experiments/${id}${tail}`, query)));
  page.poll(async () => {
    const found = await each("", { with_runs: false });
    const titles = found.map(({ id, name }) => ({ id, name }));
    names.show(titles);
    await Promise.all([
      moved(found, curves.refresh),
      ended(
        found.map(({ counts }) => counts),
        async () => {
          differences.show(titles, await each("/settings"));
          await results.refresh();
        },
      ),
    ]);
  });
}

/** A row for each key whose values are not the same in all of `sides`. */
function differing(sides) {
  const maps = sides.map((side) => new Map(Object.entries(side)));
  const keys = [...new Set(maps.flatMap((map) => [...map.keys()]))].sort();
  const cell = (values) =>
    el(
      ".label",
      values.length ? values.slice(0, MOST_VALUES).join(", ") : "–",
      values.length > MOST_VALUES && el("span.soft", ` and ${values.length - MOST_VALUES} more`),
    );
  return keys
    .map((key) => [key, maps.map((map) => map.get(key) ?? [])])
    .filter(([, each]) => new Set(each.map((values) => JSON.stringify(values.toSorted()))).size > 1)
    .map(([key, each]) => [el("code", key), ...each.map(cell)]);
}
