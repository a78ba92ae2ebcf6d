// Numbers, sizes and times as people read them.

export const NONE = "–";
const COUNT_UNITS = ["", "k", "M", "B", "T"];
const TICK_DIGITS = 12;
// toLocaleString() would make one of these anew for each value, which takes far longer than the formatting.
const NUMBERS = new Intl.NumberFormat("en-US");
const TICKS = new Intl.NumberFormat("en-US", { maximumFractionDigits: TICK_DIGITS });

function scaled(value, units, digits = 3) {
  if (value == null) {
    return NONE;
  }
  let unit = 0;
  while (Math.abs(Number(value.toPrecision(digits))) >= 1000 && unit < units.length - 1) {
    value /= 1000;
    unit += 1;
  }
  return `${Number(value.toPrecision(digits))}${units[unit]}`;
}

export function count(value) {
  return scaled(value, COUNT_UNITS);
}

export function bytes(value) {
  return scaled(value, [" B", " kB", " MB", " GB", " TB"]);
}

export function gibibytes(value) {
  return `${(value / 2 ** 30).toFixed(1)} GiB`;
}

export function flops(value) {
  return scaled(value / 1e9, [" GFLOPs", " TFLOPs", " PFLOPs", " EFLOPs"]);
}

export function integer(value) {
  return value == null ? NONE : NUMBERS.format(value);
}

export function plural(amount, noun) {
  return `${integer(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

export function loss(value) {
  return value == null ? NONE : value.toFixed(4);
}

export function percent(share) {
  return `${Number((100 * share).toPrecision(3))}%`;
}

function needsExponent(value) {
  const magnitude = Math.abs(value);
  return magnitude >= 1e15 || (magnitude > 0 && magnitude < 1e-3);
}

// JSON has no NaN, so the service sends null for it.
export function number(value) {
  if (value === null) {
    return "NaN";
  }
  if (needsExponent(value)) {
    return value.toExponential(2);
  }
  if (Math.abs(value) >= 1000) {
    return integer(Math.round(value));
  }
  return String(Number(value.toPrecision(4)));
}

// A tick keeps all its digits, since rounding would give neighbours the same label on a zoomed axis.
export function tick(value) {
  const exact = Number(value.toPrecision(TICK_DIGITS));
  if (needsExponent(exact)) {
    return exact.toExponential();
  }
  if (Math.abs(exact) >= 1e4) {
    return scaled(exact, COUNT_UNITS, TICK_DIGITS);
  }
  return TICKS.format(exact);
}

export function duration(totalSeconds) {
  if (totalSeconds == null) {
    return NONE;
  }
  const rounded = Math.round(Math.max(0, totalSeconds));
  const days = Math.floor(rounded / 86400);
  const hours = Math.floor(rounded / 3600) % 24;
  const minutes = Math.floor(rounded / 60) % 60;
  const seconds = rounded % 60;
  if (days) {
    return `${days}d ${hours}h`;
  }
  if (hours) {
    return `${hours}h ${minutes}m`;
  }
  if (minutes) {
    return `${minutes}m ${seconds}s`;
  }
  return `${seconds}s`;
}

export function since(timestamp) {
  return duration(Date.now() / 1000 - timestamp);
}

export function ago(timestamp) {
  return `${since(timestamp)} ago`;
}

export function fromNow(timestamp) {
  if (timestamp == null) {
    return NONE;
  }
  const seconds = timestamp - Date.now() / 1000;
  return seconds < 1 ? "now" : `in ${duration(seconds)}`;
}

export function time(timestamp) {
  return new Date(timestamp * 1000).toTimeString().slice(0, "00:00:00".length);
}

export function dateTime(timestamp) {
  const date = new Date(timestamp * 1000).toLocaleDateString("en-CA");
  return `${date} ${time(timestamp)}`;
}

export function dateAndMinute(timestamp) {
  return dateTime(timestamp).slice(0, -":00".length);
}

// The service's messages start in lower case and have no full stop.
export function sentence(text) {
  if (!text) {
    return "";
  }
  const capitalized = text[0].toUpperCase() + text.slice(1);
  return capitalized.endsWith(".") ? capitalized : `${capitalized}.`;
}

export function setting(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}

export function metricName(metric) {
  return metric.replace(/^eval\//, "");
}

export function commandLine(parts) {
  return parts.map(shellQuoted).join(" ");
}

function shellQuoted(part) {
  const isSafe = /^[\w@%+=:,./-]+$/.test(part);
  return isSafe ? part : `'${part.replaceAll("'", `'"'"'`)}'`;
}

// JSON is valid YAML, so only the first two levels are unfolded.
export function yaml(spec) {
  const lines = [];
  for (const [key, value] of Object.entries(spec)) {
    const isSection = value && typeof value === "object" && !Array.isArray(value);
    if (isSection && Object.keys(value).length > 0) {
      lines.push(`${key}:`);
      for (const [innerKey, innerValue] of Object.entries(value)) {
        lines.push(`  ${innerKey}: ${JSON.stringify(innerValue)}`);
      }
    } else {
      lines.push(`${key}: ${JSON.stringify(value)}`);
    }
  }
  return lines.join("\n");
}
