// The list of the most refused clients.

import { fill, find, setStatus } from "./dom.js";
import { duration, figure } from "./format.js";
import { hold, keyed, sync } from "./list.js";
import { showSample } from "./lookup.js";

/** @type {[RefusalCause, string][]} */
const CAUSES = [
  ["limit", "by a limit"],
  ["block", "by a block"],
  ["failure_policy", "by the failure policy"],
  ["shadow", "in shadow mode"],
];

/**
 * @param {RefusedClient[]} clients
 * @param {number} now
 */
export function showRefused(clients, now) {
  const list = find("#refused");
  const most = Math.max(1, ...clients.map((client) => client.calls));
  /** @type {(row: HTMLElement, client: RefusedClient) => void} */
  const showClient = (row, client) => {
    // Shadowed calls were let through, so they are the row's figure only if it has no others.
    const refused = client.calls - (client.causes.shadow ?? 0);
    const calls = refused > 0 ? refused : client.calls;
    showSample(row, client);
    fill(row, { ".calls": figure(calls), ".path": reason(client, now) });
    showCauses(row, client);
    row.className = refused > 0 ? "refused" : "shadowed";
    row.style.setProperty("--share", String(calls / most));
  };
  sync(list, "#client-row", keyed(clients, (client) => client.id), showClient, hold(list));
  find("#refused-empty").hidden = list.childElementCount > 0;
}

/**
 * @param {HTMLElement} row
 * @param {RefusedClient} client
 */
function showCauses(row, { causes }) {
  const met = keyed(CAUSES.filter(([cause]) => causes[cause]));
  sync(find(".flags", row), "#flag", met, (tag, [cause, words]) => {
    setStatus(tag, `${figure(causes[cause] ?? 0)} ${words}`, cause);
  });
}

/**
 * @param {RefusedClient} client
 * @param {number} now
 */
function reason({ rule, causes, calls, last_ms }, now) {
  if (last_ms === undefined) return causes.failure_policy === calls ? "refused by the failure policy" : `rule ${rule}`;
  const age = `${duration(now - last_ms)} ago`;
  return rule ? `last by the limit ${rule}, ${age}` : `last ${age}`;
}
