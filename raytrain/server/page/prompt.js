// The prompt box: one prompt, and the answers of one or two checkpoints side by side.

import { get, stream } from "./api.js";
import { h, labelled, update } from "./dom.js";
import * as words from "./words.js";

export function promptBox(path) {
  const text = h("textarea", { rows: 3, maxlength: 100000, placeholder: "Once upon a time" });
  const isChat = h("input", { type: "checkbox" });
  const temperature = h("input", { type: "number", min: 0, max: 2, step: "any", value: 0.8, required: true });
  const tokens = h("input", { type: "number", min: 1, max: 2048, value: 100, required: true });
  const [first, second] = [h("select"), h("select")];
  const [answers, button] = [h("div", { class: "cards answers", "aria-live": "polite" }), h("button", { class: "primary" }, "Generate")];
  let [asking, otherRuns] = [null, null];

  async function onsubmit(event) {
    event.preventDefault();
    if (asking) return asking.abort();
    [asking, button.textContent] = [new AbortController(), "Stop"];
    // One seed for both, so that they differ only by their weights.
    const settings = { temperature: Number(temperature.value), max_tokens: Number(tokens.value), seed: Math.floor(Math.random() * 2 ** 31) };
    const question = isChat.checked ? { messages: [{ role: "user", content: text.value }] } : { prompt: text.value };
    const cards = [first, second].filter((each) => each.value).map((each) => answerCard(each, question, settings));
    answers.replaceChildren(...cards.map((each) => each.element));
    for (const card of cards) await card.fill(asking.signal);
    [asking, button.textContent] = [null, "Generate"];
  }

  const element = h(
    "section", { hidden: true }, h("h2", null, "Try it"),
    h("form", { class: "card prompt", onsubmit },
      labelled("Prompt", text),
      h("div", { class: "fields" },
        labelled("Checkpoint", first), labelled("Beside", second), labelled("Temperature", temperature), labelled("Tokens", tokens)),
      h("label", { class: "check" }, isChat, "Ask it as a chat"), button),
    answers,
  );

  async function show(run, { steps, best }) {
    if ((element.hidden = !steps.length)) return;
    otherRuns ??= (await get("/models")).data.filter((each) => each.id !== run.id);
    const own = () => steps.toReversed().map((step) => [`${run.id}@${step}`, `Step ${words.whole(step)}${step === best ? " (best)" : ""}`]);
    fill(first, [[run.id, "The newest"], ...own()]);
    fill(second, [["", "Nothing"], ...own(), ...otherRuns.map((each) => [each.id, `${each.name} (${each.id})`])]);
  }

  return { element, show };
}

// The choice stays on its checkpoint when newer ones push it down the list.
function fill(select, choices) {
  const chosen = select.value;
  update(select, choices.map(([value, label]) => h("option", { value }, label)));
  select.value = choices.some(([value]) => value === chosen) ? chosen : choices[0][0];
}

function answerCard(select, question, settings) {
  const [model, title] = [select.value, select.selectedOptions[0].text];
  const [caption, output, note] = [h("figcaption", { class: "quiet" }, title), h("span"), h("p", { class: "quiet" }, "Waiting for the model…")];
  const element = h("figure", { class: "card sample" }, caption, h("pre", null, h("b", null, question.prompt), output), note);

  async function fill(signal) {
    const body = { model, ...question, ...settings, stream: true, stream_options: { include_usage: true } };
    try {
      for await (const event of stream(question.messages ? "/chat/completions" : "/completions", body, signal)) {
        const [choice] = event.choices;
        output.append(choice?.text ?? choice?.delta.content ?? "");
        caption.textContent = title.startsWith("Step") ? title : `${title}, step ${event.model.split("@")[1]}`;
        const unseen = event.usage?.truncated_tokens;
        note.textContent = unseen ? `The model did not see the prompt's first ${words.whole(unseen)} tokens.` : "";
      }
    } catch (error) {
      [note.textContent, note.className] = signal.aborted ? ["Stopped.", "quiet"] : [error.message, "problem"];
    }
  }

  return { element, fill };
}
