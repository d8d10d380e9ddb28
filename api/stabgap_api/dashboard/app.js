import { ask, get, kept, session } from "./api.js";
import { theme } from "./figure.js";
import { main, Page, sleep } from "./page.js";
import { cluster, runs } from "./pages/cluster.js";
import { experiment } from "./pages/experiment.js";
import { experiments } from "./pages/experiments.js";
import { compare } from "./pages/compare.js";
import { run } from "./pages/run.js";
import { sql } from "./pages/sql.js";
import { submit } from "./pages/submit.js";
import { el, empty, link, notices } from "./ui.js";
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
const [readOnly, signOut, health] = ["read-only", "sign-out", "health"].map((id) =>
  document.getElementById(id),
);
const HEALTH_PATIENCE_MS = 20_000;
let current;

function visit() {
  current?.leave();
  notices.clear();
  return (current = new Page(missing));
}

function missing(text) {
  const back = link(kept.get("list") ?? "#/", "Back to the experiments");
  visit().show("Not found", el(".card", empty("Not found", text, back)));
}

function signIn() {
  readOnly.hidden = signOut.hidden = health.hidden = true;
  const input = el("input", {
    type: "password",
    placeholder: "Token",
    ariaLabel: "Token",
    required: true,
  });
  const onsubmit = (event) => {
    event.preventDefault();
    session.signIn(input.value.trim());
  };
  const form = el("form.row", { onsubmit }, input, el("button.primary", "Sign in"));
  const text = [
    "Open the link that ",
    el("code", "stabgap serve"),
    " printed, or paste what ",
    el("code", "stabgap token"),
    " prints.",
  ];
  const refusal = "That token is not this service's, or has been revoked.";
  const complaint = session.token === "" && el("span.error", { role: "alert" }, refusal);
  visit().show("Sign in", el(".card", empty("Sign in", text, form, complaint)));
  input.focus();
}

/** Shows who is signed in, and removes what this tab kept for anyone else. */
function welcome({ name, role }) {
  const person = name ? `named ${name}` : role;
  if (kept.get("person") !== person) kept.clear();
  kept.set("person", person);
  readOnly.hidden = role !== "reader";
  signOut.textContent = name ? `Sign out ${name}` : "Sign out";
}

function route() {
  // After the #, which a browser never sends, so that no log holds it.
  const carried = new URLSearchParams(location.hash.slice(1)).get("token");
  if (carried) {
    history.replaceState(null, "", `${location.pathname}#/`);
    if (carried !== session.token) return session.signIn(carried);
  }
  const { path } = address();
  const section = ["/sql", "/cluster", "/new"].includes(path) ? path : "/";
  for (const tab of document.querySelectorAll("nav a"))
    tab.ariaCurrent = tab.hash === `#${section}` ? "page" : null;
  if (!session.token) return signIn();
  const [pattern, render] = ROUTES.find(([pattern]) => pattern.test(path)) ?? [];
  if (!render) return missing("There is no such page.");
  const page = visit();
  signOut.hidden = false;
  main.inert = main.ariaBusy = true; // the last page's controls would write into this address
  page.attempt(async () => {
    page.me = await get("v1/me");
    if (page.left) return;
    welcome(page.me);
    await render(page, ...path.match(pattern).slice(1));
  });
}

/** Unlike a page's requests it has a deadline, so a connection that hangs is noticed too. */
async function watchHealth() {
  for (; ; await sleep(health.hidden ? 1000 : 3000)) {
    if (!session.token || document.hidden) continue;
    const signal = AbortSignal.timeout(HEALTH_PATIENCE_MS);
    const [tone, words] = healthOf(await ask("v1/cluster", { signal }).catch(() => null));
    Object.assign(health, { className: `status ${tone}`, textContent: words });
    health.hidden = !session.token;
  }
}

function healthOf(cluster) {
  if (!cluster) return ["failed", "No answer"];
  if (!cluster.ready) return ["cancelled", "Ray is not ready"];
  const { runs, analyses } = cluster.counts;
  const [running, queued] = ["running", "queued"].map((name) => runs[name] + analyses[name]);
  if (!running && !queued) return ["queued", "Idle"];
  return [
    running ? "running" : "queued",
    `${running} running · ${queued.toLocaleString("en")} queued`,
  ];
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
signOut.onclick = session.signOut;
onhashchange = session.onchange = route;
route();
watchHealth();
