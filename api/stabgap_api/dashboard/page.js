import { get } from "./api.js";
import { notify, sentence } from "./ui.js";
import { View } from "./view.js";

export const main = document.querySelector("main");
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** One visit to a page: what it shows, and the polling that ends when the reader leaves. */
export class Page {
  left = false;
  me;
  view = new View();
  #paused = false;
  #polling;
  #failing = false;
  #update = async () => {};
  #leaving = [];
  #restyling = [];
  #instead;

  /** `instead` has the pages that take this one's place: `signIn` and `missing`. */
  constructor(instead) {
    this.#instead = instead;
  }

  show(title, ...parts) {
    if (this.left) return;
    document.title = `${title} · stabgap`;
    main.replaceChildren(...parts);
    main.inert = false;
    scrollTo(0, 0);
  }

  attempt = async (work) => {
    try {
      await work();
      if (this.#failing) notify(null);
      this.#failing = false;
    } catch (error) {
      if (this.left) return;
      if (error.status === 401) return this.#instead.signIn("That token is not this service's.");
      if (error.status === 404)
        return this.#instead.missing(`${sentence(error.message.split(";")[0])}.`);
      this.#failing = true;
      notify(error.message);
    }
  };

  /** The answer to something that a page cannot be shown without, once the service gives it. */
  async insist(path) {
    for (let found; !this.left; await sleep(1000)) {
      await this.attempt(async () => (found = await get(path)));
      if (found) return found;
    }
    throw new Error("The page was left.");
  }

  /** A button that changes something. `owner` is that of the experiment, where there is one. */
  writing(button, owner = this.me.name) {
    const { role, name } = this.me;
    if (role === "admin" || (role === "user" && owner === name)) return button;
    const who = owner ? `${owner} or an admin` : "an admin";
    const title = role === "reader" ? "This token only reads." : `Only ${who} may change this.`;
    return Object.assign(button, { disabled: true, title });
  }

  refresh = () => this.attempt(this.#update);

  /** Slower when an update is slow, so that a large experiment cannot keep the service busy. */
  async poll(update) {
    this.#update = update;
    while (!this.left) {
      const started = performance.now();
      await (this.#polling = this.refresh());
      await sleep(Math.max(700, 3 * (performance.now() - started)));
      while ((document.hidden || this.#paused) && !this.left) await sleep(500);
    }
  }

  /** Ends polling once the update under way is done. It goes on only if `work` fails. */
  async stopFor(work) {
    this.#paused = true;
    await this.#polling;
    await work().catch((error) => {
      this.#paused = false;
      throw error;
    });
  }

  onLeave = (work) => this.#leaving.push(work);
  onRestyle = (work) => this.#restyling.push(work);
  restyle = () => this.#restyling.forEach((work) => work());

  leave() {
    this.left = true;
    this.#leaving.forEach((work) => work());
  }
}
