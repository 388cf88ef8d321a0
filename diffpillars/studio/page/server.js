// Requests to the server, which carry the secret that the page's address holds.

const TOKEN = new URLSearchParams(location.search).get("token") ?? "";

/** The server's "no". `canForce` says that the file can be opened anyway. */
export class Refusal extends Error {
  constructor({ reason, canForce = false }) {
    super(reason);
    this.canForce = canForce;
  }
}

/** The server cannot be reached, or does not know this page's secret. */
export class Outage extends Error {}

const STOPPED = "The studio does not answer. If it has stopped, start it again in the same way.";
const NO_SECRET =
  "This address does not open the studio that is running. Use the whole address that " +
  "“diffpillars studio” printed, with its token.";

/**
 * The headers and the content of the answer to a GET, or to a POST of `body`. The content is a
 * Blob. Throws a `Refusal` or an `Outage`.
 */
export async function request(path, { body, signal } = {}) {
  const method = body === undefined ? "GET" : "POST";
  const headers = { "X-Studio": encodeURIComponent(TOKEN) };
  let response;
  let content;
  try {
    response = await fetch(`api/${path}`, { method, body, headers, signal });
    content = await response.blob();
  } catch (cause) {
    throw new Outage(STOPPED, { cause });
  }
  if (response.ok) return { headers: response.headers, content };
  if (response.status === 403) throw new Outage(NO_SECRET);
  if (content.type === "application/json") throw new Refusal(JSON.parse(await content.text()));
  throw new Refusal({ reason: "the studio failed, and its terminal says why" });
}
