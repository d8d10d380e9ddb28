import { get, request } from "./api.js";
import { action, card, el } from "./ui.js";

/** A form for an experiment's name, tags and notes. It is hidden until `open(path)`. */
export function labelsEditor(page) {
  const name = el("input", { maxLength: 200 });
  // One on each line, since a tag may hold commas and spaces.
  const tags = el("textarea", { rows: 2 });
  const notes = el("textarea", { rows: 4, maxLength: 10_000 });
  let path;
  const close = () => (node.hidden = true);
  const save = async () => {
    const listed = tags.value.split("\n").map((tag) => tag.trim());
    const distinct = [...new Set(listed.filter(Boolean))];
    const body = JSON.stringify({ name: name.value, tags: distinct, notes: notes.value });
    await request(path, { method: "PATCH", body });
    close();
    await page.refresh();
  };
  const field = (label, input) => el("label.field", el("span.soft", label), input);
  const node = card(
    null,
    field("Name", name),
    field("Tags, one on each line", tags),
    field("Notes", notes),
    el(".row", action("Save changes", save, ".primary"), action("Discard", close)),
  );
  close();
  node.open = async (address) => {
    const found = await get((path = address), { with_runs: false });
    [name.value, tags.value, notes.value] = [found.name, found.tags.join("\n"), found.notes ?? ""];
    node.hidden = false;
    name.focus();
  };
  return node;
}
