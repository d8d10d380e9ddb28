import { download, get, post, request } from "../api.js";
import { labelsEditor } from "../edit.js";
import { figure } from "../figure.js";
import { command, nameOf, owner, progressOf, runList, specCard, tags, tally } from "../parts.js";
import { report } from "../report.js";
import { action, count, el, isActive, link, onChange, region, status, when } from "../ui.js";
import { returnToList } from "./experiments.js";

export function experiment(page, id) {
  const path = `v1/experiments/${id}`;
  const remove = async () => {
    if (!confirm("Delete this experiment, with its rows and files?")) return;
    await page.stopFor(() => request(path, { method: "DELETE" })); // or it would poll what is gone
    if (!page.left) returnToList(id);
  };
  const prune = async () => {
    if (!confirm("Delete the weights of its succeeded runs, but for their last task's?")) return;
    const { files, bytes } = await post(`${path}/prune`, { keep: "last" });
    alert(files ? `Freed ${(bytes / 1e6).toFixed(1)} MB.` : "There were no such weights.");
  };
  const editor = labelsEditor(page, path);
  const head = region(".row", (shown, can) => [
    el("h1", shown.name),
    status(shown.status),
    el("span.grow", tags(shown), owner(shown)),
    can.active && command(page, shown.owner, "Cancel", `${path}/cancel`),
    can.stopped && command(page, shown.owner, "Retry", `${path}/retry`),
    page.writing(action("Rerun", () => (location.hash = `#/new?from=${id}`))),
    can.succeeded && page.writing(action("Prune", prune), shown.owner),
    page.writing(action("Edit", editor.open), shown.owner),
    page.writing(action("Delete", remove), shown.owner),
  ]);
  const state = region(".stack", (shown, isTable) => [
    el("p.soft", `Experiment ${shown.id} · ${when(shown.created_at)} · ${tally(shown.counts)}`),
    shown.code && codeLine(shown),
    shown.notes && el("p.notes", shown.notes),
    isTable && publishedLine(shown),
    isActive(shown) && progressOf(shown),
  ]);
  const runs = runList(page, { experiment_id: id });
  const spec = region("div", (posted) => specCard("Spec as posted", posted));
  const results = report(page, [id]);
  const curves = figure(page, { experiment: id });
  const failure = region(
    "section.card.stack.error",
    (failed, [first]) =>
      first && [
        el("h2", `${count(failed, "run")} failed`),
        el("pre", link(`#/runs/${first.id}`, `Run ${first.id}`), `: ${first.reason}`),
      ],
  );
  const top = el(".heading", head, el(".row", el(".grow", state), curves.variants));
  page.show(`Experiment ${id}`, top, editor, failure, results.verdict, curves, results, runs, spec);

  const [ended, moved] = [onChange(), onChange()];
  let isTable;
  page.poll(async () => {
    const shown = await get(path, { with_runs: false });
    const { counts } = shown;
    head.show(
      { name: nameOf(shown), status: shown.status, tags: shown.tags, owner: shown.owner },
      {
        active: isActive(shown),
        stopped: counts.failed + counts.cancelled > 0,
        succeeded: counts.succeeded > 0,
      },
    );
    isTable ??= await isPublishedTable(shown.spec.name);
    state.show(shown, isTable);
    spec.show(shown.spec);
    await Promise.all([
      runs.refresh(),
      moved(shown, curves.refresh),
      ended(counts, async () => {
        const failed = await get("v1/runs", { experiment_id: id, status: "failed", limit: 1 });
        failure.show(counts.failed, failed.items);
        await results.refresh();
      }),
    ]);
  });
}

function codeLine({ id, code, git_commit, git_dirty }) {
  const origin = git_commit && ` from commit ${git_commit.slice(0, 12)}`;
  const save = action("Download", () => download(`code-${id}.zip`, `v1/code/${code}`));
  const words = el("span", `Code ${code.slice(0, 12)}`, origin, git_dirty && ", with changes");
  return el(".row.soft", words, save);
}

async function isPublishedTable(name) {
  if (!/^table-/.test(name)) return false;
  return (await get("v1/recipes")).items.some((recipe) => recipe.name === name);
}

function publishedLine({ id, spec }) {
  const words = el("code", `stabgap reproduce ${spec.name} --experiment ${id}`);
  return el("p.soft", words, " sets its results beside the published ones.");
}
