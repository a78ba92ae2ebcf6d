// The actions that replace the text of the spec. A switch asks first if it would drop the edits of the user.

import * as format from "../../lib/format.js";
import { isSpecEdited, specFromFields, withGeneratedSpec } from "./draft.js";

const MAX_SPEC_BYTES = 256 * 1024;

export function specEditing(draft, change, confirm) {
  const fieldsText = format.yaml(specFromFields(draft));

  async function mayReplaceSpec(replacement) {
    if (!isSpecEdited(draft)) {
      return true;
    }
    return confirm(
      `You have edited the spec. Replacing it with ${replacement} loses the edits.`,
      "Replace it",
    );
  }

  async function writeFieldsAsSpec() {
    if (await mayReplaceSpec("what the fields say")) {
      change(withGeneratedSpec(fieldsText));
    } else {
      change({ mode: "spec" });
    }
  }

  async function switchMode(mode) {
    if (mode === "form") {
      change({ mode, fieldsTextAtSwitch: fieldsText });
    } else if (draft.specText.trim() && fieldsText === draft.fieldsTextAtSwitch) {
      change({ mode }); // The user only looked at the fields.
    } else {
      await writeFieldsAsSpec();
    }
  }

  async function openSpecFile(file) {
    if (!file) {
      return;
    }
    if (file.size > MAX_SPEC_BYTES) {
      throw new Error("A spec is 256 KiB at most.");
    }
    const text = await file.text();
    if (await mayReplaceSpec(file.name)) {
      change(withGeneratedSpec(text));
    }
  }

  return { writeFieldsAsSpec, switchMode, openSpecFile };
}
