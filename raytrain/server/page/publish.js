// Where a run's model is on the Hub, and the form that has the service put it there.

import { call, get } from "./api.js";
import { h, isWebAddress, labelled, visibility } from "./dom.js";
import * as words from "./words.js";

const nameOf = (url) => url.split("/").slice(-2).join("/");

// Each repository that got files, as the Hub last reported it, and what became of the last request.
export function hubState(run) {
  const repos = [run.hub_url && { url: run.hub_url, private: run.hub_private, step: run.hub_step, is_confirmed: true }, ...run.hub_others];
  const line = (repo, index) => repo && isWebAddress(repo.url) && h("p", { class: index > 0 && !repo.private ? "caution" : null },
    !repo.is_confirmed ? "Files were sent to " : index > 0 && run.hub_url ? "Also on the Hub, from an earlier request: " : "On the Hub: ",
    h("a", { href: repo.url }, nameOf(repo.url)), ", ", h("b", null, visibility(repo.private)),
    (repo.step ?? run.step) !== run.step && `, with step ${words.whole(repo.step)}`,
    repo.is_confirmed ? "." : ". The Hub has not confirmed them.");
  const hasTrouble = /^(failed|trying again)/.test(run.publishing ?? "");
  const asked = run.hub_request ? ` as ${run.hub_request.repo} (${visibility(run.hub_request.private)})` : "";
  const nowhere = repos.some(Boolean) ? "" : "The model is not on the Hub. ";
  return h("div", { class: "on-the-hub" }, repos.map(line), hasTrouble
    ? h("p", { class: "problem", role: "alert" }, `${nowhere}Publishing${asked} ${run.publishing.replace(/^trying/, "is trying")}`)
    : run.publishing && h("p", { class: "quiet" }, `The model is ${run.publishing}.`));
}

export function publishForm(path, onDone) {
  const repo = h("input", { required: true, placeholder: "user/my-model", spellcheck: "false", autocapitalize: "off" });
  const token = h("input", { type: "password", required: true, autocomplete: "off" });
  const isPrivate = h("input", { type: "checkbox", checked: true });
  const gguf = h("select", null, ["", "f16", "q8_0"].map((value) => h("option", { value }, value || "None")));
  const modules = h("div", { class: "stack", hidden: true });
  const problem = h("p", { class: "problem", role: "alert" });
  const submit = h("button", { class: "primary" });
  const showChoice = () => (submit.textContent = `Upload to the Hub, in ${visibility(isPrivate.checked)}`);

  async function onsubmit(event) {
    event.preventDefault();
    const include = [...modules.querySelectorAll("input:checked")].map((box) => box.value);
    const wish = { repo: repo.value.trim(), private: isPrivate.checked, gguf: gguf.value || null, include };
    try {
      await call("POST", `${path}/publication`, { ...wish, hub_token: token.value });
      form.hidden = true;
      token.value = "";
      await onDone();
    } catch (error) {
      problem.textContent = error.message;
    }
  }

  // It opens with the last request, so that correcting one field changes no other.
  async function toggle(run) {
    form.hidden = !form.hidden;
    if (form.hidden) return;
    const last = run.hub_request;
    repo.value = last?.repo ?? (run.hub_url ? nameOf(run.hub_url) : "");
    isPrivate.checked = last?.private ?? true;
    gguf.value = last?.gguf ?? "";
    problem.textContent = "";
    showChoice();
    if (run.spec.model.factory) await listModules(run.spec, last?.include ?? []).catch((error) => (problem.textContent = error.message));
  }

  async function listModules(spec, included) {
    // Naming the factory's own file adds nothing, and gets the list even where an import cannot be followed.
    const ownFile = spec.model.factory.split(":")[0];
    const code = await get(`${path}/publication/code?${new URLSearchParams({ include: ownFile })}`);
    const box = (value, label) => h("label", { class: "check" }, h("input", { type: "checkbox", value, checked: included.includes(value) }), label);
    const mustChoose = await get(`${path}/publication/code`).then(() => false, () => true);
    modules.replaceChildren(h("p", null, `The model's code is published too: ${code.modules.join(", ")}.`));
    if (code.left_out.length) {
      modules.append(h("p", { class: "quiet" }, "These are left out, unless you tick them:"), ...code.left_out.map((name) => box(name, name)));
    }
    if (mustChoose) modules.append(box(ownFile, "The model needs none of them"));
    modules.hidden = false;
  }

  const form = h(
    "form",
    { class: "card narrow", hidden: true, onsubmit, onchange: showChoice },
    h("div", { class: "pair" }, labelled("Repository", repo), labelled("Your Hub token", token)),
    labelled("A GGUF file too", gguf),
    h("label", { class: "check" }, isPrivate, "Private"),
    modules,
    h("p", { class: "quiet" }, "The token needs write access. The service forgets it once the upload is over."),
    problem,
    submit,
  );
  return { element: form, toggle };
}
