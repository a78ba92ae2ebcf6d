// Sends a file of data to the service.

import { upload } from "../../lib/api.js";
import { useRef, useState } from "../../lib/preact.js";

// In the returned object:
// - `send(file)` uploads the file, and resolves to the changes that this made to the draft, or to null.
// - `pendingFile` is the file that is on its way.
// - `failure` has the `file` that did not arrive, and the `error`.
export function useUpload(draft, changeDraft) {
  const [state, setState] = useState({});
  const chosenFile = useRef(null);
  const uploads = useRef(draft.uploads);

  async function send(file) {
    chosenFile.current = file;
    changeDraft({ lastUpload: null });
    setState({ pendingFile: file });
    if (!file) {
      return null;
    }

    let failure = null;
    try {
      const path = await upload(file);
      uploads.current = { ...uploads.current, [file.name]: path };
    } catch (error) {
      const message = `${file.name} was not uploaded. ${error.message} Submit sends it again.`;
      failure = { file, error: new Error(message) };
    }

    const changes = { uploads: uploads.current };
    // The user may have chosen another file meanwhile.
    if (file === chosenFile.current) {
      changes.lastUpload = failure ? null : file.name;
      setState({ failure });
    }
    changeDraft(changes);
    return failure ? null : changes;
  }

  return { send, pendingFile: state.pendingFile, failure: state.failure };
}
