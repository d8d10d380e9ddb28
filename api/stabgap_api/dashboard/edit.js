import { get, request } from "./api.js";
import { action, card, el, focusOn, region } from "./ui.js";

/** A form for an experiment's name, tags and notes. It is hidden until `open()`. */
export function labelsEditor(page, path) {
  const inputs = {
    name: el("input", { maxLength: 200, required: true }),
    // One on each line, since a tag may hold commas and spaces.
    tags: el("textarea", { rows: 2 }),
    notes: el("textarea", { rows: 4, maxLength: 10_000 }),
  };
  const fields = Object.keys(inputs);
  const valueOf = (field) => {
    if (field !== "tags") return inputs[field].value;
    return [...new Set(inputs.tags.value.split("\n").map((tag) => tag.trim()))].filter(Boolean);
  };
  const textOf = (value) => [value ?? ""].flat().join("\n");
  // The experiment as it was when the form was filled, and what each input held then.
  let stored;
  const filled = {};
  const edited = () => fields.filter((field) => inputs[field].value !== filled[field]);

  async function fill(replaced) {
    stored = await get(path, { with_runs: false });
    for (const field of replaced) {
      inputs[field].value = textOf(stored[field]);
      filled[field] = inputs[field].value;
    }
  }

  /** Sends only what was edited. The service refuses if someone else has changed that too. */
  async function save() {
    const [changed, was] = [edited(), stored];
    const pick = (read) => Object.fromEntries(changed.map((field) => [field, read(field)]));
    const body = JSON.stringify({ ...pick(valueOf), was: pick((field) => was[field]) });
    try {
      await request(path, { method: "PATCH", body });
    } catch (error) {
      if (error.status !== 409) throw error;
      await fill(fields.filter((field) => !changed.includes(field)));
      const theirs = changed.filter((field) => textOf(stored[field]) !== textOf(was[field]));
      return conflict.show(theirs.map((field) => [field, textOf(stored[field])]));
    }
    close();
    await page.refresh();
  }

  function close() {
    node.hidden = true;
    focusOn(node.previousElementSibling);
  }

  const conflict = region(".stack", (theirs) =>
    theirs.map(([field, text]) => [
      el(
        "p.warning",
        `Nothing was saved: someone changed the ${field} meanwhile. Save again to replace this:`,
      ),
      el("pre", text || "(nothing)"),
    ]),
  );
  conflict.role = "alert";
  const saving = action("Save changes", save, ".primary");
  inputs.name.onkeydown = (event) => {
    if (event.key === "Enter" && !event.isComposing) saving.click();
  };
  const labelled = (label, input) => el("label.field", el("span.soft", label), input);
  const node = card(
    null,
    labelled("Name", inputs.name),
    labelled("Tags, one on each line", inputs.tags),
    labelled("Notes", inputs.notes),
    conflict,
    el(".row", saving, action("Discard", close)),
  );
  node.hidden = true;
  node.open = async () => {
    if (node.hidden) await fill(fields);
    conflict.show([]);
    node.hidden = false;
    inputs.name.focus();
  };
  return node;
}
