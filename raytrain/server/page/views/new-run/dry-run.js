// Asks the service what a draft would cost and what its model would see, while the user types.

import { post } from "../../lib/api.js";
import { useLayoutEffect, useRef, useState } from "../../lib/preact.js";
import { lacksData, membersOf, specFromFields } from "./draft.js";

const TYPING_PAUSE_MS = 300;

// In the returned object:
// - `result` has what is known so far: a `status` to show, the `cost` and `runCount`, the `preview` or a
//   `previewStatus`, or an `error`.
// - `check(draft)` does the dry run now, unless it is done already. It resolves to the error, or to null.
// - `forget()` makes the next check ask the service again.
export function useDryRun(draft) {
  const [result, setResult] = useState({});
  const latest = useRef(null);

  function check(checkedDraft) {
    const inputs = inputsOf(checkedDraft);
    if (latest.current?.inputs !== inputs) {
      const attempt = { inputs };
      latest.current = attempt;
      attempt.outcome = dryRun(checkedDraft, setResult, () => latest.current === attempt);
    }
    return latest.current.outcome;
  }

  function forget() {
    latest.current = null;
  }

  useLayoutEffect(() => {
    const timer = setTimeout(() => check(draft), TYPING_PAUSE_MS);
    return () => clearTimeout(timer);
  }, [draft]);

  return { result, check, forget };
}

// All that the result depends on. Typing a name, for one, needs no new dry run.
function inputsOf(draft) {
  if (draft.mode === "spec") {
    return JSON.stringify([draft.specText, draft.vary, draft.seeds, draft.uploads]);
  }
  return JSON.stringify([{ ...specFromFields(draft), name: "" }, draft.uploads]);
}

async function dryRun(draft, setResult, isLatest) {
  function report(result) {
    if (isLatest()) {
      setResult(result);
    }
  }

  if (lacksData(draft)) {
    report({ status: `${draft.mode === "spec" ? "Give a spec" : "Name the data"} to see the cost.` });
    return null;
  }
  report({ status: "Working out the cost…" });
  try {
    const members = await membersOf(draft);
    const { spec } = members[0];
    const cost = await post("/plan", { spec });
    if (!isLatest()) {
      return null; // Reading the data is slow, and nobody would see this preview.
    }
    const planned = { cost, runCount: members.length };
    report({ ...planned, previewStatus: "Reading the data…" });
    report({ ...planned, ...(await loadPreview(spec)) });
    return null;
  } catch (error) {
    report({ error });
    return error;
  }
}

// Only bad input holds the run back. A service that is too busy for a preview does not.
async function loadPreview(spec) {
  try {
    return { preview: await post("/preview?count=2", { spec }) };
  } catch (error) {
    if (error.status === 400 && !error.message.startsWith("no preview in")) {
      throw error;
    }
    return { previewStatus: error.message };
  }
}
