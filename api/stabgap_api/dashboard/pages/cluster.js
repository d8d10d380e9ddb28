import { get } from "../api.js";
import { runList, runTable } from "../parts.js";
import { bar, card, el, link, region, sentence, table, when } from "../ui.js";

function heldOut(nodes) {
  const rows = nodes.flatMap((node) =>
    node.held_out.map((held) => [node.host, held.gpu, when(held.found_at), sentence(held.reason)]),
  );
  return (
    rows.length > 0 &&
    card(
      "GPUs held out",
      el("p.soft", "Each is probed again when runs need it, and gets none until it passes."),
      el(".scroll", table(["Host", "GPU", "Found", "Problem"], rows)),
    )
  );
}

export function cluster(page) {
  const state = region(".stack", (found) => {
    const { resources: have, counts } = found;
    const tile = (title, value) => el(".card", el("p.soft", title), el("b", value));
    const usage = (used, total) =>
      total
        ? [bar({ running: used / total }), el("span.soft", `${+used.toFixed(2)} of ${total}`)]
        : el("span.soft", "none");
    const rows = found.nodes.map((node) => [
      node.host,
      el("code.soft", node.id.slice(0, 12)),
      usage(node.cpus_used, node.cpus),
      [
        usage(node.gpus_used, node.gpus),
        node.held_out.length > 0 && el("span.error", ` · ${node.held_out.length} held out`),
      ],
    ]);
    return [
      found.reason && el(".card.error", `No run can start: ${found.reason}`),
      el(
        ".tiles",
        tile("Running", counts.runs.running + counts.analyses.running),
        tile("Queued", (counts.runs.queued + counts.analyses.queued).toLocaleString("en")),
        tile("CPUs in use", `${have.cpus_used} / ${have.cpus}`),
        tile("GPUs in use", `${+have.gpus_used.toFixed(2)} / ${have.gpus}`),
      ),
      heldOut(found.nodes),
      rows.length > 0 && card("Nodes", el(".scroll", table(["Host", "Id", "CPUs", "GPUs"], rows))),
    ];
  });
  const list = (status, none) =>
    region(".stack", (shown, total) => [
      total > shown.length &&
        el(
          "p.soft",
          `The first ${shown.length} of ${total.toLocaleString("en")}. `,
          link(`#/runs?status=${status}`, `See all ${status} runs`),
        ),
      shown.length
        ? el(".scroll", runTable(shown, { withExperiment: true }))
        : el("p.soft", none),
    ]);
  const lists = [list("running", "Nothing is running."), list("queued", "Nothing is waiting.")];
  const where = region("p.soft", (address) =>
    address ? `The Ray cluster at ${address}` : "A private Ray on this machine",
  );
  page.show(
    "Cluster",
    el(".heading", el("h1", "Cluster"), where),
    state,
    card("Running", lists[0]),
    card("Next in the queue", lists[1]),
  );
  page.poll(async () => {
    const { running, queue, ...rest } = await get("v1/cluster");
    where.show(rest.address);
    state.show(rest);
    lists[0].show(running, rest.counts.runs.running);
    lists[1].show(queue, rest.counts.runs.queued);
  });
}

export function runs(page) {
  const list = runList(page, {});
  page.show("Runs", el("h1", "Runs of every experiment"), list);
  page.poll(list.refresh);
}
