// The token lives in this origin's storage and travels in a header. There is no cookie, so no
// other site, and no other port on this host, can send it or receive it.
// Behind a proxy, several services share an origin, each under its own path.
const KEY = `stabgap-token${location.pathname.replace(/\/$/, "")}`;
const utf8 = new TextEncoder();

export class Problem extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const token = {
  get: () => localStorage.getItem(KEY),
  set: (value) => localStorage.setItem(KEY, value),
  forget: () => localStorage.removeItem(KEY),
};

export async function request(path, { query = {}, headers = {}, ...options } = {}) {
  const pairs = Object.entries(query).flatMap(([key, value]) =>
    [value]
      .flat()
      .filter((one) => one != null && one !== "")
      .map((one) => [key, one]),
  );
  const url = pairs.length ? `${path}?${new URLSearchParams(pairs)}` : path;
  let response;
  try {
    response = await fetch(url, {
      ...options,
      // Not `Authorization`, which a proxy may need for its own login. A header holds bytes.
      headers: { ...headers, "Stabgap-Token": String.fromCharCode(...utf8.encode(token.get())) },
    });
  } catch (error) {
    throw error.name === "AbortError"
      ? error
      : new Problem("The service does not answer. Trying again…", 0);
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Problem(problem.detail ?? response.statusText, response.status);
}

export const get = async (path, query) => (await request(path, { query })).json();

export async function post(path, body, query) {
  const text = typeof body === "string" ? body : JSON.stringify(body);
  return (await request(path, { method: "POST", body: text, query })).json();
}

export async function download(name, path, options) {
  const href = URL.createObjectURL(await (await request(path, options)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
