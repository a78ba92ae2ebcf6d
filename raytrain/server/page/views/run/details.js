// The lower part of a run's view: its output, attempts, time, fast paths, metrics and provenance.

import { Empty, Section } from "../../components/basics.js";
import { numberColumn, Table, textColumn } from "../../components/table.js";
import * as format from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { isCommand, isTraining } from "../../lib/runs.js";

const PRIVATE_PARTS = {
  training: "Its data, its samples and its log",
  evaluation: "Its files and its log",
};
const ATTEMPT_COLUMNS = [
  numberColumn("#", (attempt) => attempt.number),
  textColumn("Started", (attempt) => format.dateTime(attempt.started_at)),
  numberColumn("Lasted", describeDuration),
  numberColumn("From step", (attempt) => format.integer(attempt.first_step)),
  textColumn("Where", (attempt) => attempt.workers.map(describeDevice).join(", ")),
  textColumn("Outcome", describeOutcome),
];
const READING_COLUMNS = [
  textColumn("Metric", (reading) => reading.metric),
  numberColumn("Value", (reading) => format.number(reading.value)),
  textColumn("Unit", (reading) => reading.unit),
  textColumn("Origin", (reading) => reading.origin),
];

export function Output({ run, samples }) {
  if (run.is_redacted) {
    const parts = PRIVATE_PARTS[run.kind] ?? "Its command line and its output";
    return html`<section><${Empty}>${parts} are for ${run.owner} and the admins alone.<//></section>`;
  }
  if (isTraining(run)) {
    return html`<${Section} title="Samples"><${Samples} run=${run} samples=${samples} /><//>`;
  }
  if (isCommand(run)) {
    return html`<${Section} title="Command"><${Command} spec=${run.spec} /><//>`;
  }
  return null;
}

function Samples({ run, samples }) {
  if (samples.length === 0) {
    const isOn = run.spec.train?.sample_tokens;
    const text = isOn ? "Text from the model appears here as it trains." : "They are turned off.";
    return html`<${Empty}>${text}<//>`;
  }
  const shown = samples.length > 3 ? [samples[0], samples[1], samples.at(-1)] : samples;
  const cards = shown.map(
    (sample) => html`
      <figure class="card sample">
        <figcaption class="quiet">Step ${format.integer(sample.step)}</figcaption>
        <pre>${sample.text}</pre>
      </figure>
    `,
  );
  return html`<div class="cards">${cards}</div>`;
}

function Command({ spec }) {
  const where = spec.host ? `In ${spec.folder} on ${spec.host}.` : `In a copy of ${spec.folder}.`;
  return html`
    <div class="card">
      <pre>${format.commandLine(spec.command)}</pre>
      <p class="quiet">${where}</p>
    </div>
  `;
}

export function Attempts({ attempts }) {
  if (attempts.length === 0) {
    return html`<${Empty}>It has not had a worker yet.<//>`;
  }
  return html`<${Table} columns=${ATTEMPT_COLUMNS} rows=${attempts} />`;
}

function describeDuration(attempt) {
  const end = attempt.ended_at ?? Date.now() / 1000;
  return format.duration(end - attempt.started_at);
}

function describeDevice({ device, host }) {
  return `${device} on ${host}`;
}

function describeOutcome(attempt) {
  const outcome = attempt.outcome?.replaceAll("_", " ") ?? "running";
  return attempt.detail ? `${outcome}: ${attempt.detail}` : outcome;
}

export function TimeSpent({ time }) {
  const columns = [
    textColumn("Part", ([part]) => part),
    numberColumn("Time", ([, seconds]) =>
      seconds < 60 ? `${seconds.toFixed(2)} s` : format.duration(seconds),
    ),
    numberColumn("Share", ([, seconds]) => `${((100 * seconds) / time.total_seconds).toFixed(1)}%`),
  ];
  const speeds =
    time.in_steps &&
    time.whole_run &&
    `${describeThroughput(time.in_steps)} in its steps, and ` +
      `${describeThroughput(time.whole_run)} over all its time on workers.`;
  return html`
    <${Table} columns=${columns} rows=${Object.entries(time.seconds)} />
    ${speeds && html`<p class="quiet">${speeds}</p>`}
  `;
}

function describeThroughput(throughput) {
  const speed = `${format.integer(Math.round(throughput.tokens_per_second))} tokens/s`;
  return throughput.mfu === null ? speed : `${speed} (${format.percent(throughput.mfu)} MFU)`;
}

export function FastPaths({ run }) {
  if (run.fast_paths.length === 0) {
    return html`<${Empty}>Its first worker chooses them.<//>`;
  }
  const columns = [
    textColumn("Path", (path) => `train.${path.name}`),
    textColumn("Used", (path) => (path.used ? "yes" : "no")),
  ];
  if (!run.is_redacted) {
    columns.push(textColumn("Why", (path) => path.reason));
  }
  return html`<${Table} columns=${columns} rows=${run.fast_paths} />`;
}

export function Readings({ readings }) {
  return html`<${Table} columns=${READING_COLUMNS} rows=${readings} />`;
}

export function Provenance({ provenance }) {
  const { commit, sources, environments, sizes } = provenance;
  const facts = [
    ["Command", format.commandLine(provenance.command)],
    ["Overrides", format.commandLine(provenance.overrides)],
    ["Commit", commit && provenance.is_dirty ? `${commit}, with changes` : commit],
    ...sources.map((source) => [`Data for ${source.use}`, describeSource(source)]),
    ["Tokenizer", provenance.tokenizer],
    ["Base model", provenance.base_model],
    ["Own code", provenance.code],
    ["Workers", sizes.some((span) => span.workers > 1) && sizes.map(describeSize).join("; ")],
    ...environments.map((environment) => [
      `Attempt ${environment.attempt}`,
      describeEnvironment(environment),
    ]),
  ];
  const known = facts.filter(([, value]) => value);
  const items = known.map(([name, value]) => html`<dt>${name}</dt><dd>${value}</dd>`);
  return html`<dl class="facts">${items}</dl>`;
}

function describeSource({ location, bytes, file_count, hash }) {
  if (bytes === null) {
    return `${location}: at the commit ${hash}`;
  }
  return `${location}: ${format.plural(file_count, "file")}, ${format.bytes(bytes)}, hash ${hash}`;
}

function describeSize({ workers, first_step, last_step }) {
  return `${workers} for steps ${format.integer(first_step)} to ${format.integer(last_step)}`;
}

function describeEnvironment(environment) {
  const versions = Object.entries(environment.versions).map(([name, version]) => `${name} ${version}`);
  return `${describeDevice(environment)}; ${versions.join(", ")}`;
}
