// The real oidc-provider, over TLS on loopback. Each line of stdin gives it new settings, and it
// answers with a line that has its URL.
import { readFileSync } from "node:fs";
import { createServer } from "node:https";
import { createInterface } from "node:readline";
import Provider from "oidc-provider";

const pem = readFileSync(process.argv[2]);
let provider, handle, people;
let keyFetches = 0;

const server = createServer({ key: pem, cert: pem }, async (request, response) => {
  const url = new URL(request.url, provider.issuer);
  keyFetches += url.pathname === "/jwks";
  if (url.pathname === "/key-fetches") return response.end(`${keyFetches}`);
  if (url.pathname === "/favicon.ico") return response.end();
  if (!url.pathname.startsWith("/interaction/")) return handle(request, response);
  const accountId = url.searchParams.get("who");
  if (!accountId) {
    response.setHeader("Content-Type", "text/html");
    return response.end("<form><input name=who aria-label=Account><button>Continue</button></form>");
  }
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const consent = { grantId: await grant.save() };
  const result = accountId in people ? { login: { accountId }, consent } : { error: "access_denied" };
  await provider.interactionFinished(request, response, result);
});
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));

for await (const line of createInterface(process.stdin)) {
  const given = JSON.parse(line);
  people = given.people;
  provider = new Provider(`https://127.0.0.1:${server.address().port}`, {
    clients: given.clients,
    jwks: { keys: given.keys },
    cookies: { keys: ["for tests"] },
    claims: { openid: ["sub"], profile: ["preferred_username", "groups"] },
    conformIdTokenClaims: false,
    ttl: { IdToken: given.seconds, ClientCredentials: given.seconds },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...people[sub] }) }),
    renderError: (context, error) => void (context.body = JSON.stringify(error)),
    features: {
      devInteractions: { enabled: false },
      deviceFlow: { enabled: true },
      clientCredentials: { enabled: true },
      resourceIndicators: {
        getResourceServerInfo: (_, resource) => ({
          scope: "",
          audience: resource.replace("urn:", ""),
          accessTokenFormat: "jwt",
        }),
      },
    },
  });
  // A device would otherwise wait 5 seconds before it asks.
  provider.use(async (context, next) => {
    await next();
    if (context.body?.device_code) context.body.interval = 1;
  });
  handle = provider.callback();
  console.log(`ready ${provider.issuer}`);
}
process.exit();
