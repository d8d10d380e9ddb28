// The token lives in this origin's storage and travels in a header. There is no cookie, so no
// other site, and no other port on this host, can send it or receive it.
// Behind a proxy, several services share an origin, each under its own path.
const SERVICE = location.pathname.replace(/\/$/, "");
const TOKEN = `stabgap-token${SERVICE}`;
const KEPT = `stabgap${SERVICE} `;
const NO_ANSWER = [0, 502, 504]; // a proxy gives the last two in place of the service
const utf8 = new TextEncoder();

export class Problem extends Error {
  constructor(status, detail) {
    const unanswered = NO_ANSWER.includes(status);
    super(unanswered ? "The service does not answer." : (detail ?? `The status was ${status}.`));
    this.status = status;
    /** Then nobody knows whether the service did what it was asked. */
    this.unanswered = unanswered;
    this.mayPass = unanswered || [429, 503].includes(status);
  }
}

/** What this tab keeps for the person who is signed in, such as drafts. It outlasts a reload. */
export const kept = {
  get: (name) => JSON.parse(sessionStorage.getItem(KEPT + name)),
  set: (name, value) => sessionStorage.setItem(KEPT + name, JSON.stringify(value)),
  clear() {
    for (const key of Object.keys(sessionStorage))
      if (key.startsWith(KEPT)) sessionStorage.removeItem(key);
  },
};

/**
 * Who is signed in. All tabs share that, but each sends its own copy of the token, and calls
 * `onchange` whenever the copy changes. So a page never shows one name and acts as another.
 */
export const session = {
  /** Null after signing out, and empty once the service has refused it. */
  token: localStorage.getItem(TOKEN),
  onchange() {},
  signIn(token) {
    localStorage.setItem(TOKEN, token);
    copyToken();
  },
  signOut() {
    localStorage.removeItem(TOKEN);
    copyToken();
  },
};

function copyToken() {
  const stored = localStorage.getItem(TOKEN);
  if (stored === session.token) return;
  if (stored === null) kept.clear();
  session.token = stored;
  session.onchange();
}
addEventListener("storage", copyToken);
addEventListener("pageshow", copyToken); // a page in the browser's history hears no other tab

export async function request(path, { query = {}, headers = {}, ...options } = {}) {
  const pairs = Object.entries(query).flatMap(([key, value]) =>
    [value]
      .flat()
      .filter((one) => one != null && one !== "")
      .map((one) => [key, one]),
  );
  const url = pairs.length ? `${path}?${new URLSearchParams(pairs)}` : path;
  const { token } = session;
  // Not `Authorization`, which a proxy may need for its own login. A header holds bytes.
  const signed = { ...headers, "Stabgap-Token": String.fromCharCode(...utf8.encode(token)) };
  const response = await fetch(url, { ...options, headers: signed }).catch(lost);
  if (response.ok) return response;
  if (response.status === 401) {
    // This is no sign-out: the drafts stay, in case their author comes back with a new token.
    if (token === localStorage.getItem(TOKEN)) session.signIn("");
    throw new Problem(401, "The service does not accept this token.");
  }
  const { detail } = await response.json().catch(() => ({}));
  throw new Problem(response.status, detail);
}

function lost() {
  throw new Problem(0);
}

/** A request whose answer is JSON. The connection may also break while that arrives. */
export const ask = async (path, options) => (await request(path, options)).json().catch(lost);
export const get = (path, query) => ask(path, { query });
export const post = (path, body, query) =>
  ask(path, { method: "POST", body: JSON.stringify(body), query });

export async function download(name, path, options) {
  const href = URL.createObjectURL(await (await request(path, options)).blob().catch(lost));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
