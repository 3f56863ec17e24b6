// Asks the server for JSON.

import { duration } from "./format.js";

export const POLL_MS = 1000;
export const TIMEOUT_MS = 4000;

/**
 * @template T
 * @param {string} url
 * @param {object} question
 * @returns {Promise<Answer<T>>}
 */
export function post(url, question) {
  return request(url, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(question) });
}

/**
 * @template T
 * @param {string} url
 * @param {RequestInit} [init]
 * @returns {Promise<Answer<T>>}
 */
export async function request(url, init) {
  try {
    const response = await fetch(url, { ...init, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.ok) return { body: await response.json() };
    const body = await response.json().catch(() => null);
    return { problem: String(body?.message ?? `The answer was HTTP ${response.status}.`) };
  } catch (error) {
    if (error instanceof SyntaxError) return { problem: "The answer was not JSON." };
    if (error instanceof TypeError) return { problem: "The connection failed." };
    return { problem: `No answer in ${duration(TIMEOUT_MS)}.` };
  }
}
