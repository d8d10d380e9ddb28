import { kept } from "./api.js";
import { focusOn, notices, sentence } from "./ui.js";
import { View } from "./view.js";

export const main = document.querySelector("main");
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// The browser would restore it before a page has its data, and so is too short.
history.scrollRestoration = "manual";

/** One visit to a page: what it shows, and the polling that ends when the reader leaves. */
export class Page {
  left = false;
  me;
  view = new View();
  /** Whether Back, Forward or a reload led here. A new entry of the history has no state. */
  isReturn = history.state !== null;
  #missing;
  #update = async () => {};
  #updating;
  #stopped = false;
  #scrollWanted = null;
  #leaving = [];
  #restyling = [];

  /** `missing` shows the page that takes this one's place if its subject is gone. */
  constructor(missing) {
    this.#missing = missing;
    if (!this.isReturn) history.replaceState({}, "");
  }

  show(title, ...parts) {
    if (this.left) return;
    document.title = `${title} · stabgap`;
    const followsAnother = main.hasChildNodes();
    main.replaceChildren(...parts);
    main.inert = main.ariaBusy = false;
    if (followsAnother) focusOn(main);
    this.#keepScroll();
  }

  /** Goes back to where the reader was while the page fills, unless they move first. */
  #keepScroll() {
    const name = () => `scroll ${location.hash}`;
    const remember = () => kept.set(name(), scrollY);
    this.#scrollWanted = (this.isReturn && kept.get(name())) || null;
    scrollTo(0, this.#scrollWanted ?? 0);
    remember();
    this.view.onChange(remember);
    const filling = new ResizeObserver(this.#restoreScroll);
    filling.observe(main);
    this.onLeave(() => filling.disconnect());
    this.#listen("scroll", remember);
    for (const input of ["wheel", "pointerdown", "keydown"])
      this.#listen(input, () => (this.#scrollWanted = null));
  }

  #restoreScroll = () => this.#scrollWanted && scrollTo(0, this.#scrollWanted);

  #listen(type, listener) {
    addEventListener(type, listener);
    this.onLeave(() => removeEventListener(type, listener));
  }

  /**
   * Does work that only reads, again and again while its failure may pass. The banner tells of a
   * failure until the same work has succeeded.
   */
  attempt = async (work) => {
    for (; !this.left; await sleep(1000)) {
      try {
        const result = await work();
        notices.set(work);
        return result;
      } catch (error) {
        if (this.left) return;
        const { message } = error;
        if (error.status === 404) return this.#missing(`${sentence(message.split(";")[0])}.`);
        notices.set(work, error.mayPass ? `${message} Trying again…` : message);
        if (!error.mayPass) return;
      }
    }
  };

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
    let took = 0;
    this.#update = async () => {
      if (this.#stopped) return;
      const started = performance.now();
      await (this.#updating = update());
      took = performance.now() - started;
    };
    while (!this.left) {
      await this.refresh();
      if (!this.left) this.#restoreScroll();
      this.#scrollWanted = null; // the page is whole
      await sleep(Math.max(700, 3 * took));
      while (document.hidden && !this.left) await sleep(500);
    }
  }

  /** Ends polling once the update under way is done. It goes on only if `work` fails. */
  async stopFor(work) {
    this.#stopped = true;
    await Promise.allSettled([this.#updating]);
    await work().catch((error) => {
      this.#stopped = false;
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
