import { owner, pager, progressOf, tags, tally } from "../parts.js";
import { card, el, empty, link, region, status, table, when } from "../ui.js";

export function experiments(page) {
  const { view } = page;
  const search = el("input", {
    type: "search",
    placeholder: "Search",
    ariaLabel: "Search",
    maxLength: 200,
    title: "An id, or part of a name, tag, note, owner, method or data set",
    value: view.get("search"),
    oninput: () => view.set({ search: search.value, after: [] }, { replace: true }),
  });
  const compare = el(
    "button",
    {
      title: "Tick two or more experiments",
      onclick: () => (location.hash = `#/compare/${view.all("chosen").join(",")}`),
    },
    "Compare",
  );
  const enable = () => (compare.disabled = view.all("chosen").length < 2);
  view.onChange(enable);
  enable();
  const pages = pager(page, "v1/experiments", () => ({ limit: 25, search: search.value.trim() }));
  const tick = ({ id, name }) =>
    el("input", {
      type: "checkbox",
      checked: view.all("chosen").includes(String(id)),
      ariaLabel: `Choose ${name}`,
      onchange: () => view.toggle("chosen", String(id), { replace: true }),
    });
  const body = region(".scroll.whole.overview", (items, searching) => {
    if (!items.length && searching)
      return empty("No match", "No experiment has that id, name, tag, note, owner, method or data set.");
    if (!items.length) {
      const text =
        "Every run scores the same weights with the head and a nearest-mean classifier, so you see how much forgetting is the head's. The demo takes seconds.";
      return empty(
        "No experiments yet",
        text,
        el("a.button.primary", { href: "#/new" }, "Run the demo"),
      );
    }
    const rows = items.map((experiment) => [
      tick(experiment),
      el("span.soft", experiment.id),
      el(
        ".label",
        link(`#/experiments/${experiment.id}`, el("b", experiment.name)),
        " ",
        tags(experiment),
        owner(experiment),
      ),
      status(experiment.status),
      progressOf(experiment),
      el(".note.soft", tally(experiment.counts)),
      el("span.soft", when(experiment.created_at)),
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
