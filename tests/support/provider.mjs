// A real OpenID provider, whose development forms sign in anybody under the name that they type.
import { createRequire } from "node:module";

const [modules, port, redirect] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(`${modules}/`).resolve("oidc-provider"));
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "raytrain", client_secret: "of-the-tests", redirect_uris: [redirect] }],
  claims: { profile: ["preferred_username"], email: ["email", "email_verified"] },
  pkce: { required: () => true },
  findAccount: (_, email) => ({
    accountId: email,
    claims: () => ({ sub: email, preferred_username: email.split("@")[0], email, email_verified: true }),
  }),
});
provider.listen(port, "127.0.0.1");
