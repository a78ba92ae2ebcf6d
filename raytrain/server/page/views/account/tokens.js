// A member's tokens, for the command line and for other browsers.

import { Button, Problem, Section } from "../../components/basics.js";
import { Table, textColumn } from "../../components/table.js";
import { get, post, request } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useAction } from "../../lib/hooks.js";
import { html, useEffect, useState } from "../../lib/preact.js";

export function NewToken({ value }) {
  const serviceUrl = location.origin + location.pathname.replace(/\/$/, "");
  return html`
    <div class="token">
      <p>
        This token is shown only once. It signs you in here, and in a terminal after${" "}
        <code>raytrain login ${serviceUrl}</code>.
      </p>
      <input readonly value=${value} aria-label="Your token" onFocus=${(event) => event.target.select()} />
    </div>
  `;
}

export function Tokens({ user }) {
  const path = `/users/${encodeURIComponent(user)}`;
  const [tokens, setTokens] = useState([]);
  const [newToken, setNewToken] = useState(null);
  const action = useAction();

  async function load() {
    const account = await get(path);
    setTokens(account.tokens);
  }

  async function create() {
    const token = await post(`${path}/tokens`);
    setNewToken(token.value);
    await load();
  }

  async function revoke(token) {
    await request("DELETE", `${path}/tokens/${token.id}`);
    await load();
  }

  useEffect(() => {
    action.run(load);
  }, []);

  const columns = [
    textColumn("Token", (token) => token.id),
    textColumn("Made", (token) => format.ago(token.created_at)),
    textColumn("", (token) => html`<${Button} onClick=${() => action.run(() => revoke(token))}>Revoke<//>`),
  ];
  return html`
    <${Section} title="Tokens">
      <div><${Table} columns=${columns} rows=${tokens} /></div>
      <p class="quiet">Revoking a token also signs out the browsers that used it.</p>
      ${newToken && html`<${NewToken} value=${newToken} />`}
      <${Problem} message=${action.error} />
      <p><${Button} onClick=${() => action.run(create)}>Make a token<//></p>
    <//>
  `;
}
