// Small hooks that several views share.

import { useEffect, useLayoutEffect, useState } from "./preact.js";

export function useTitle(title) {
  useLayoutEffect(() => {
    document.title = title ? `${title} · raytrain` : "raytrain";
    return () => {
      document.title = "raytrain";
    };
  }, [title]);
}

// Returns the value once it has stayed the same for a while.
export function useDebounced(value, delayMs) {
  const [settled, setSettled] = useState(value);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(value), delayMs);
    return () => clearTimeout(timer);
  }, [value]);
  return settled;
}

// Returns a form's values, and a function that changes some of them.
export function useValues(initial) {
  const [values, setValues] = useState(initial);

  function change(changes) {
    setValues((current) => ({ ...current, ...changes }));
  }

  return [values, change];
}

// For work that a user starts and that may fail. `run(work)` does it, and `error` says why it failed.
export function useAction(initialError = "") {
  const [error, setError] = useState(initialError);
  const [isBusy, setBusy] = useState(false);

  async function run(work) {
    setError("");
    setBusy(true);
    try {
      await work();
    } catch (failure) {
      setError(failure.message);
    } finally {
      setBusy(false);
    }
  }

  return { run, error, isBusy };
}
