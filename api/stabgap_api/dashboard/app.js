import { get, token } from "./api.js";
import { theme } from "./figure.js";
import { main, Page, sleep } from "./page.js";
import { cluster, runs } from "./pages/cluster.js";
import { experiment } from "./pages/experiment.js";
import { experiments } from "./pages/experiments.js";
import { compare } from "./pages/compare.js";
import { run } from "./pages/run.js";
import { sql } from "./pages/sql.js";
import { submit } from "./pages/submit.js";
import { el, empty, link, notify } from "./ui.js";
import { address } from "./view.js";

const ROUTES = [
  [/^\/$/, experiments],
  [/^\/experiments\/(\d+)$/, experiment],
  [/^\/compare\/([\d,]+)$/, compare],
  [/^\/runs$/, runs],
  [/^\/runs\/(\d+)$/, run],
  [/^\/new$/, submit],
  [/^\/sql$/, sql],
  [/^\/cluster$/, cluster],
];
const [readOnly, signOut] = ["read-only", "sign-out"].map((id) => document.getElementById(id));
let current;

function visit() {
  current?.leave();
  notify(null);
  return (current = new Page({ signIn, missing }));
}

function missing(text) {
  visit().show(
    "Not found",
    el(".card", empty("Not found", text, link("#/", "Back to the experiments"))),
  );
}

function signIn(complaint) {
  token.forget();
  readOnly.hidden = signOut.hidden = true;
  const input = el("input", {
    type: "password",
    placeholder: "Token",
    ariaLabel: "Token",
    required: true,
  });
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    route();
  };
  const form = el("form.row", { onsubmit }, input, el("button.primary", "Sign in"));
  const text = [
    "Open the link that ",
    el("code", "stabgap serve"),
    " printed, or paste what ",
    el("code", "stabgap token"),
    " prints.",
  ];
  visit().show(
    "Sign in",
    el(".card", empty("Sign in", text, form, complaint && el("span.error", complaint))),
  );
}

function route() {
  // After the #, which a browser never sends, so that no log holds it.
  const carried = new URLSearchParams(location.hash.slice(1)).get("token");
  if (carried) {
    token.set(carried);
    history.replaceState(null, "", `${location.pathname}#/`);
  }
  const { path } = address();
  const section = ["/sql", "/cluster", "/new"].includes(path) ? path : "/";
  for (const tab of document.querySelectorAll("nav a"))
    tab.ariaCurrent = tab.hash === `#${section}` ? "page" : null;
  if (!token.get()) return signIn();
  const [pattern, render] = ROUTES.find(([pattern]) => pattern.test(path)) ?? [];
  if (!render) return missing("There is no such page.");
  const page = visit();
  signOut.hidden = false;
  main.inert = true; // the last page's controls would write into this page's address
  page.attempt(async () => {
    page.me = await page.insist("v1/me");
    if (page.left) return;
    readOnly.hidden = page.me.role !== "reader";
    signOut.textContent = page.me.name ? `Sign out ${page.me.name}` : "Sign out";
    await render(page, ...path.match(pattern).slice(1));
  });
}

async function watchHealth() {
  const health = document.getElementById("health");
  for (; ; await sleep(health.hidden ? 1000 : 3000)) {
    const found =
      token.get() && !document.hidden ? await get("v1/cluster").catch(() => null) : null;
    health.hidden = !found;
    if (!found) continue;
    const { running, queued } = found.counts.runs;
    health.className = `status ${!found.ready ? "cancelled" : running ? "running" : "queued"}`;
    health.textContent = !found.ready
      ? "Ray is not ready"
      : running + queued
        ? `${running} running · ${queued.toLocaleString("en")} queued`
        : "Idle";
  }
}

const chosen = localStorage.getItem("stabgap-theme");
if (chosen) document.documentElement.dataset.theme = chosen;
document.getElementById("theme").onclick = () => {
  const next = theme() === "dark" ? "light" : "dark";
  localStorage.setItem("stabgap-theme", (document.documentElement.dataset.theme = next));
  current.restyle();
};
matchMedia("(prefers-color-scheme: dark)").onchange = () => current.restyle();
let resizing;
onresize = () => {
  clearTimeout(resizing);
  resizing = setTimeout(() => current.restyle(), 200);
};
signOut.onclick = () => {
  sessionStorage.clear(); // drafts, which the next reader should not see
  signIn();
};
onhashchange = route;
route();
watchHealth();
