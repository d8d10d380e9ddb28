// The card that shows one figure at a time. The service says which kinds have data, and draws them.
import { download, get, Problem } from "./api.js";
import { figureOptions } from "./figure_options.js";
import { choice, count, el, empty, link, menu, region, sentence, tabs } from "./ui.js";
import { address } from "./view.js";

const FORMATS = { svg: "SVG", png: "PNG", pdf: "PDF" };

export const theme = () =>
  document.documentElement.dataset.theme ??
  (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

/**
 * `subject` names experiments or a run. Until the reader chooses, the card shows the kind `lead`
 * if that has data. `refresh` fetches the rows again. `variants` is a filter for the page to place.
 */
export function figure(page, subject, lead = "why") {
  const { view } = page;
  const options = figureOptions(view);
  const drawing = canvas(page);
  const groups = region("div", (figures, shown) => groupTabs(figures, shown, choose));
  const kinds = region("span", (figures, shown) => kindList(figures, shown, choose));
  const missing = region("div", howToGet);
  // A pair that was being compared may be among those left out.
  const variants = view.several("variant", "variants", { against: "", first: "", second: "" });
  let shown, query;
  const save = menu("Save", FORMATS, (format) =>
    download(`${shown.kind}.${format}`, `v1/figures/${shown.kind}`, { query: { ...query, format } }),
  );
  let latest = 0;

  async function draw(isCurrent) {
    const chosen = { ...subject, variant: view.all("variant") };
    const offer = await get("v1/figures", { ...chosen, best: view.get("best") });
    if (!isCurrent()) return;
    // The table's best, which a choice of this figure's classifiers must not change.
    if (view.get("best")) Object.assign(chosen, { variant: offer.chosen, best: true });
    const kindBefore = shown?.kind;
    shown = pick(offer.figures, view.get("figure"), lead);
    if (shown.kind !== kindBefore) wait();
    const offered = offer.figures.filter((one) => !one.needs || one === shown);
    groups.show(offered, shown);
    kinds.show(offered, shown);
    missing.show(offer.figures.filter((one) => one.needs && !(subject.run && one.kind === "sweep")));
    variants.show(Object.entries(offer.variants));
    if (shown.needs) return drawing.say(shown.kind, "Nothing to draw", shown.needs);

    const path = `v1/figures/${shown.kind}`;
    const onScreen = { width: view.get("width") || drawing.width(), theme: theme() };
    const asked = { ...chosen, ...options.query() };
    let spec = await get(path, { ...asked, ...onScreen });
    // Only the figure knows its names, and the service refuses a label for any other.
    asked.label = options.labels(spec.usermeta.names);
    if (asked.label.length) spec = await get(path, { ...asked, ...onScreen });
    if (!isCurrent()) return;
    options.show(shown.kind, spec.usermeta);
    if (spec.usermeta.empty) return drawing.say(shown.kind, "Nothing to draw", spec.usermeta.empty);
    await drawing.show(shown.kind, spec, isCurrent);
    query = asked;
  }

  async function refresh() {
    const turn = ++latest;
    const isCurrent = () => turn === latest && !page.left;
    try {
      await draw(isCurrent);
    } catch (error) {
      if (!isCurrent()) return;
      const wayOut =
        error.status === 422
          ? link(`#${address().path}`, "Clear the choices")
          : el("button", { onclick: redraw }, "Try again");
      drawing.say(shown?.kind, "This figure could not be drawn", error.message, wayOut);
      if (error.mayPass) throw error; // so that the page tries again by itself
    } finally {
      if (isCurrent()) save.disabled = !drawing.hasFigure();
    }
  }

  /** Takes the last kind's figure and options away, so that they are not taken for the next's. */
  function wait() {
    drawing.clear();
    options.clear();
  }

  function choose(kind) {
    wait();
    view.set({ ...options.cleared, figure: kind });
  }

  const redraw = () => page.attempt(refresh);
  view.onChange((changes) => {
    const keys = Object.keys(changes);
    const hasOption = keys.some(options.has);
    if (!hasOption && !keys.some((key) => ["figure", "variant", "best"].includes(key))) return;
    // So that a link keeps an option together with its kind.
    if (hasOption && !view.get("figure")) return view.set({ figure: shown.kind }, { replace: true });
    save.disabled = drawing.ariaBusy = true;
    return redraw();
  });
  page.onRestyle(redraw);
  save.disabled = true;
  const top = el(".row", kinds, options.pickers, el(".grow"), save);
  const node = el("section.card.stack", groups, top, drawing, options.forPaper, missing);
  return Object.assign(node, { refresh, variants });
}

/** The figure that the address names, or else the first of the usual ones that has data. */
function pick(figures, asked, lead) {
  const named = (kind) => figures.find((one) => one.kind === kind);
  return named(asked) ?? (named(lead).needs ? named("accuracy") : named(lead));
}

function groupTabs(figures, shown, choose) {
  const titles = new Map(figures.map(({ group }) => [group, group]));
  const node = tabs("Group of figures", titles, () =>
    choose(figures.find(({ group }) => group === node.value).kind),
  );
  node.value = shown.group;
  return node;
}

function kindList(figures, shown, choose) {
  const inGroup = figures.filter(({ group }) => group === shown.group);
  const titles = new Map(inGroup.map(({ kind, title }) => [kind, title]));
  const node = choice("Figure", titles, () => choose(node.value));
  node.value = shown.kind;
  return node;
}

function howToGet(figures) {
  const line = ({ title, needs }) => el("p.soft", el("b", title), `: ${needs}`);
  const summary = el("summary.soft", `How to get ${count(figures.length, "more figure")}`);
  return figures.length > 0 && el("details", summary, el(".stack", figures.map(line)));
}

/** The place of the figure, or of the words that say why there is none. */
function canvas(page) {
  const node = el(".figure", { tabIndex: 0 }); // so that keys can scroll a wide one
  let drawn, chart;

  function fill(content, kind = "", points = 0) {
    chart?.finalize();
    drawn = chart = null;
    node.replaceChildren(content);
    node.ariaBusy = false;
    node.style.minHeight = "";
    Object.assign(node.dataset, { kind, points });
  }
  node.width = () => Math.min(Math.max(node.clientWidth, 240), 2400);
  node.hasFigure = () => Boolean(chart);
  node.say = (kind, title, text, ...more) => fill(empty(title, sentence(text), ...more), kind);
  node.clear = () => {
    const height = node.clientHeight;
    fill(el(".empty", el("p", "Drawing…")));
    delete node.dataset.points;
    node.style.minHeight = `${height}px`; // or the page would jump twice
  };
  node.show = async (kind, spec, isCurrent) => {
    const key = JSON.stringify(spec);
    if (key !== drawn) {
      // Drawn apart and then swapped in, so that a live curve does not flicker.
      const next = el("div");
      const made = await embed(next, spec);
      if (!isCurrent()) return made.finalize();
      fill(next, kind, spec.datasets.rows.length);
      [drawn, chart] = [key, made];
    }
    node.ariaBusy = false;
  };
  page.onLeave(() => chart?.finalize());
  node.clear();
  // A service takes seconds to build the script. If this fails, `embed` tries again and says so.
  loadVega().catch(() => {});
  return node;
}

let failedLoads = 0;
async function loadVega() {
  try {
    // A browser remembers that an import failed, so each new try needs another address.
    await import(failedLoads ? `./vega.js?try=${failedLoads}` : "./vega.js");
  } catch {
    failedLoads += 1;
    throw new Problem(0);
  }
}

async function embed(node, spec) {
  await loadVega();
  const config = { ...spec.config, background: "transparent" };
  // A figure for a paper keeps the file's font, so that it shows what will be saved.
  if (!spec.usermeta.printed_width)
    Object.assign(config, { font: getComputedStyle(document.body).fontFamily, padding: 2 });
  // `ast` interprets Vega's expressions, which the page's security policy would not let it compile.
  const options = { actions: false, renderer: "svg", ast: true, tooltip: { theme: theme() } };
  return window.vegaEmbed(node, { ...spec, config }, options);
}
