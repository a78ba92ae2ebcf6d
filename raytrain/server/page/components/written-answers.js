// What a model wrote for each item of a task, some items at a time.

import { useQuery } from "../lib/address.js";
import { get } from "../lib/api.js";
import * as format from "../lib/format.js";
import { useAction } from "../lib/hooks.js";
import { html, useEffect, useState } from "../lib/preact.js";
import { Button, Problem } from "./basics.js";
import { Checkbox } from "./fields.js";
import { numberColumn, Table, textColumn } from "./table.js";

const PAGE_SIZE = 20;
const COLUMNS = [
  numberColumn("Item", (answer) => format.integer(answer.item)),
  textColumn("Prompt", (answer) => html`<pre>${answer.prompt}</pre>`),
  textColumn("Expected", (answer) => html`<pre>${answer.expected.join("\nor ")}</pre>`),
  textColumn("Written", (answer) => html`<${Written} answer=${answer} />`),
  textColumn("Verdict", (answer) => (answer.is_right ? "right" : "wrong")),
];

// Returns the score whose answers are open, if any, and a function that opens another, or with {} none.
export function useOpenAnswers(results) {
  const [query, changeQuery] = useQuery();
  const keyOf = (result) => `${result.label}/${result.model}@${result.step}`;
  const opened = results.find((result) => keyOf(result) === query.answers);
  const view = {
    result: opened,
    onlyWrong: Boolean(query.wrong),
    offset: Math.max(0, parseInt(query.from) || 0),
  };

  function show({ result, onlyWrong, offset }) {
    changeQuery({ answers: result && keyOf(result), wrong: onlyWrong && "1", from: offset });
  }

  return [view, show];
}

export function WrittenAnswers({ runId, view, onShow }) {
  const { result, onlyWrong, offset } = view;
  const { label, model, step } = result;
  const [page, setPage] = useState(null);
  const { run, error } = useAction();
  useEffect(() => {
    let isWanted = true;
    const query = { task: label, model, wrong: onlyWrong, offset, limit: PAGE_SIZE };
    setPage(null);
    run(async () => {
      const answers = await get(`/runs/${runId}/answers`, step === null ? query : { ...query, step });
      if (isWanted) {
        setPage(answers);
      }
    });
    return () => {
      isWanted = false;
    };
  }, [runId, label, model, step, onlyWrong, offset]);

  const end = offset + (page?.answers.length ?? 0);
  const range = end > offset ? `${format.integer(offset + 1)} to ${format.integer(end)}` : "None";
  return html`
    <section class="written">
      <p class="name">${result.name ?? model}${step === null ? "" : `, at step ${format.integer(step)}`}</p>
      <p class="actions">
        <${Checkbox} label="Only the wrong ones" value=${onlyWrong} onValue=${(value) => onShow({ result, onlyWrong: value })} />
        <${Button}
          disabled=${offset === 0}
          onClick=${() => onShow({ ...view, offset: Math.max(0, offset - PAGE_SIZE) })}
        >
          Earlier
        <//>
        <${Button} disabled=${!page || end >= page.total} onClick=${() => onShow({ ...view, offset: end })}>
          Later
        <//>
        ${page && html`<span class="quiet">${range} of ${format.integer(page.total)}</span>`}
      </p>
      <${Problem} message=${error} />
      ${end > offset && html`<${Table} columns=${COLUMNS} rows=${page.answers} />`}
    </section>
  `;
}

function Written({ answer }) {
  const { written, taken, is_cut_off: isCutOff } = answer;
  const remarks = [];
  if (isCutOff) {
    remarks.push("cut off");
  }
  if (taken !== written.trim() && taken !== written) {
    remarks.push(taken === null ? "no answer found in it" : `taken as ${taken}`);
  }
  return html`<div>
    <pre>${written}</pre>
    <small class="quiet">${remarks.join("; ")}</small>
  </div>`;
}
