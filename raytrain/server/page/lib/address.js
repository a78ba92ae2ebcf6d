// What a view keeps in the address and in the browser's history, so that Back and a link restore it.

import { useLayoutEffect, useState } from "./preact.js";

// The address is of the form #/place?query.
export function readAddress() {
  const [, place, query] = /^([^?]*)\??(.*)$/s.exec(location.hash);
  return { place, query: Object.fromEntries(new URLSearchParams(query)) };
}

// Returns the address's query as an object, and a function that changes some of its values.
export function useQuery() {
  const [opened] = useState(readAddress);
  const [query, setQuery] = useState(opened.query);
  const [ownKeys] = useState(() => new Set());

  useLayoutEffect(() => {
    // A view stays on the screen for a moment after the address has moved on to the next one.
    if (query !== opened.query && readAddress().place === opened.place) {
      // Another part of the view may keep other keys in the address.
      const own = Object.fromEntries([...ownKeys].map((key) => [key, query[key]]));
      const entries = Object.entries({ ...readAddress().query, ...own });
      const given = new URLSearchParams(entries.filter(([, value]) => value));
      replaceEntry(history.state, given.size > 0 ? `${opened.place}?${given}` : opened.place);
    }
  }, [query]);

  function changeQuery(changes) {
    Object.keys(changes).forEach((key) => ownKeys.add(key));
    setQuery((current) => ({ ...current, ...changes }));
  }

  return [query, changeQuery];
}

// For what Back should restore but a link should not carry. It comes back in history.state.
export function rememberInHistory(values) {
  replaceEntry({ ...history.state, ...values });
}

function replaceEntry(state, address) {
  try {
    history.replaceState(state, "", address);
  } catch (error) {
    // Safari limits how often a page may do this, and dragging a slider can reach the limit.
    if (error.name !== "SecurityError") {
      throw error;
    }
  }
}
