// The form that downloads a checkpoint, for transformers or for llama.cpp.

import { Problem } from "../../components/basics.js";
import { Form, Select } from "../../components/fields.js";
import { urlWithPass } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useAction } from "../../lib/hooks.js";
import { html, useState } from "../../lib/preact.js";
import { checkpointLabel } from "../../lib/runs.js";

// Each value is a GGUF file's quantization.
const FORMATS = [
  { value: "", label: "A folder for transformers" },
  { value: "f16", label: "GGUF, f16" },
  { value: "q8_0", label: "GGUF, q8_0" },
];

export function DownloadForm({ run, checkpoints }) {
  const { steps } = checkpoints;
  const newestStep = steps.at(-1);
  const [chosenStep, setChosenStep] = useState(newestStep);
  const [quantization, setQuantization] = useState("");
  const action = useAction();

  // A running run deletes its older checkpoints, and the chosen one may be among them.
  const step = steps.includes(chosenStep) ? chosenStep : newestStep;
  const stepOptions = steps
    .toReversed()
    .map((value) => ({ value, label: checkpointLabel(value, checkpoints) }));
  const unsavedNote = `The run is at step ${format.integer(run.step)}, which is not saved.`;
  return html`
    <${Form} class="card narrow" onSubmit=${() => action.run(() => download(run, step, quantization))}>
      <div class="pair">
        <${Select}
          label="Saved step"
          required
          options=${stepOptions}
          value=${step}
          onValue=${(value) => setChosenStep(Number(value))}
        />
        <${Select} label="Format" options=${FORMATS} value=${quantization} onValue=${setQuantization} />
      </div>
      ${newestStep < run.step && html`<p class="quiet">${unsavedNote}</p>`}
      <${Problem} message=${action.error} />
      <button class="primary" disabled=${action.isBusy}>Save the model</button>
    <//>
  `;
}

function modelUrl(run, step, quantization) {
  if (quantization) {
    return urlWithPass(`/runs/${run.id}/gguf`, { step, quantization });
  }
  return urlWithPass(`/runs/${run.id}/model`, { step });
}

async function download(run, step, quantization) {
  // A link cannot show why it failed, so the model is first asked for here.
  const response = await fetch(await modelUrl(run, step, quantization));
  if (!response.ok) {
    const answer = await response.json();
    throw new Error(answer.error);
  }
  await response.body.cancel();

  const link = document.createElement("a");
  link.href = await modelUrl(run, step, quantization);
  link.download = "";
  link.click();
}
