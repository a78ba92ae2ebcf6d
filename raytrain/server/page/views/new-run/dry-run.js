// Asks the service what a draft stands for, what it would cost and what its model would see, while the user types.

import { post } from "../../lib/api.js";
import { useLayoutEffect, useRef, useState } from "../../lib/preact.js";
import { requestOf, whatIsLacking } from "./draft.js";

const TYPING_PAUSE_MS = 300;

// In the returned object:
// - `result` has what is known so far: a `status` to show, the `cost`, the first run's `spec` and the
//   `runCount`, the `preview` or a `previewStatus`, or an `error`.
// - `files` are the paths in the spec that need an upload.
// - `check(draft)` does the dry run now, unless it is done already. It resolves to the error, or to null.
// - `forget()` makes the next check ask the service again.
export function useDryRun(draft, parent) {
  const [result, setResult] = useState({});
  const [files, setFiles] = useState([]);
  const latest = useRef(null);

  function check(checkedDraft) {
    const inputs = inputsOf(checkedDraft, parent);
    if (latest.current?.inputs !== inputs) {
      const attempt = { inputs };
      latest.current = attempt;
      const isLatest = () => latest.current === attempt;
      attempt.outcome = dryRun(checkedDraft, parent, { isLatest, setResult, setFiles });
    }
    return latest.current.outcome;
  }

  function forget() {
    latest.current = null;
  }

  useLayoutEffect(() => {
    const timer = setTimeout(() => check(draft), TYPING_PAUSE_MS);
    return () => clearTimeout(timer);
  }, [draft, inputsOf(draft, parent)]);

  return { result, files, check, forget };
}

// All that the result depends on. Typing a name needs no new dry run.
function inputsOf(draft, parent) {
  return JSON.stringify([whatIsLacking(draft), requestOf({ ...draft, name: "" }, parent)]);
}

async function dryRun(draft, parent, { isLatest, setResult, setFiles }) {
  function report(result) {
    if (isLatest()) {
      setResult(result);
    }
  }

  const lacking = whatIsLacking(draft);
  if (lacking) {
    report({ status: `${lacking} to see the cost.` });
    return new Error(`${lacking}.`);
  }
  report({ status: "Working out the cost…" });
  try {
    const request = requestOf(draft, parent);
    const { runs, files } = await post("/plan/draft", request);
    if (isLatest()) {
      setFiles(files);
    }
    const missing = files.filter((file) => !request.paths.some(({ given }) => given === file));
    if (missing.length > 0) {
      const remedy =
        draft.mode === "form" ? "give its whole path" : "choose its file, or give its whole path";
      throw new Error(`The service does not have ${missing[0]}: ${remedy} there.`);
    }
    const { spec } = runs[0];
    const cost = await post("/plan", { spec });
    const planned = { cost, spec, runCount: runs.length };
    // Reading the data is slow, so it is done only for a preview that somebody will see.
    if (isLatest()) {
      report({ ...planned, previewStatus: "Reading the data…" });
      report({ ...planned, ...(await loadPreview(spec)) });
    }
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
