// The forms that stand in place of a view until the user is signed in.

import { Problem } from "../../components/basics.js";
import { Form, Input } from "../../components/fields.js";
import { signIn } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useAction } from "../../lib/hooks.js";
import { html, useState } from "../../lib/preact.js";
import { allowPlainHttp, maySendSecrets, me } from "../../lib/session.js";
import { leaveForProvider } from "./sign-in-links.js";
import { NewToken } from "./tokens.js";

// An HTTP header takes only visible ASCII. White space that was copied with the token does no harm.
const TOKEN_PATTERN = "\\s*[!-~]+\\s*";

export function SignInForm({ reason, onDone }) {
  const [token, setToken] = useState("");
  if (!maySendSecrets()) {
    return html`<${PlainHttpForm} onDone=${onDone} />`;
  }

  async function submit() {
    await signIn("/session", { token });
    await onDone();
  }

  return html`
    <${AccountForm} title="Sign in" submitLabel="Sign in" reason=${reason} onSubmit=${submit}>
      <p>
        ${me.provider ? "Or paste" : "Paste"} your token, or run <code>raytrain open</code> in a terminal.
        ${" "}Without an account, ask the admin for an invitation.
      </p>
      <${Input}
        label="Token"
        type="password"
        required
        pattern=${TOKEN_PATTERN}
        autocomplete="off"
        value=${token}
        onValue=${setToken}
      />
    <//>
  `;
}

export function JoinForm({ invitation, onDone }) {
  const [name, setName] = useState("");
  const [token, setToken] = useState(null);

  async function submit() {
    const answer = await signIn("/session/invitation", { code: invitation, name: name.trim() });
    setToken(answer.token);
  }

  if (token) {
    return html`
      <div class="card narrow">
        <h1>Welcome</h1>
        <${NewToken} value=${token} />
        <button class="primary" onClick=${onDone}>I have kept it</button>
      </div>
    `;
  }
  return html`
    <${AccountForm} title="You are invited" submitLabel="Join" invitation=${invitation} onSubmit=${submit}>
      <p>${me.provider ? "Or choose" : "Choose"} the name that your runs will show.</p>
      <${Input}
        label="Name"
        required
        maxlength="64"
        autocomplete="username"
        autocapitalize="off"
        value=${name}
        onValue=${setName}
      />
    <//>
  `;
}

// What signing in and joining share: the provider's button, the reason for a failure, and the way back.
function AccountForm({ title, submitLabel, reason, invitation, onSubmit, children }) {
  const action = useAction(reason);
  const providerButton = html`
    <button type="button" class="primary" onClick=${() => action.run(() => leaveForProvider(invitation))}>
      Continue with ${me.provider}
    </button>
  `;
  return html`
    <${Form} class="card narrow" onSubmit=${() => action.run(onSubmit)}>
      <h1>${title}</h1>
      <${Problem} message=${format.sentence(action.error)} />
      ${me.provider && providerButton}
      ${children}
      <button class=${me.provider ? null : "primary"}>${submitLabel}</button>
      ${me.public_queue && html`<a href="#/" onClick=${reopenQueue}>Back to the queue</a>`}
    <//>
  `;
}

// A link to the current address fires no event, and the form may be standing at the queue's address.
function reopenQueue() {
  if (location.hash === "#/") {
    dispatchEvent(new Event("hashchange"));
  }
}

export function PlainHttpForm({ onDone }) {
  function submit() {
    allowPlainHttp();
    onDone();
  }

  return html`
    <${Form} class="card narrow" onSubmit=${submit}>
      <h1>This connection is not encrypted</h1>
      <p>
        Anybody on the network between you and ${location.hostname} could read your token, and act as you.
        ${" "}Open the page at its https:// address, or through an SSH tunnel.
      </p>
      <label class="check"><input type="checkbox" required />I trust this network</label>
      <button>Go on without encryption</button>
    <//>
  `;
}
