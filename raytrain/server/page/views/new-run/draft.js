// What the form for a new run holds, and the request that follows from it.

import { useValues } from "../../lib/hooks.js";
import { useLayoutEffect } from "../../lib/preact.js";
import { DRAFT_PREFIX, me } from "../../lib/session.js";

// The choices of "Start as". The service decides what each `startAs` means.
export const STARTS = {
  copy: { startAs: "copy", label: "A copy: the same spec, from the start" },
  rerun: { startAs: "rerun", label: "A rerun: again from the checkpoint that it was forked at" },
  fork: { startAs: "fork", label: "A fork: on from a checkpoint" },
  sweep: { startAs: "copy", label: "A sweep of copies", isSweep: true },
  forks: { startAs: "fork", label: "A sweep of forks", isSweep: true },
};

const EMPTY_DRAFT = {
  mode: "form", // or "spec", or "run" for one that starts from a run

  // The few fields.
  name: "",
  tokens: "2M",
  dataKind: "builtin",
  location: "",
  column: "",
  dataFile: "",

  // The spec.
  specText: "",
  // The text that the page last put into the spec. Any other text has edits of the user's.
  generatedText: "",
  // What the fields amounted to when the user went from the spec to them.
  fieldsTextAtSwitch: "",

  // From a run.
  start: "copy",
  at: "", // a step, or else the newest checkpoint
  changes: "",

  vary: "",
  seeds: "1",

  // For each path as the spec writes it: the `name` of the file that was chosen, and its `path` on the service.
  uploads: {},
};

// Returns the draft, a function that changes some of its values, and one that discards it.
// The draft outlasts Back and a reload.
export function useDraft(parent, presets) {
  const storageKey = DRAFT_PREFIX + (parent?.run.id ?? "");

  function initialDraft() {
    const draft = {
      ...EMPTY_DRAFT,
      preset: Object.keys(presets)[0],
      owner: me.name ?? localStorage.user ?? "",
      ...JSON.parse(sessionStorage.getItem(storageKey) ?? "{}"),
    };
    if (parent) {
      draft.mode = "run";
    }
    if (me.role === "member") {
      draft.owner = me.name;
    }
    return draft;
  }

  const [draft, change] = useValues(initialDraft);
  useLayoutEffect(() => sessionStorage.setItem(storageKey, JSON.stringify(draft)), [draft]);
  return [draft, change, () => sessionStorage.removeItem(storageKey)];
}

export function withGeneratedSpec(text) {
  return { mode: "spec", specText: text, generatedText: text };
}

export function isSpecEdited(draft) {
  return draft.specText.trim() !== "" && draft.specText !== draft.generatedText;
}

export function isFork(draft) {
  return draft.mode === "run" && STARTS[draft.start].startAs === "fork";
}

export function showsVary(draft) {
  return draft.mode === "spec" || (draft.mode === "run" && Boolean(STARTS[draft.start].isSweep));
}

// Says what the user must fill in before the draft means anything, if there is such a thing.
export function whatIsLacking(draft) {
  if (draft.mode === "run") {
    const isVaried = draft.vary.trim() || Number(draft.seeds) > 1;
    return showsVary(draft) && !isVaried ? "Give a key to vary, or several seeds" : null;
  }
  if (draft.mode === "spec") {
    return draft.specText.trim() ? null : "Give a spec";
  }
  const source = draft.dataKind === "upload" ? draft.dataFile : draft.location.trim();
  return draft.dataKind === "builtin" || source ? null : "Name the data";
}

export function specFromFields(draft) {
  return {
    name: draft.name.trim() || "run",
    recipe: "tuned",
    model: { preset: draft.preset },
    data: { sources: [sourceFromFields(draft)] },
    train: { tokens: draft.tokens.trim() },
    resources: { workers: "auto" },
  };
}

function sourceFromFields(draft) {
  const column = draft.column.trim() || undefined;
  switch (draft.dataKind) {
    case "upload":
      return { path: draft.dataFile || undefined, column };
    case "path":
      return { path: draft.location.trim(), column };
    case "hub":
      return { hub: draft.location.trim(), column };
    default:
      return { builtin: "python-stdlib" };
  }
}

// The cost and the submit both go by this request. It has nothing but the fields that are on the screen.
export function requestOf(draft, parent) {
  const request = draft.mode === "run" ? startOf(draft, parent) : { text: textOf(draft) };
  if (showsVary(draft)) {
    request.vary = linesOf(draft.vary);
    request.seeds = Number(draft.seeds) || 1;
  }
  const takesUploads = draft.mode !== "form" || draft.dataKind === "upload";
  const uploads = takesUploads ? Object.entries(draft.uploads) : [];
  request.paths = uploads.map(([given, { path }]) => ({ given, path }));
  return request;
}

function textOf(draft) {
  return draft.mode === "spec" ? draft.specText : JSON.stringify(specFromFields(draft));
}

function startOf(draft, { run, checkpoints }) {
  const start = { run: run.id, start_as: STARTS[draft.start].startAs, changes: linesOf(draft.changes) };
  if (isFork(draft)) {
    start.at = draft.at ? Number(draft.at) : checkpoints.steps.at(-1);
  }
  return start;
}

function linesOf(text) {
  const lines = text.split("\n").map((line) => line.trim());
  return lines.filter(Boolean);
}
