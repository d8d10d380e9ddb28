import { download, get } from "./api.js";
import { choice, el, empty, menu, region, sentence, tabs } from "./ui.js";

const NAMES = {
  why: "Why it falls",
  accuracy: "Task accuracy",
  average: "Average accuracy",
  seen: "After each task",
  matrix: "Task by task",
  gap: "Stability gap",
  layers: "By layer",
  ltb: "Latest-task bias",
  steps: "By update",
  boundary: "At the switches",
  confusion: "Confusion",
  loss: "Loss",
  scalars: "Scalars",
  sweep: "Sweep",
  probe: "Probe",
  "probe-tasks": "Probe by task",
  cka: "CKA",
  tsne: "t-SNE",
};
const VIEWS = { "": "What would bring it back", cause: "Which change did it" };
const KEYS = ["figure", "task", "aware", "key", "classifier", "cadence", "view"];
const BY_TASK = ["why", "accuracy", "layers", "steps", "boundary", "confusion", "cka"];
const TASK_AWARE = ["accuracy", "average", "seen", "matrix", "steps", "boundary", "sweep"];

// Not awaited here: a service takes seconds to build it, and pages need not wait for that.
const vega = import("./vega.js");

export const theme = () =>
  document.documentElement.dataset.theme ??
  (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

/**
 * A card with any of the service's figures, chosen by tabs. One that shares its page with another
 * has a `side`, which comes before its keys in the view, and a list in place of the tabs.
 * Until one is chosen, it shows the first of the kinds `usual` that has something to draw.
 * `refresh` fetches the rows again. `variants` is a filter for the page to place.
 */
export function figure(page, subject, usual, side = "") {
  const { view } = page;
  const [FIGURE, TASK, AWARE, KEY, CLASSIFIER, CADENCE, VIEW] = KEYS.map((key) => side + key);
  const names = new Map(Object.entries(NAMES));
  if (subject.run) names.delete("sweep");
  const kind = (side ? choice : tabs)("Figure", names, () =>
    // Each kind has its own options.
    view.set({ [FIGURE]: kind.value, [KEY]: "", [CLASSIFIER]: [], [CADENCE]: "", [VIEW]: "" }),
  );
  kind.value = names.has(view.get(FIGURE)) ? view.get(FIGURE) : usual.at(-1);
  const numbers = { type: "number", min: 1, max: 100_000 };
  const task = view.input(TASK, { ...numbers, placeholder: "Task", ariaLabel: "Task" });
  const aware = el("input", {
    type: "checkbox",
    checked: Boolean(view.get(AWARE)),
    onchange: () => view.set({ [AWARE]: aware.checked && "yes" }),
  });
  const awareLabel = el("label.soft", aware, " task-aware");
  const picker = (key, label, unchosen, before) =>
    region("span", (options) => {
      const items = new Map([["", unchosen], ...options.map((name) => [name, before + name])]);
      return options.length > 1 && view.choice(key, label, items);
    });
  const swept = picker(KEY, "Swept setting", "First swept setting", "against ");
  const scalars = picker(KEY, "Scalar", "All scalars", "");
  const cadences = picker(CADENCE, "Series", "Usual series", "by ");
  const views = region(
    "span",
    (options) => options.includes("cause") && view.choice(VIEW, "View", VIEWS),
  );
  const classifiers = view.several(CLASSIFIER, "classifiers");
  // A pair that was being compared may be among those left out.
  const variants = view.several("variant", "variants", { against: "", first: "", second: "" });
  const canvas = el(".figure", el(".empty", el("p", "Drawing…")));
  const query = (name) => ({
    ...subject,
    task: BY_TASK.includes(name) && task.validity.valid ? task.value : null,
    task_aware: TASK_AWARE.includes(name) && aware.checked,
    variant: view.all("variant"),
    key: view.get(KEY),
    classifier: view.all(CLASSIFIER),
    cadence: view.get(CADENCE),
    view: view.get(VIEW),
  });
  const save = menu("Save", { svg: "SVG", png: "PNG", pdf: "PDF" }, (format) =>
    download(`${kind.value}.${format}`, `v1/figures/${kind.value}`, {
      query: { ...query(kind.value), format },
    }),
  );
  let drawn, chart;
  let latest = 0;

  async function refresh() {
    const turn = ++latest;
    const width = Math.min(Math.max(canvas.clientWidth, 240), 2400);
    const chosen = KEYS.some((key) => view.get(side + key));
    let name, spec;
    for (name of chosen ? [kind.value] : usual) {
      spec = await get(`v1/figures/${name}`, { ...query(name), width, theme: theme() });
      if (spec.datasets.rows.length) break;
    }
    if (turn !== latest || page.left) return;
    kind.value = name;
    task.hidden = !BY_TASK.includes(name);
    awareLabel.hidden = !TASK_AWARE.includes(name);
    const key = JSON.stringify([name, spec]);
    if (key === drawn) return void (canvas.ariaBusy = false);
    const offered = spec.usermeta;
    variants.show(offered.variants);
    swept.show(kind.value === "sweep" ? offered.swept : []);
    scalars.show(offered.scalars);
    views.show(offered.views);
    cadences.show(offered.cadences, kind.value);
    classifiers.show(offered.classifiers, kind.value);
    const points = spec.datasets.rows.length;
    // Drawn apart and then swapped in, so that a live curve does not flicker.
    const next = points ? el("div") : empty("Nothing to draw", sentence(offered.empty));
    const made = points ? await embed(next, spec) : null;
    if (turn !== latest || page.left) return made?.finalize();
    chart?.finalize();
    [drawn, chart] = [key, made];
    canvas.replaceChildren(next);
    canvas.ariaBusy = false;
    Object.assign(canvas.dataset, { points, kind: kind.value });
    save.disabled = !points;
  }

  const redraw = () => page.attempt(refresh);
  view.onChange((changes) => {
    const chosen = KEYS.some((key) => side + key in changes);
    if (!chosen && !("variant" in changes)) return;
    // So that a link keeps an option together with its kind.
    if (chosen && !view.get(FIGURE)) return view.set({ [FIGURE]: kind.value }, { replace: true });
    canvas.ariaBusy = true;
    return redraw();
  });
  page.onRestyle(redraw);
  page.onLeave(() => chart?.finalize());
  const pickers = [views, classifiers, cadences, swept, scalars, task, awareLabel];
  const options = el(".row", side && kind, pickers, el(".grow"), save);
  const node = el("section.card.stack", !side && kind, options, canvas);
  return Object.assign(node, { refresh, variants });
}

async function embed(node, spec) {
  await vega;
  const font = getComputedStyle(document.body).fontFamily;
  const themed = { ...spec, config: { ...spec.config, font, background: "transparent", padding: 2 } };
  // `ast` interprets Vega's expressions, which the page's security policy would not let it compile.
  const options = { actions: false, renderer: "svg", ast: true, tooltip: { theme: theme() } };
  return window.vegaEmbed(node, themed, options);
}
