// The forms that stand in place of a view until the user is signed in.

import { Problem } from "../../components/basics.js";
import { Form, Input } from "../../components/fields.js";
import { signIn } from "../../lib/api.js";
import * as format from "../../lib/format.js";
import { useAction } from "../../lib/hooks.js";
import { html, useEffect, useState } from "../../lib/preact.js";
import { allowPlainHttp, maySendSecrets, me } from "../../lib/session.js";
import { checkInvitation, forgetInvitation, join, savedInvitation } from "./invitation.js";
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

export function JoinForm({ reason }) {
  const [invitation] = useState(savedInvitation);
  const [name, setName] = useState(invitation.name ?? "");
  // At first it is empty. Then it has the new `account`, the `refusal` of the invitation, or `isOpen`.
  const [stage, setStage] = useState({});

  async function submit() {
    setStage({ account: await join(name.trim()) });
  }

  async function begin() {
    try {
      // After a reload, the answer to an earlier Join is asked for again.
      if (invitation.name) {
        await submit();
      } else {
        await checkInvitation();
        setStage({ isOpen: true, error: reason });
      }
    } catch (error) {
      setStage(error.status === 403 ? { refusal: error.message } : { isOpen: true, error: error.message });
    }
  }

  useEffect(() => {
    begin();
  }, []);

  function leave() {
    forgetInvitation();
    location.replace("#/");
  }

  if (stage.account) {
    return html`
      <div class="card narrow">
        <h1>Welcome, <span class="name">${stage.account.name}</span></h1>
        <${NewToken} value=${stage.account.token} />
        <button class="primary" onClick=${leave}>I have kept it</button>
      </div>
    `;
  }
  if (stage.refusal) {
    return html`
      <div class="card narrow">
        <h1>This invitation cannot be used</h1>
        <${Problem} message=${format.sentence(stage.refusal)} />
        <button onClick=${leave}>${me.role ? "Go to the queue" : "I have an account"}</button>
      </div>
    `;
  }
  if (!stage.isOpen) {
    return null;
  }
  return html`
    <${AccountForm}
      title="You are invited"
      submitLabel="Join"
      reason=${stage.error}
      invitation=${invitation.code}
      onSubmit=${submit}
    >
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
