// Sends files of data to the service. Each stands for one path of the spec, whatever its own name is.

import { upload } from "../../lib/api.js";
import { useRef, useState } from "../../lib/preact.js";

// In the returned object:
// - `send(given, file)` uploads the file for that path.
// - `sendFailedAgain(paths)` resolves to the draft's uploads once all have arrived, or else to null.
// - `transfers` has, by path, each `file` that has not arrived, with its `error` if it never will.
export function useUploads(draft, changeDraft) {
  const [transfers, setTransfers] = useState(new Map());
  const latest = useRef({ transfers, uploads: draft.uploads });

  function record(given, { transfer, uploaded }) {
    const others = (entries) => [...entries].filter(([path]) => path !== given);
    const uploads = others(Object.entries(latest.current.uploads));
    latest.current = {
      transfers: new Map([...others(latest.current.transfers), ...(transfer ? [[given, transfer]] : [])]),
      uploads: Object.fromEntries(uploaded ? [...uploads, [given, uploaded]] : uploads),
    };
    setTransfers(latest.current.transfers);
    changeDraft({ uploads: latest.current.uploads });
  }

  async function send(given, file) {
    record(given, { transfer: file && { file } });
    if (!file) {
      return;
    }
    let outcome;
    try {
      outcome = { uploaded: { name: file.name, path: await upload(file) } };
    } catch (error) {
      const message = `${file.name} was not uploaded. ${error.message} Submit sends it again.`;
      outcome = { transfer: { file, error: message } };
    }
    // The user may have chosen another file meanwhile.
    if (latest.current.transfers.get(given)?.file === file) {
      record(given, outcome);
    }
  }

  async function sendFailedAgain(paths) {
    const failed = paths.filter((given) => transfers.get(given)?.error);
    await Promise.all(failed.map((given) => send(given, transfers.get(given).file)));
    return paths.some((given) => latest.current.transfers.has(given)) ? null : latest.current.uploads;
  }

  return { send, sendFailedAgain, transfers };
}
