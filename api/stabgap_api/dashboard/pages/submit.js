import { ask, get, kept, request } from "../api.js";
import {
  action,
  answerTo,
  card,
  choice,
  count,
  duration,
  el,
  link,
  table,
  type,
  withCode,
} from "../ui.js";

const MOST_VARIANTS = 50;
const UNANSWERED =
  "The service did not answer, so the experiment may not have been made. Submit again: this " +
  "spec will not be queued twice.";

export async function submit(page) {
  const from = /^\d+$/.test(page.view.get("from")) ? page.view.get("from") : "";
  const { items } = await get("v1/recipes");
  const texts = new Map(items.map((recipe) => [recipe.name, recipe.text]));
  const { code, git_commit, git_dirty, spec } = from ? await toRerun(from) : {};
  if (page.left) return;
  const start = spec ?? texts.get("demo");

  // Each address has its own draft, so a rerun shows no spec but its experiment's.
  const draft = kept.get(`draft ${from}`) ?? { text: start, replaced: [] };
  const keep = (changes) => kept.set(`draft ${from}`, Object.assign(draft, changes));
  const editor = el("textarea", {
    rows: 18,
    spellcheck: false,
    ariaLabel: "Spec",
    value: draft.text,
    oninput: () => {
      keep({ text: editor.value });
      restore.hidden = !draft.replaced.length;
      if (editor.value !== texts.get(recipes.value)) recipes.value = "";
    },
  });
  const wasTyped = (text) => text.trim() && text !== start && ![...texts.values()].includes(text);
  const replace = (text) => {
    if (wasTyped(editor.value)) draft.replaced.push(editor.value);
    type(editor, text);
  };
  // What it replaces goes to the far end, so that each click brings an older draft.
  const bringBack = () => {
    if (wasTyped(editor.value)) draft.replaced.unshift(editor.value);
    type(editor, draft.replaced.pop());
    editor.focus();
  };
  const restore = action("Bring my draft back", bringBack);
  restore.hidden = !draft.replaced.length;
  const recipes = choice(
    "Recipe",
    new Map([["", "Start from a recipe…"], ...items.map(({ name }) => [name, name])]),
    () => recipes.value && replace(texts.get(recipes.value)),
  );
  if (from && !page.isReturn) replace(start);

  const outcome = answerTo(editor, ".stack", "spec");
  const send = (body, query, headers) =>
    ask("v1/experiments", {
      method: "POST",
      body,
      query: { code, git_commit, git_dirty, ...query },
      headers,
    });
  const check = async () => {
    const text = editor.value;
    await send(text, { dry_run: true }).then(
      (found) => outcome.show(text, checked(found)),
      (error) => outcome.show(text, el("pre.error", error.message)),
    );
  };
  const queue = async () => {
    const text = editor.value;
    // One text has one key, and so makes one experiment: from this entry of the browser's history
    // always, and from a later visit too if no answer came.
    const earlier = [history.state?.sent, draft.unanswered].find((sent) => sent?.text === text);
    const sent = earlier ?? { text, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
    history.replaceState({ sent }, "");
    keep({ unanswered: sent });
    try {
      const { id } = await send(text, {}, { "Idempotency-Key": sent.key });
      if (page.left) return;
      keep({ unanswered: null });
      location.hash = `#/experiments/${id}`;
    } catch (error) {
      if (page.left) throw error; // for the banner, since the editor is gone
      outcome.show(text, el("pre.error", error.unanswered ? UNANSWERED : error.message));
    }
  };
  const buttons = [
    page.writing(action("Submit", queue, ".primary")),
    page.writing(action("Check", check)),
  ];
  const source = link(`#/experiments/${from}`, `experiment ${from}`);
  const hint = from
    ? ["This starts from ", source, code && ", and runs its stored code", "."]
    : withCode("To change only part of a recipe, begin with `extends: NAME`.");
  const top = el(".row", el("h2.grow", "Spec, as YAML or JSON"), restore, recipes);
  const form = el(
    "section.card.stack.pinned",
    top,
    editor,
    el("p.soft", hint),
    el(".row", buttons),
    outcome,
  );
  page.show(
    "New experiment",
    el("h1", "New experiment"),
    el(".columns", form, catalogCard(page, items)),
  );
}

async function toRerun(id) {
  const experiment = await get(`v1/experiments/${id}`, { with_runs: false });
  return { ...experiment, spec: await (await request(`v1/experiments/${id}/spec`)).text() };
}

/** What a dry run found: a row for each variant, since all have the same seeds. */
function checked({ runs, estimate, warnings }) {
  const variants = runs.filter((run) => run.seed === runs[0].seed);
  const seeds = runs.length / variants.length;
  const rows = variants
    .slice(0, MOST_VARIANTS)
    .map(({ variant, spec }) => [
      el(".label", variant),
      spec.method?.name ?? "a command",
      spec.data?.name ?? "–",
      spec.model?.backbone ?? "–",
    ]);
  const sum =
    runs.length > 1 &&
    ` That is ${count(variants.length, "variant")} with ${count(seeds, "seed")}.`;
  const which = estimate.runs < runs.length ? `${estimate.runs} of them take` : "it takes";
  return el(
    ".stack",
    el("p.verdict", `The spec is valid: ${count(runs.length, "run")}.`, sum),
    warnings.map((warning) => el("p.warning", withCode(warning))),
    estimate.runs > 0 &&
      el(
        "p.soft",
        `Going by similar runs, ${which} about ${duration(estimate.seconds)}, one run at a time.`,
      ),
    el(".scroll", table(["Variant", "Method", "Data", "Backbone"], rows)),
    variants.length > rows.length && el("p.soft", `These are the first ${rows.length} variants.`),
  );
}

function catalogCard(page, recipes) {
  const installed = el(".scroll", el("p.soft", "Loading…"));
  const kind = page.view.choice("catalog", "Catalog", {
    methods: "Methods",
    datasets: "Data sets",
    scenarios: "Scenarios",
    backbones: "Backbones",
    classifiers: "Classifiers",
    metrics: "Metrics",
    optimizers: "Optimisers",
    recipes: "Recipes",
  });
  page.attempt(async () => {
    const catalog = { ...(await get("v1/catalog")), recipes };
    const list = () => {
      const rows = catalog[kind.value || "methods"].map((item) => [
        el("code", item.name),
        [
          withCode(item.summary),
          el("p.soft", el("code", Object.keys(item.options ?? {}).join(", "))),
        ],
      ]);
      installed.replaceChildren(table(["Name", "What it is, and any options"], rows));
    };
    page.view.onChange(list);
    list();
  });
  return card(null, el(".row", el("h2.grow", "Installed"), kind), installed);
}
