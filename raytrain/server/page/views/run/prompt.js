// The prompt box: one prompt, and the answers of one or two checkpoints side by side.

import { Problem, Section } from "../../components/basics.js";
import { binder, Checkbox, Form, Input, Select, TextArea } from "../../components/fields.js";
import { get, stream } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useAction, useValues } from "../../lib/hooks.js";
import { html, useEffect, useState } from "../../lib/preact.js";
import { checkpointLabel } from "../../lib/runs.js";

const DEFAULTS = { prompt: "", first: "", second: "", temperature: "0.8", maxTokens: "100", isChat: false };

export function PromptBox({ run, checkpoints }) {
  const [values, change] = useValues(DEFAULTS);
  const bind = binder(values, change);
  const { otherModels, listingError } = useOtherModels(run);
  const { answers, isGenerating, generate, stop } = useGeneration();

  const ownSteps = checkpoints.steps.toReversed().map((step) => ({
    value: `${run.id}@${step}`,
    label: `Step ${checkpointLabel(step, checkpoints)}`,
  }));
  const firstOptions = [{ value: run.id, label: "The newest" }, ...ownSteps];
  const secondOptions = [{ value: "", label: "Nothing" }, ...ownSteps, ...otherModels];
  const first = chosenOption(firstOptions, values.first);
  const second = chosenOption(secondOptions, values.second);
  const models = second.value ? [first, second] : [first];

  return html`
    <${Section} title="Try it">
      <${Form} class="card prompt" onSubmit=${isGenerating ? stop : () => generate(models, values)}>
        <${TextArea}
          label="Prompt"
          rows="3"
          maxlength="100000"
          placeholder="Once upon a time"
          ...${bind("prompt")}
        />
        <div class="fields">
          <${Select} label="Checkpoint" options=${firstOptions} ...${bind("first")} value=${first.value} />
          <${Select} label="Beside" options=${secondOptions} ...${bind("second")} value=${second.value} />
          <${Input}
            label="Temperature"
            type="number"
            min="0"
            max="2"
            step="any"
            required
            ...${bind("temperature")}
          />
          <${Input} label="Tokens" type="number" min="1" max="2048" required ...${bind("maxTokens")} />
        </div>
        <${Checkbox} label="Ask it as a chat" ...${bind("isChat")} />
        ${listingError && html`<${Problem} message="Other runs are not listed. ${listingError}" />`}
        <button class="primary">${isGenerating ? "Stop" : "Generate"}</button>
      <//>
      <div class="cards answers" aria-live="polite">
        ${answers.map((answer) => html`<${Answer} answer=${answer} />`)}
      </div>
    <//>
  `;
}

// The chosen checkpoint may have been deleted since.
function chosenOption(options, value) {
  return options.find((option) => option.value === value) ?? options[0];
}

function useOtherModels(run) {
  const [otherModels, setOtherModels] = useState([]);
  const listing = useAction();

  async function load() {
    const { data } = await get("/models");
    const others = data.filter((model) => model.id !== run.id);
    setOtherModels(others.map((model) => ({ value: model.id, label: `${model.name} (${model.id})` })));
  }

  useEffect(() => {
    listing.run(load);
  }, []);
  return { otherModels, listingError: listing.error };
}

function useGeneration() {
  const [answers, setAnswers] = useState([]);
  const [controller, setController] = useState(null);

  async function generate(models, values) {
    const ownController = new AbortController();
    setController(ownController);
    const body = requestBody(values);
    const waiting = { prompt: body.prompt, text: "", note: "Waiting for the model…" };
    setAnswers(models.map((model) => ({ ...waiting, caption: model.label })));

    for (const [index, model] of models.entries()) {
      const update = (changes) => setAnswers((all) => all.with(index, { ...all[index], ...changes }));
      await streamAnswer(model, body, ownController.signal, update);
    }
    setController(null);
  }

  return { answers, isGenerating: controller !== null, generate, stop: () => controller.abort() };
}

function requestBody({ prompt, isChat, temperature, maxTokens }) {
  return {
    ...(isChat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    temperature: Number(temperature),
    max_tokens: Number(maxTokens),
    // Both models get this seed, so that their answers differ only by their weights.
    seed: Math.floor(Math.random() * 2 ** 31),
    stream: true,
    stream_options: { include_usage: true },
  };
}

async function streamAnswer(model, body, signal, update) {
  const path = body.messages ? "/chat/completions" : "/completions";
  const namesItsStep = model.value.includes("@");
  let text = "";
  try {
    for await (const event of stream(path, { ...body, model: model.value }, signal)) {
      const [choice] = event.choices;
      text += choice?.text ?? choice?.delta.content ?? "";
      const step = event.model.split("@")[1];
      const unseen = event.usage?.truncated_tokens;
      update({
        text,
        caption: namesItsStep ? model.label : `${model.label}, step ${step}`,
        note: unseen ? `The model did not see the prompt's first ${format.integer(unseen)} tokens.` : null,
      });
    }
  } catch (error) {
    update(signal.aborted ? { note: "Stopped." } : { note: error.message, hasFailed: true });
  }
}

function Answer({ answer }) {
  return html`
    <figure class="card sample">
      <figcaption class="quiet">${answer.caption}</figcaption>
      <pre><b>${answer.prompt}</b>${answer.text}</pre>
      ${answer.note && html`<p class=${answer.hasFailed ? "problem" : "quiet"}>${answer.note}</p>`}
    </figure>
  `;
}
