import { request } from "../api.js";
import { action, answerTo, card, choice, count, el, table, type } from "../ui.js";

const DRAFT = "stabgap-draft";
const REPLACED = "stabgap-replaced-drafts";
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export async function submit(page) {
  const { items } = await page.insist("v1/recipes");
  const texts = new Map(items.map((recipe) => [recipe.name, recipe.text]));
  const from = /^\d+$/.test(page.view.get("from")) && page.view.get("from");
  const old = from && (await page.insist(`v1/experiments/${from}`));
  const { code, git_commit, git_dirty } = old || {};
  // The same text sent again, by a second click or after a lost answer, is the same experiment.
  let key = newKey();
  const editor = el("textarea", {
    rows: 18,
    spellcheck: false,
    ariaLabel: "Spec",
    value: sessionStorage.getItem(DRAFT) ?? texts.get("demo"),
    oninput: () => {
      sessionStorage.setItem(DRAFT, editor.value);
      key = newKey();
    },
  });
  const replaced = JSON.parse(sessionStorage.getItem(REPLACED) ?? "[]");
  const isOwn = (text) => text.trim() && ![...texts.values()].includes(text);
  const replace = (text, keep) => {
    if (isOwn(editor.value)) replaced[keep](editor.value);
    sessionStorage.setItem(REPLACED, JSON.stringify(replaced));
    restore.hidden = !replaced.length;
    type(editor, text);
  };
  const restore = el(
    "button",
    { hidden: !replaced.length, onclick: () => replace(replaced.pop(), "unshift") },
    "Bring my draft back",
  );
  const recipes = choice(
    "Recipe",
    new Map([["", "Start from a recipe…"], ...items.map(({ name }) => [name, name])]),
    () => recipes.value && replace(texts.get(recipes.value), "push"),
  );
  editor.addEventListener("input", () => {
    if (editor.value !== texts.get(recipes.value)) recipes.value = "";
  });
  // Only once, so that a reload keeps what was typed since.
  if (old && !page.view.get("filled")) {
    replace(await (await request(`v1/experiments/${from}/spec`)).text(), "push");
    page.view.set({ filled: "yes" }, { replace: true });
  }
  const outcome = answerTo(editor, ".stack", "spec");

  const send = (dry_run) => async () => {
    const body = editor.value;
    try {
      const query = { dry_run, code, git_commit, git_dirty };
      const options = { method: "POST", body, query, headers: { "Idempotency-Key": key } };
      const found = await (await request("v1/experiments", options)).json();
      if (!dry_run) return void (location.hash = `#/experiments/${found.id}`);
      const rows = found.runs.slice(0, 200).map((run) => [run.variant, run.seed]);
      outcome.show(
        body,
        el("p.verdict", `The spec is valid: ${count(found.runs.length, "run")}.`),
        el(".scroll", table(["Variant", "Seed"], rows)),
      );
    } catch (error) {
      outcome.show(body, el("pre.error", error.message));
    }
  };
  const buttons = [action("Submit", send(false), ".primary"), action("Check", send(true))];
  const installed = el(".scroll", el("p.soft", "Loading…"));
  const kind = page.view.choice("catalog", "Catalog", {
    methods: "Methods",
    datasets: "Data sets",
    scenarios: "Scenarios",
    backbones: "Backbones",
    classifiers: "Classifiers",
    metrics: "Metrics",
    optimizers: "Optimisers",
  });
  page.show(
    "New experiment",
    el("h1", "New experiment"),
    el(
      ".columns",
      card(
        null,
        el(".row", el("h2.grow", "Spec, as YAML or JSON"), restore, recipes),
        editor,
        code && el("p.soft", `It runs the code that is stored with experiment ${from}.`),
        el(".row", buttons.map((button) => page.writing(button))),
        outcome,
      ),
      card(null, el(".row", el("h2.grow", "Installed"), kind), installed),
    ),
  );
  const catalog = await page.insist("v1/catalog");
  const list = () => {
    const rows = catalog[kind.value || "methods"].map((item) => [
      el("code", item.name),
      [item.summary, el("p.soft", el("code", Object.keys(item.options).join(", ")))],
    ]);
    installed.replaceChildren(table(["Name", "What it is, and its options"], rows));
  };
  page.view.onChange(list);
  list();
}
