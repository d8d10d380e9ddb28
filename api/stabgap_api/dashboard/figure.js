import { download, get } from "./api.js";
import { action, choice, el, empty } from "./ui.js";

const NAMES = {
  accuracy: "Accuracy on one task",
  average: "Average accuracy",
  gap: "Stability gap",
  ltb: "Latest-task bias",
  steps: "Update by update",
  confusion: "Task confusion",
  loss: "Training loss",
  sweep: "Against the swept setting",
  probe: "Probe accuracy",
  "probe-tasks": "Probe accuracy by task",
  cka: "CKA by layer",
  tsne: "t-SNE",
};
const ANALYSE = "Choose Analyse on a finished run, or add it to the spec's analysis list.";
const NEEDS = {
  steps: "Set evaluation.first_steps in the spec. It starts with the second task.",
  sweep: "It needs a sweep with a run that has succeeded.",
  probe: ANALYSE,
  "probe-tasks": ANALYSE,
  cka: ANALYSE,
  tsne: ANALYSE,
};
const BY_TASK = ["accuracy", "steps", "confusion", "cka"];
const TASK_AWARE = ["accuracy", "average", "steps", "sweep"];

export const theme = () =>
  document.documentElement.dataset.theme ??
  (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

/** A card with any of the service's figures. Its `refresh` fetches the rows again. */
export function figure(page, subject, first) {
  const redraw = () => page.attempt(refresh);
  const kind = choice("Figure", NAMES, redraw);
  kind.value = first;
  const task = el("input", {
    type: "number",
    min: 1,
    placeholder: "Task",
    ariaLabel: "Task",
    onchange: redraw,
  });
  const aware = el("input", { type: "checkbox", onchange: redraw });
  const awareLabel = el("label.soft", aware, " task-aware");
  const canvas = el(".figure");
  const query = () => ({
    ...subject,
    task: task.hidden || !task.validity.valid ? null : task.value,
    task_aware: !awareLabel.hidden && aware.checked,
  });
  const saves = ["svg", "png", "pdf"].map((format) => {
    const save = () =>
      download(`${kind.value}.${format}`, `v1/figures/${kind.value}`, {
        query: { ...query(), format },
      });
    return action(format.toUpperCase(), save, ".quiet");
  });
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
    const points = spec.datasets.rows.length;
    // Drawn apart and then swapped in, so that a live curve does not flicker.
    const next = points
      ? el("div")
      : empty("Nothing to draw yet", NEEDS[kind.value] ?? "Rows appear as training reaches them.");
    // `ast` interprets Vega's expressions, which the page's security policy would not let it compile.
    const made = points
      ? await window.vegaEmbed(next, spec, {
          actions: false,
          renderer: "svg",
          ast: true,
          tooltip: { theme: theme() },
        })
      : null;
    if (turn !== latest) return made?.finalize();
    view?.finalize();
    [drawn, view] = [key, made];
    canvas.replaceChildren(next);
    canvas.dataset.points = points;
    for (const save of saves) save.hidden = !points;
  }

  page.onRestyle(redraw);
  page.onLeave(() => view?.finalize());
  const controls = el(".row", kind, task, awareLabel, el(".grow"), el("span", saves));
  return Object.assign(el("section.card.stack", controls, canvas), { refresh });
}
