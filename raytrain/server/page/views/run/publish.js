// Where a run's model is on the Hub, and the form that has the service put it there.

import { Problem } from "../../components/basics.js";
import { binder, Checkbox, Form, Input, Select, VERBATIM } from "../../components/fields.js";
import { isWebAddress, visibility } from "../../components/links.js";
import { get, post } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useAction, useValues } from "../../lib/hooks.js";
import { html, useEffect, useState } from "../../lib/preact.js";

const GGUF_OPTIONS = [{ value: "", label: "None" }, "f16", "q8_0"];

function repoName(url) {
  return url.split("/").slice(-2).join("/");
}

// Each repository that got files, as the Hub last reported it, and what became of the last request.
export function HubStatus({ run }) {
  const current = { url: run.hub_url, private: run.hub_private, step: run.hub_step, is_confirmed: true };
  return html`
    <div class="on-the-hub">
      <${Repository} run=${run} repo=${current} isCurrent />
      ${run.hub_others.map((repo) => html`<${Repository} run=${run} repo=${repo} />`)}
      <${LastRequest} run=${run} />
    </div>
  `;
}

function Repository({ run, repo, isCurrent }) {
  if (!isWebAddress(repo.url)) {
    return null;
  }
  let opening = "On the Hub: ";
  if (!repo.is_confirmed) {
    opening = "Files were sent to ";
  } else if (!isCurrent && run.hub_url) {
    opening = "Also on the Hub, from an earlier request: ";
  }
  const isBehind = repo.step != null && repo.step !== run.step;
  const mayBeForgottenInPublic = !isCurrent && !repo.private;
  return html`
    <p class=${mayBeForgottenInPublic ? "caution" : null}>
      ${opening}<a href=${repo.url}>${repoName(repo.url)}</a>, <b>${visibility(repo.private)}</b>
      ${isBehind && `, with step ${format.integer(repo.step)}`}.
      ${!repo.is_confirmed && " The Hub has not confirmed them."}
    </p>
  `;
}

function LastRequest({ run }) {
  const { publishing, hub_request: request } = run;
  if (!publishing) {
    return null;
  }
  if (!/^(failed|trying again)/.test(publishing)) {
    return html`<p class="quiet">The model is ${publishing}.</p>`;
  }
  const isOnTheHub = run.hub_url || run.hub_others.length > 0;
  const opening = isOnTheHub ? "" : "The model is not on the Hub. ";
  const target = request ? ` as ${request.repo} (${visibility(request.private)})` : "";
  const outcome = publishing.replace(/^trying/, "is trying");
  return html`<${Problem} message="${opening}Publishing${target} ${outcome}" />`;
}

// The form opens with the last request, so that correcting one field changes no other.
function initialValues(run) {
  const last = run.hub_request;
  return {
    repo: last?.repo ?? (run.hub_url ? repoName(run.hub_url) : ""),
    token: "",
    isPrivate: last?.private ?? true,
    gguf: last?.gguf ?? "",
    include: last?.include ?? [],
  };
}

// A function that builds or patches the model, if the run has one.
function ownFunction(run) {
  const model = run.spec.model;
  return model.factory ?? model.patch ?? model.inherited?.[0].function;
}

// The modules of a model's own code: those that are published, and the `choices` that the user may add.
async function loadCode(run) {
  const path = `/runs/${run.id}/publication/code`;
  // Including the factory's own file adds nothing, but gets the list even where an import cannot be followed.
  const factoryFile = ownFunction(run).split(":")[0];
  const code = await get(path, { include: factoryFile });
  const choices = code.left_out.map((name) => ({ value: name, label: name }));
  try {
    await get(path);
  } catch {
    // The service cannot tell which modules the model needs, and wants the user to say so.
    choices.push({ value: factoryFile, label: "The model needs none of them" });
  }
  return { modules: code.modules, leavesOut: code.left_out.length > 0, choices };
}

export function PublishForm({ run, onDone }) {
  const [values, change] = useValues(initialValues(run));
  const bind = binder(values, change);
  const [code, setCode] = useState(null);
  const action = useAction();

  useEffect(() => {
    if (ownFunction(run)) {
      action.run(async () => setCode(await loadCode(run)));
    }
  }, []);

  async function publish() {
    // Only a module whose box the user can see is published.
    const offered = code?.choices.map((choice) => choice.value) ?? [];
    await post(`/runs/${run.id}/publication`, {
      repo: values.repo.trim(),
      private: values.isPrivate,
      gguf: values.gguf || null,
      include: offered.filter((name) => values.include.includes(name)),
      hub_token: values.token,
    });
    await onDone();
  }

  return html`
    <${Form} class="card narrow" onSubmit=${() => action.run(publish)}>
      <div class="pair">
        <${Input} label="Repository" required placeholder="user/my-model" ...${VERBATIM} ...${bind("repo")} />
        <${Input} label="Your Hub token" type="password" required autocomplete="off" ...${bind("token")} />
      </div>
      <${Select} label="A GGUF file too" options=${GGUF_OPTIONS} ...${bind("gguf")} />
      <${Checkbox} label="Private" ...${bind("isPrivate")} />
      ${code && html`<${ModuleChoices} code=${code} ...${bind("include")} />`}
      <p class="quiet">The token needs write access. The service forgets it once the upload is over.</p>
      <${Problem} message=${action.error} />
      <button class="primary">Upload to the Hub, in ${visibility(values.isPrivate)}</button>
    <//>
  `;
}

function ModuleChoices({ code, value: included, onValue }) {
  const boxes = code.choices.map(({ value, label }) => {
    const others = included.filter((name) => name !== value);
    const toggle = (isTicked) => onValue(isTicked ? [...others, value] : others);
    return html`<${Checkbox} label=${label} value=${included.includes(value)} onValue=${toggle} />`;
  });
  return html`
    <div class="stack">
      <p>The model's code is published too: ${code.modules.join(", ")}.</p>
      ${code.leavesOut && html`<p class="quiet">These are left out, unless you tick them:</p>`}
      ${boxes}
    </div>
  `;
}
