// Asks what the store knows of all replicas: the most refused clients, and those nearest their quota.

import { showRefused } from "./clients.js";
import { fill, find } from "./dom.js";
import { showNearest } from "./nearest.js";
import { request } from "./request.js";

const OF_REPLICA = "This replica’s estimated calls; each count halves every five minutes.";
const OF_FLEET = "The whole fleet’s refusals in the last day; recent ones rank highest.";

/** @type {?Fleet} */
let latest = null;
/** @type {?string} Why the last request got no answer, if it got none. */
let problem = null;
let isAsking = false;

/**
 * Shows the last answer, and asks for the next.
 * @param {State} state
 */
export function showFleet({ has_fleet_data, has_ledger, refused_clients, now_ms }) {
  if (!has_fleet_data) latest = null;
  else if (!isAsking) void ask();

  const refusedProblem = latest?.has_history ? (problem ?? latest.refused_problem) : null;
  const ofFleet = latest?.has_history && !refusedProblem ? latest.refused_clients : null;
  showRefused(ofFleet ?? refused_clients, now_ms);
  fill(document, {
    "#refused-scope": ofFleet ? OF_FLEET : OF_REPLICA,
    "#refused-problem": refusedProblem && `The fleet’s refusals are unavailable: ${refusedProblem}`,
  });

  find("#nearest-panel").hidden = !has_fleet_data || !has_ledger;
  showNearest(latest, problem, now_ms);
}

async function ask() {
  isAsking = true;
  /** @type {Answer<Fleet>} */
  const answer = await request("api/fleet");
  isAsking = false;
  problem = "problem" in answer ? answer.problem : null;
  if ("body" in answer) latest = answer.body;
}
