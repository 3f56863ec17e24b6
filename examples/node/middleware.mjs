// Wraps a node:http handler so that Headgate is asked before each request. It needs Node 20.

import { finished } from "node:stream/promises";

/** @import { IncomingMessage, ServerResponse } from "node:http" */

/**
 * @typedef {object} Options
 * @property {string} server Headgate's address, such as http://127.0.0.1:8080.
 * @property {string} [token] The caller's token, if Headgate asks for one.
 * @property {string} domain
 * @property {(request: IncomingMessage) => Record<string, string>} entries The descriptor for a request.
 * @property {(request: IncomingMessage) => Descriptor[]} [also] More descriptors, which are checked in the same call.
 * @property {boolean} failOpen While Headgate is down, true serves requests without a limit and false answers 503.
 * @property {number} [estimate] The cost that is reserved before the handler runs.
 * @property {number} [deadlineMs] The longest wait for each call to Headgate.
 */

/**
 * @typedef {object} Descriptor
 * @property {Record<string, string>} entries
 * @property {number} [cost] A fixed cost. Without one, it is charged the estimate and then the true cost.
 */

/** @typedef {{cost?: number}} Usage If the handler sets no cost, the estimate stands. */

/**
 * @param {Options} options
 * @param {(request: IncomingMessage, response: ServerResponse, usage: Usage) => unknown} handler
 * @returns {(request: IncomingMessage, response: ServerResponse) => Promise<void>} It rejects if the handler throws.
 */
export function rateLimit(options, handler) {
  return async (request, response) => {
    const { status, headers = [], reservation } = await reserve(options, request);
    for (const [name, value] of headers) response.setHeader(name, value);
    if (status !== 200) {
      response.writeHead(status).end();
      return;
    }
    /** @type {Usage} */
    const usage = {};
    try {
      await handler(request, response, usage);
      // A handler may return while it is still streaming. A client that hangs up is no error.
      await finished(response).catch(() => {});
    } finally {
      if (reservation) await settle(options, reservation, usage.cost);
    }
  };
}

/**
 * @param {Options} options
 * @param {IncomingMessage} request
 * @returns {Promise<{status: number, headers?: [string, string][], reservation?: string}>}
 */
async function reserve(options, request) {
  const { domain, estimate: cost = 1 } = options;
  const descriptors = [{ entries: options.entries(request) }, ...(options.also?.(request) ?? [])].map(encode);
  let reply, answer;
  try {
    reply = await post(options, "/v1/check", { domain, descriptors, cost, reserve: true });
    answer = /** @type {{allowed?: boolean, reservation?: string, message: string}} */ (await reply.json());
    if (reply.status >= 500) throw new Error(answer.message);
  } catch (error) {
    console.warn(`Headgate is down: ${error}`);
    return { status: options.failOpen ? 200 : 503 };
  }
  if (answer.allowed === undefined) {
    // A wrong token or a bad request is no outage, so it must not turn the limits off.
    console.error(`Headgate rejected the call: ${answer.message}`);
    return { status: 500 };
  }
  const headers = [...reply.headers].filter(([name]) => name === "retry-after" || name.startsWith("x-ratelimit-"));
  return { status: reply.status, headers, reservation: answer.reservation };
}

/** @param {Descriptor} descriptor */
function encode({ entries, cost }) {
  return { entries: Object.entries(entries).map(([key, value]) => ({ key, value })), cost };
}

/**
 * @param {Options} options
 * @param {string} reservation
 * @param {number | undefined} cost
 */
async function settle(options, reservation, cost) {
  try {
    const reply = await post(options, "/v1/settle", { reservation, cost });
    const text = await reply.text();
    if (!reply.ok) throw new Error(text);
  } catch (error) {
    console.warn(`The reservation was not settled, and will time out: ${error}`);
  }
}

/**
 * @param {Options} options
 * @param {string} path
 * @param {object} body
 */
function post({ server, token, deadlineMs = 250 }, path, body) {
  return fetch(new URL(path, server), {
    method: "POST",
    headers: { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(deadlineMs),
  });
}
