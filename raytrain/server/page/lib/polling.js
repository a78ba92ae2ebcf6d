// Keeps a view's data fresh.

import { get, HttpError } from "./api.js";
import { createContext, useContext, useLayoutEffect, useMemo, useRef, useState } from "./preact.js";
import { me, SESSION_ENDED } from "./session.js";

const MIN_PAUSE_MS = 1500;
const MAX_PAUSE_MS = 10_000;

// Its value has onSuccess() and onError(error), through which the app hears how each poll went.
export const PollListener = createContext(null);

// Calls load(previousData) again and again. Returns the newest data, which is null at first, and a function
// that loads it at once. A change of `key` also loads at once, and drops the answers still on their way.
export function usePolling(load, key) {
  const listener = useContext(PollListener);
  const [data, setData] = useState(null);
  const loadNext = useRef();
  loadNext.current = () => load(data);

  const poller = useMemo(() => new Poller(() => loadNext.current(), setData, listener), [key]);
  useLayoutEffect(() => {
    poller.run();
    return () => poller.stop();
  }, [poller]);

  // A view is empty until its first data, so the browser cannot restore the scroll position by itself.
  const hasData = data !== null;
  useLayoutEffect(() => {
    if (hasData && history.state?.scrollY) {
      scrollTo(0, history.state.scrollY);
    }
  }, [hasData]);

  return [data, () => poller.refresh()];
}

class Poller {
  #load;
  #onData;
  #listener;
  #isStopped = false;
  #lastStarted = 0;
  #lastShown = 0;

  constructor(load, onData, listener) {
    this.#load = load;
    this.#onData = onData;
    this.#listener = listener;
  }

  async run() {
    while (!this.#isStopped) {
      const start = performance.now();
      if (!document.hidden) {
        await this.refresh();
      }
      // A slow service is asked less often.
      const elapsed = performance.now() - start;
      const pause = Math.min(MAX_PAUSE_MS, Math.max(MIN_PAUSE_MS, 10 * elapsed));
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
  }

  stop() {
    this.#isStopped = true;
  }

  async refresh() {
    this.#lastStarted += 1;
    const number = this.#lastStarted;
    try {
      const data = await this.#load();
      // A poll that began before a user's action must not overwrite the refresh that followed it.
      if (this.#isStopped || number < this.#lastShown) {
        return;
      }
      this.#lastShown = number;
      this.#onData(data);
      this.#listener.onSuccess();
      await checkSession();
    } catch (error) {
      if (!this.#isStopped) {
        this.#listener.onError(error);
      }
    }
  }
}

// A public queue would go on answering a browser whose token was revoked.
async function checkSession() {
  if (me.role && me.public_queue) {
    const session = await get("/session");
    if (!session.role) {
      throw new HttpError(401, SESSION_ENDED);
    }
  }
}
