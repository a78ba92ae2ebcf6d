// Columns that several tables of runs share.

import { html } from "../lib/preact.js";
import { sizeOf } from "../lib/runs.js";
import { RunBadge } from "./basics.js";
import { AuthorLink, HubLink, RunLink } from "./links.js";
import { numberColumn, textColumn } from "./table.js";

export const NAME = textColumn("Name", (run) => html`<${RunLink} run=${run} /><${HubLink} run=${run} />`);
export const AUTHOR = textColumn("Author", (run) => html`<${AuthorLink} name=${run.owner} />`);
export const STATE = textColumn("State", (run) => html`<${RunBadge} run=${run} />`);
export const SIZE = numberColumn("Size", sizeOf);
