import { download, get } from "./api.js";
import { choice, el, empty, menu, region, sentence, tabs } from "./ui.js";

const NAMES = {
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
const BY_TASK = ["accuracy", "layers", "steps", "confusion", "cka"];
const TASK_AWARE = ["accuracy", "average", "seen", "matrix", "steps", "boundary", "sweep"];

// Not awaited here: a service takes seconds to build it, and pages need not wait for that.
const vega = import("./vega.js");

export const theme = () =>
  document.documentElement.dataset.theme ??
  (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

/**
 * A card with any of the service's figures, chosen by tabs or, if `compact`, from a list.
 * Its `refresh` fetches the rows again.
 */
export function figure(page, subject, first, { compact = false } = {}) {
  const redraw = () => page.attempt(refresh);
  const names = Object.entries(NAMES).filter(([name]) => !(subject.run && name === "sweep"));
  const kind = (compact ? choice : tabs)("Figure", new Map(names), redraw);
  kind.value = first;
  const task = el("input", {
    type: "number",
    min: 1,
    max: 100_000,
    placeholder: "Task",
    ariaLabel: "Task",
    onchange: redraw,
  });
  const aware = el("input", { type: "checkbox", onchange: redraw });
  const awareLabel = el("label.soft", aware, " task-aware");
  const picker = (label, all, other) =>
    region("span", (options) => {
      const items = new Map([["", all], ...options.map((name) => [name, other + name])]);
      return options.length > 1 && choice(label, items, redraw);
    });
  const variants = picker("Variant", "All variants", "");
  const keys = picker("Swept setting", "First swept setting", "against ");
  const canvas = el(".figure", el(".empty", el("p", "Drawing…")));
  const query = () => ({
    ...subject,
    task: task.hidden || !task.validity.valid ? null : task.value,
    task_aware: !awareLabel.hidden && aware.checked,
    variant: kind.value === "sweep" ? null : variants.firstChild?.value,
    key: kind.value === "sweep" ? keys.firstChild?.value : null,
  });
  const save = menu("Save", { svg: "SVG", png: "PNG", pdf: "PDF" }, (format) =>
    download(`${kind.value}.${format}`, `v1/figures/${kind.value}`, {
      query: { ...query(), format },
    }),
  );
  const [byVariant, byKey] = [el("span", variants), el("span", keys)];
  let drawn, view;
  let latest = 0;

  async function refresh() {
    task.hidden = !BY_TASK.includes(kind.value);
    awareLabel.hidden = !TASK_AWARE.includes(kind.value);
    const turn = ++latest;
    const width = Math.min(Math.max(canvas.clientWidth, 240), 2400);
    const spec = await get(`v1/figures/${kind.value}`, { ...query(), width, theme: theme() });
    const key = JSON.stringify([kind.value, spec]);
    if (turn !== latest || key === drawn || page.left) return;
    variants.show(spec.usermeta.variants);
    keys.show(spec.usermeta.swept);
    byVariant.hidden = kind.value === "sweep" || variants.hidden;
    byKey.hidden = kind.value !== "sweep" || keys.hidden;
    const points = spec.datasets.rows.length;
    // Drawn apart and then swapped in, so that a live curve does not flicker.
    const next = points ? el("div") : empty("Nothing to draw", sentence(spec.usermeta.empty));
    const made = points ? await embed(next, spec) : null;
    if (turn !== latest || page.left) return made?.finalize();
    view?.finalize();
    [drawn, view] = [key, made];
    canvas.replaceChildren(next);
    Object.assign(canvas.dataset, { points, kind: kind.value });
    save.disabled = !points;
  }

  page.onRestyle(redraw);
  page.onLeave(() => view?.finalize());
  const options = el(
    ".row",
    compact && kind,
    byVariant,
    byKey,
    task,
    awareLabel,
    el(".grow"),
    save,
  );
  return Object.assign(el("section.card.stack", !compact && kind, options, canvas), { refresh });
}

async function embed(node, spec) {
  await vega;
  const font = getComputedStyle(document.body).fontFamily;
  const own = { ...spec, config: { ...spec.config, font, background: "transparent", padding: 2 } };
  // `ast` interprets Vega's expressions, which the page's security policy would not let it compile.
  const options = { actions: false, renderer: "svg", ast: true, tooltip: { theme: theme() } };
  return window.vegaEmbed(node, own, options);
}
