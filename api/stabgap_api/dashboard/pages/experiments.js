import { kept } from "../api.js";
import { nameOf, owner, pager, progressOf, tags, tally } from "../parts.js";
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
  const follow = () => {
    compare.disabled = view.all("chosen").length < 2;
    kept.set("list", location.hash || "#/");
  };
  view.onChange(follow);
  follow();
  const pages = pager(page, "v1/experiments", () => ({ limit: 25, search: search.value.trim() }));
  const tick = (experiment) =>
    el("input", {
      type: "checkbox",
      checked: view.all("chosen").includes(String(experiment.id)),
      ariaLabel: `Choose ${nameOf(experiment)}`,
      onchange: () => view.toggle("chosen", String(experiment.id), { replace: true }),
    });
  const body = region(".scroll.overview", (items, searching) => {
    if (!items.length && searching)
      return empty(
        "No match",
        "No experiment has that id, name, tag, note, owner, method or data set.",
      );
    if (!items.length) {
      const text =
        "An experiment shows how far accuracy falls when a new task begins, why, and what would bring it back. The demo takes seconds.";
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
        link(`#/experiments/${experiment.id}`, el("b", nameOf(experiment))),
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

/** Goes from a deleted experiment to the list as it was last seen. Back skips the experiment. */
export function returnToList(deleted) {
  const query = new URLSearchParams(kept.get("list")?.split("?")[1]);
  query.delete("chosen", deleted);
  // With a state, this counts as a return, which restores the scroll position.
  history.replaceState({}, "", query.size ? `#/?${query}` : "#/");
  dispatchEvent(new HashChangeEvent("hashchange"));
}
