// A member's tokens, for the command line and for other browsers.

import { Button, Problem, Section } from "../../components/basics.js";
import { useConfirmation } from "../../components/confirmation.js";
import { Table, textColumn } from "../../components/table.js";
import { get, post, request } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useAction } from "../../lib/hooks.js";
import { html, useEffect, useState } from "../../lib/preact.js";
import { me } from "../../lib/session.js";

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

function isInUseHere(token) {
  return token.id === me.token_id;
}

function costOfRevoking(token, tokens) {
  const sentences = [
    `The token ${token.id}, made on ${format.dateAndMinute(token.created_at)}, stops working.`,
    `That signs out every terminal and browser that uses it${isInUseHere(token) ? ", this one too" : ""}.`,
  ];
  if (tokens.every((other) => other.id === token.id)) {
    const way = me.provider ? `if your account came from ${me.provider}, or ` : "";
    sentences.push(
      `It is your only token. You can sign in again only ${way}once the admin makes you another.`,
    );
  }
  return sentences.join(" ");
}

export function Tokens({ user }) {
  const path = `/users/${encodeURIComponent(user)}`;
  const [tokens, setTokens] = useState([]);
  const [newToken, setNewToken] = useState(null);
  const action = useAction();
  const [dialog, confirm] = useConfirmation();

  async function load() {
    const account = await get(path);
    setTokens(account.tokens);
  }

  async function create() {
    const token = await post(`${path}/tokens`);
    setNewToken(token);
    await load();
  }

  async function revoke(token) {
    // Another browser may have revoked the others meanwhile.
    const account = await get(path);
    if (await confirm(costOfRevoking(token, account.tokens), "Revoke it")) {
      await request("DELETE", `${path}/tokens/${token.id}`);
      setNewToken((shown) => (shown?.id === token.id ? null : shown));
    }
    await load();
  }

  useEffect(() => {
    action.run(load);
  }, []);

  const columns = [
    textColumn("Token", (token) => (isInUseHere(token) ? html`${token.id} <b>this browser's</b>` : token.id)),
    textColumn("Made", (token) => format.dateTime(token.created_at)),
    textColumn("", (token) => html`<${Button} onClick=${() => action.run(() => revoke(token))}>Revoke<//>`),
  ];
  return html`
    <${Section} title="Tokens">
      <div><${Table} columns=${columns} rows=${tokens} /></div>
      <p class="quiet">A new token shows its id after <code>rt_</code>.</p>
      ${newToken && html`<${NewToken} value=${newToken.value} />`}
      <${Problem} message=${action.error} />
      <p><${Button} onClick=${() => action.run(create)}>Make a token<//></p>
    <//>
    ${dialog}
  `;
}
