// Numbers, sizes and times as people read them.

const NONE = "–";

function scaled(value, units) {
  if (value == null) return NONE;
  let unit = 0;
  for (; Math.abs(value) >= 999.5 && unit < units.length - 1; unit++) value /= 1000;
  return `${Number(value.toPrecision(3))}${units[unit]}`;
}

export const count = (value) => scaled(value, ["", "k", "M", "B", "T"]);
export const size = (value) => scaled(value, [" B", " kB", " MB", " GB", " TB"]);
export const gibibytes = (value) => `${(value / 2 ** 30).toFixed(1)} GiB`;
export const flops = (value) => scaled(value / 1e9, [" GFLOPs", " TFLOPs", " PFLOPs", " EFLOPs"]);
export const whole = (value) => value.toLocaleString("en-US");
export const isCommand = (run) => ["command", "lease"].includes(run.kind);
export const steps = (run) => isCommand(run) && !run.last_step ? (run.step ? whole(run.step) : NONE)
  : `${whole(run.step)}/${run.last_step ? whole(run.last_step) : "∞"}`;
export const runSize = (run) => (run.kind !== "training" ? run.kind : count(run.parameters));
export const about = (run) => (run.kind !== "training" ? run.kind : `${count(run.parameters)} parameters`);
export const commandLine = (parts) => parts.map((part) => (/^[\w@%+=:,./-]+$/.test(part) ? part : `'${part.replaceAll("'", `'"'"'`)}'`)).join(" ");
export const loss = (value) => (value == null ? NONE : value.toFixed(4));
export const percent = (share) => `${Number((100 * share).toPrecision(3))}%`;

export function number(value) {
  if (value === null) return "NaN";
  const magnitude = Math.abs(value);
  if (magnitude >= 1e15 || (magnitude > 0 && magnitude < 1e-3)) return value.toExponential(2);
  return magnitude >= 1000 ? whole(Math.round(value)) : `${Number(value.toPrecision(4))}`;
}

export function duration(seconds) {
  if (seconds == null) return NONE;
  const all = Math.round(Math.max(0, seconds));
  const [days, hours, minutes] = [all / 86400, (all / 3600) % 24, (all / 60) % 60].map(Math.floor);
  if (days) return `${days}d ${hours}h`;
  return hours ? `${hours}h ${minutes}m` : minutes ? `${minutes}m ${all % 60}s` : `${all}s`;
}

export const since = (at) => duration(Date.now() / 1000 - at);
export const clock = (at) => new Date(at * 1000).toLocaleTimeString("en-GB");
export const moment = (at) => `${new Date(at * 1000).toLocaleDateString("en-CA")} ${clock(at)}`;

export function fromNow(at) {
  if (at == null) return NONE;
  const seconds = at - Date.now() / 1000;
  return seconds < 1 ? "now" : `in ${duration(seconds)}`;
}

// JSON is YAML too, so only the first two levels are unfolded.
export function yaml(spec) {
  const line = ([key, value]) => `${key}: ${JSON.stringify(value)}`;
  const isSection = (value) => value && typeof value === "object" && !Array.isArray(value) && Object.keys(value).length;
  const block = ([key, value]) => (isSection(value) ? [`${key}:`, ...Object.entries(value).map(line)].join("\n  ") : line([key, value]));
  return Object.entries(spec).map(block).join("\n");
}
