import { get } from "../api.js";
import { figure } from "../figure.js";
import { report } from "../report.js";
import { count, el, link, onChange, region } from "../ui.js";

export function compare(page, listed) {
  const ids = [...new Set(listed.split(",").filter(Boolean))];
  const links = region("p.grow", (titles) =>
    titles.map(({ id, name }, place) => [
      place > 0 && " · ",
      link(`#/experiments/${id}`, `${name} (experiment ${id})`),
    ]),
  );
  const results = report(page, ids);
  const curves = figure(page, { experiment: ids });
  const title = el("h1", `Comparing ${count(ids.length, "experiment")}`);
  const top = el(".heading", title, el(".row", links, curves.variants));
  page.show("Comparison", top, results.verdict, results.contrast, curves, results);

  const [moved, endedOrRenamed] = [onChange(), onChange()];
  page.poll(async () => {
    const found = await Promise.all(
      ids.map((id) => get(`v1/experiments/${id}`, { with_runs: false })),
    );
    links.show(found.map(({ id, name }) => ({ id, name })));
    const states = found.map(({ name, counts }) => [name, counts]);
    await Promise.all([moved(found, curves.refresh), endedOrRenamed(states, results.refresh)]);
  });
}
