// The part of a lookup that tells of the client's record, its open reservations and its recent refusals.

import { fill, find } from "./dom.js";
import { moment, plural, whole } from "./format.js";
import { showTexts } from "./list.js";

/** @type {Record<RefusalCause, string>} */
const CAUSES = { limit: "limit", shadow: "shadow limit", block: "block", failure_policy: "failure policy" };
/** Earlier refusals are folded away, so that the card fits on a screen. */
const LATEST_SHOWN = 5;

/** @param {Lookup} lookup */
export function showStory(lookup) {
  showTexts(find("#record"), facts(lookup));
  const lines = lookup.refusals.map((group) => refusalLine(group, lookup.client));
  const earlier = lines.slice(LATEST_SHOWN);
  showTexts(find("#refusals"), [...lines.slice(0, LATEST_SHOWN), ...notesOnRefusals(lookup)]);
  showTexts(find("#earlier ul"), earlier);
  fill(document, { "#earlier summary": `${earlier.length} earlier` });
  find("#earlier").hidden = earlier.length === 0;
}

/** @param {Lookup} lookup */
function facts({ plan, blocked_until, note, records, open_reservations, now_ms }) {
  const lines = [];
  if (plan) lines.push(`Plan: ${plan}`);
  if (blocked_until) lines.push(`Blocked until ${moment(blocked_until)}`);
  if (note) lines.push(`Note: ${note}`);
  for (const { billing_day, period_start, grants = [] } of records) {
    if (billing_day) lines.push(`Billing day: ${billing_day}`);
    if (period_start) lines.push(`Periods run from ${moment(period_start)}`);
    for (const { id, hits, limit, until, revoked } of grants) {
      if (revoked || Date.parse(until) <= now_ms) continue;
      lines.push(`Grant ${id}: ${whole.format(hits)} for ${limit}, until ${moment(until)}`);
    }
  }
  if (open_reservations > 0) lines.push(plural(open_reservations, "open reservation"));
  return lines;
}

/**
 * @param {Lookup["refusals"][number]} group
 * @param {string} client The client that was looked up.
 */
function refusalLine(group, client) {
  const cause = `${CAUSES[group.cause]} ${group.limit}`.trim();
  const whose = group.client === client ? "" : `, as ${group.client}`;
  return `${moment(group.last)}: ${plural(group.count, "refusal")} by the ${cause}${whose}`;
}

/** @param {Lookup} lookup */
function notesOnRefusals({ has_history, degraded, refusals, incomplete_until }) {
  if (!has_history) return ["Not kept. The server keeps them with --refusal-history."];
  if (incomplete_until) return [`Refusals up to ${moment(incomplete_until)} may be missing.`];
  if (refusals.length > 0) return [];
  return [degraded ? "Not known while the store is away." : "None."];
}
