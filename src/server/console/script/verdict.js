// Puts into words what the client's next call would be told, why, and until when.

import { deadline, whole } from "./format.js";

/** @type {Record<Lookup["next_call"], [text: string, tone: string]>} */
const HEADLINES = {
  allowed: ["Next call: allowed", "good"],
  shadowed: ["Next call: allowed only by shadow mode", "shadow"],
  refused: ["Next call: refused", "bad"],
  denied: ["Next call: denied", "bad"],
  unknown: ["Next call: not known", "warn"],
};

/**
 * @param {Lookup} lookup
 * @returns {[text: string, tone: string]}
 */
export function headline({ next_call, explanation, blocked }) {
  return explanation.matched || blocked ? HEADLINES[next_call] : ["No match", "warn"];
}

/**
 * A sentence for each thing that stands in the call's way, or that keeps the verdict from being known.
 * @param {Lookup} lookup
 */
export function reasons(lookup) {
  const { explanation, limits, now_ms } = lookup;
  const lines = [];
  if (explanation.flags.includes("deny")) {
    lines.push("The rule has deny, so its calls are always refused.");
  } else if (lookup.blocked) {
    lines.push(lookup.blocked_until ? `Blocked until ${deadline(lookup.blocked_until, now_ms)}.` : "Blocked, with no end.");
  }
  for (const limit of limits.filter(({ has_room }) => has_room === false)) {
    lines.push(obstacle(limit, now_ms) + (limit.shadow ? " This limit is not enforced." : ""));
  }
  if (lookup.needs_value) {
    lines.push("This looks like the ID of a secret value. To see its usage, look up the secret value itself.");
  } else if (lookup.cause && lookup.cause !== explanation.cause) {
    lines.push(lookup.cause);
  }
  if (lookup.next_call === "allowed" && explanation.matched && limits.length === 0) lines.push("No limit applies.");
  return lines;
}

/**
 * @param {Limit} limit A limit that has no room for a hit.
 * @param {number} now
 */
function obstacle(limit, now) {
  const { name, remaining, hit_cost = 1 } = limit;
  if (limit.locked) return `Locked out of ${name} until ${deadline(now + limit.reset_ms, now)}.`;
  if (limit.algorithm === "pool") {
    return `The pool of ${name} has no room for this client. It can try again on ${deadline(now + limit.reset_ms, now)}.`;
  }
  const shortfall = remaining === 0 ? "nothing left" : `${whole.format(remaining)} left, and a hit costs ${whole.format(hit_cost)}`;
  return `The limit ${name} has ${shortfall}. ${relief(limit, now)}`;
}

/**
 * @param {Limit} limit
 * @param {number} now
 */
function relief({ algorithm, size, overage, reset_ms, hit_cost = 1 }, now) {
  if (size + overage < hit_cost) return "Its size is too small for a hit, so waiting will not help.";
  if (algorithm === "in_flight") return "It has room again when a call ends.";
  const time = deadline(now + reset_ms, now);
  return algorithm === "fixed_window" ? `It resets on ${time}.` : `It has room again by ${time}.`;
}
