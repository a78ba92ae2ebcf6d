// The form that downloads a checkpoint, for transformers or for llama.cpp.

import { urlWithPass } from "./api.js";
import { h, labelled, update } from "./dom.js";
import * as words from "./words.js";

const FORMATS = [["", "A folder for transformers"], ["f16", "GGUF, f16"], ["q8_0", "GGUF, q8_0"]];

export function downloadForm(path) {
  const [step, format] = [h("select", { required: true }), h("select", null, FORMATS.map(([value, label]) => h("option", { value }, label)))];
  const [problem, button] = [h("p", { class: "problem", role: "alert" }), h("button", { class: "primary" }, "Save the model")];

  const behind = h("p", { class: "quiet" });

  async function onsubmit(event) {
    event.preventDefault();
    const [route, query] = format.value ? ["gguf", `&quantization=${format.value}`] : ["model", ""];
    const address = async () => `${await urlWithPass(`${path}/${route}`)}&step=${step.value}${query}`;
    [problem.textContent, button.disabled] = ["", true];
    try {
      // A link cannot show why it failed, so the model is first asked for here.
      const trial = await fetch(await address());
      if (!trial.ok) throw new Error((await trial.json()).error);
      await trial.body.cancel();
      h("a", { href: await address(), download: true }).click();
    } catch (error) {
      problem.textContent = error.message;
    }
    button.disabled = false;
  }

  const element = h("form", { class: "card narrow", hidden: true, onsubmit },
    h("div", { class: "pair" }, labelled("Saved step", step), labelled("Format", format)), behind, problem, button);

  function show(run, { steps, best }) {
    behind.textContent = steps.length && steps.at(-1) < run.step ? `The run is at step ${words.whole(run.step)}, which is not saved.` : "";
    const chosen = !element.hidden && steps.includes(Number(step.value)) && step.value;
    const options = steps.toReversed().map((each) => h("option", { value: each }, words.whole(each) + (each === best ? " (best)" : "")));
    update(step, options.length ? options : h("option", { value: "" }, "None yet"));
    step.value = chosen || (steps.at(-1) ?? "");
  }

  return { element, show };
}
