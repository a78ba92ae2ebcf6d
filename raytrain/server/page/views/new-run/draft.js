// What the form for a new run holds, and the specs that follow from it.

import { get, post } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useValues } from "../../lib/hooks.js";
import { useLayoutEffect } from "../../lib/preact.js";
import { DRAFT_PREFIX, me } from "../../lib/session.js";

const EMPTY_DRAFT = {
  mode: "form", // or "spec"

  // The few fields.
  name: "",
  tokens: "2M",
  dataKind: "builtin",
  location: "",
  column: "",

  // The spec.
  specText: "",
  vary: "",
  seeds: "1",
  startAs: "copy",
  // The text that the page last put into the spec. Any other text has edits of the user's.
  generatedText: "",
  // What the fields amounted to when the user went from the spec to them.
  fieldsTextAtSwitch: "",

  // Each uploaded file's path on the service, by its name.
  uploads: {},
  lastUpload: null,
};

// Returns the draft, and a function that changes some of its values. The draft outlasts Back and a reload.
export function useDraft(parent, presets) {
  const storageKey = DRAFT_PREFIX + (parent?.id ?? "");

  function initialDraft() {
    const draft = {
      ...EMPTY_DRAFT,
      preset: Object.keys(presets)[0],
      owner: me.name ?? localStorage.user ?? "",
    };
    if (parent) {
      Object.assign(draft, withGeneratedSpec(parent.copyText));
    }
    Object.assign(draft, JSON.parse(sessionStorage.getItem(storageKey) ?? "{}"));
    if (me.role === "member") {
      draft.owner = me.name;
    }
    return draft;
  }

  const [draft, change] = useValues(initialDraft);
  useLayoutEffect(() => sessionStorage.setItem(storageKey, JSON.stringify(draft)), [draft]);
  return [draft, change];
}

export function withGeneratedSpec(text) {
  return { mode: "spec", specText: text, generatedText: text };
}

export function isSpecEdited(draft) {
  return draft.specText.trim() !== "" && draft.specText !== draft.generatedText;
}

export function takesUploads(draft) {
  return draft.mode === "spec" || draft.dataKind === "upload";
}

export function lacksData(draft) {
  if (draft.mode === "spec") {
    return !draft.specText.trim();
  }
  if (draft.dataKind === "upload") {
    return !draft.lastUpload;
  }
  return draft.dataKind !== "builtin" && !draft.location.trim();
}

export function specFromFields(draft) {
  return {
    name: draft.name.trim() || "run",
    recipe: "tuned",
    model: { preset: draft.preset },
    data: { sources: [sourceFromFields(draft)] },
    train: { tokens: draft.tokens.trim() },
  };
}

function sourceFromFields(draft) {
  const column = draft.column.trim() || undefined;
  switch (draft.dataKind) {
    case "upload":
      return { path: draft.lastUpload ?? undefined, column };
    case "path":
      return { path: draft.location.trim(), column };
    case "hub":
      return { hub: draft.location.trim(), column };
    default:
      return { builtin: "python-stdlib" };
  }
}

export async function loadParent(id) {
  const path = `/runs/${encodeURIComponent(id)}`;
  const [recipe, checkpoints] = await Promise.all([get(`${path}/recipe`), get(`${path}/checkpoints`)]);
  return { id, copyText: inheritedText(recipe), canFork: checkpoints.steps.length > 0 };
}

export async function loadForkText(id) {
  const path = `/runs/${encodeURIComponent(id)}`;
  const [spec, checkpoints] = await Promise.all([get(`${path}/spec`), get(`${path}/checkpoints`)]);
  const checkpoint = { ...spec.checkpoint, from: `run:${id}@${checkpoints.steps.at(-1)}` };
  return inheritedText({ ...spec, name: `${spec.name}-fork`, checkpoint });
}

// A new run must not publish over its parent's model, nor carry the note about it.
function inheritedText(spec) {
  const inherited = { ...spec };
  delete inherited.publish;
  delete inherited.note;
  return format.yaml(inherited);
}

// The runs that the draft would submit: one, or the members of a sweep.
export async function membersOf(draft) {
  let members = [{ overrides: {}, spec: specFromFields(draft) }];
  if (draft.mode === "spec") {
    const vary = draft.vary.split("\n").filter((line) => line.trim());
    members = await post("/specs", { text: draft.specText, vary, seeds: Number(draft.seeds) || 1 });
  }
  return members.map((member) => ({ ...member, spec: withUploadedPaths(member.spec, draft.uploads) }));
}

// A spec names an uploaded file as it is named on this device, and the service needs the path of its copy.
function withUploadedPaths(spec, uploads) {
  return JSON.parse(JSON.stringify(spec), (key, value) => {
    const isRelativePath = key === "path" && typeof value === "string" && !/^\/|:\/\//.test(value);
    if (!isRelativePath) {
      return value;
    }
    const name = value.split("/").at(-1);
    if (!Object.hasOwn(uploads, name)) {
      throw new Error(
        `The service does not have ${value}: choose it as the file, or give its whole path there.`,
      );
    }
    return uploads[name];
  });
}
