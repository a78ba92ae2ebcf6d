// The form that has the service put a run's model on the Hub.

import { call } from "./api.js";
import { h, labelled } from "./dom.js";

export function publishForm(path, onDone) {
  const repo = h("input", { required: true, placeholder: "user/my-model", spellcheck: "false", autocapitalize: "off" });
  const token = h("input", { type: "password", required: true, autocomplete: "off" });
  const isPrivate = h("input", { type: "checkbox" });
  const gguf = h("select", null, ["", "f16", "q8_0"].map((value) => h("option", { value }, value || "None")));
  const problem = h("p", { class: "problem", role: "alert" });

  async function onsubmit(event) {
    event.preventDefault();
    try {
      await call("POST", `${path}/publication`, { repo: repo.value.trim(), private: isPrivate.checked, gguf: gguf.value || null, hub_token: token.value });
      [form.hidden, token.value, problem.textContent] = [true, "", ""];
      await onDone();
    } catch (error) {
      problem.textContent = error.message;
    }
  }

  const form = h(
    "form",
    { class: "card narrow", hidden: true, onsubmit },
    h("div", { class: "pair" }, labelled("Repository", repo), labelled("Your Hub token", token)),
    labelled("A GGUF file too", gguf),
    h("label", { class: "check" }, isPrivate, "Private"),
    h("p", { class: "quiet" }, "The token needs write access. The service forgets it once the upload is over."),
    problem,
    h("button", { class: "primary" }, "Upload to the Hub"),
  );
  return form;
}
